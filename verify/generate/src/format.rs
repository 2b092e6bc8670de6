//! What an invented format's bits mean: codes, tables, zero points, scales and offsets.

use crate::choices::Scope;
use crate::layout::{Layout, Level};

const SCALES: [(u32, &str); 5] = [(8, "f16"), (2, "f32"), (2, "bf16"), (1, "e4m3"), (1, "e8m0")];

struct Inventor<'s> {
    scope: &'s Scope<'s>,
    name: &'s str,
    layout: Layout,
    tables: String,
}

pub fn declare(scope: &Scope, name: &str) -> String {
    let layout = Layout::new(&scope.part("digits"));
    let mut inventor = Inventor { scope, name, layout, tables: String::new() };
    let value = inventor.value();
    let lines = inventor.layout.declare(&scope.part("layout")).join("\n    ");
    format!("{}format {name} {{\n    {lines}\n    value = {value};\n}}\n\n", inventor.tables)
}

impl Inventor<'_> {
    fn value(&mut self) -> String {
        let scope = self.scope;
        let mut factors = self.scales();
        let code = self.code();
        factors.push(if scope.chance("bent", 8) { self.bend(code) } else { code });
        scope.shuffle("factor order", 20, &mut factors);
        let product = factors.join(" * ");
        match scope.weighted("offset", &[(14, "none"), (3, "float"), (2, "scaled"), (1, "fixed")]) {
            "float" => format!("{product} + {}", self.float("m", Level::Block)),
            "scaled" => {
                let low = self.layout.add("low", self.small_integer("low"), Level::Group);
                format!("{product} - {} * {low}", self.float("m", Level::Block))
            }
            "fixed" => format!("{product} + 0.25"),
            _ => product,
        }
    }

    /// A float field that changes as often as `usual`, most of the time.
    fn float(&mut self, name: &str, usual: Level) -> String {
        let scope = self.scope.part(name);
        let levels = [(12, usual), (3, Level::Group), (2, Level::Square), (1, Level::Row)];
        self.layout.add(name, scope.weighted("type", &SCALES), scope.weighted("level", &levels))
    }

    fn small_integer(&self, name: &str) -> &'static str {
        self.scope.part(name).pick("type", &["u4", "u6", "i8", "u2", "u3", "i4"])
    }

    fn scales(&mut self) -> Vec<String> {
        let scope = self.scope;
        let kinds = [(1, "none"), (16, "float"), (1, "bits"), (1, "reordered")];
        let mut factors = match scope.weighted("scale", &kinds) {
            "float" => vec![self.float("d", Level::Block)],
            "bits" => {
                let [high, low] =
                    ["d1", "d0"].map(|name| self.layout.add(name, "u8", Level::Block));
                vec![format!("f16::from_bits({high} << 8 | {low})")]
            }
            "reordered" => {
                let order = self.layout.add("order", "i32", Level::Element);
                vec![format!("{}[b = {order}]", self.layout.add("d", "f16", Level::Block))]
            }
            _ => Vec::new(),
        };
        if scope.chance("second scale", 30) {
            let sub = self.layout.add("sub", self.small_integer("sub"), Level::Group);
            let forms = ["#", "(# + 1)", "(2 * # + 1)", "(0.5 + #)", "(# - 8)", "(1 << (# & 3))"];
            factors.push(scope.pick("second form", &forms).replace('#', &sub));
        }
        if scope.chance("global scale", 10) {
            let level = scope.pick("global level", &[Level::Matrix, Level::Row]);
            factors.push(self.layout.add("whole", "f32", level));
        }
        factors.extend(scope.chance("fixed scale", 8).then(|| "0.25".into()));
        factors
    }

    fn code(&mut self) -> String {
        let scope = self.scope;
        let kinds = [(10, "unsigned"), (2, "signed"), (3, "float"), (3, "table"), (2, "grid")];
        let widths = [(8, 4), (3, 8), (3, 2), (3, 3), (1, 1), (2, 5), (2, 6), (1, 7), (1, 10)];
        let width = || scope.weighted("width", &widths);
        let code = match scope.weighted("code", &kinds) {
            "unsigned" => {
                let width = width();
                let bits = self.planes(width, Level::Element);
                self.centre(bits, width)
            }
            "signed" => self.layout.add("q", format!("i{}", width().max(2)), Level::Element),
            "float" => {
                let types = ["e2m1", "e4m3", "e2m3", "e3m2", "e5m2", "f16", "bf16"];
                self.layout.add("q", scope.pick("float", &types), Level::Element)
            }
            "table" => {
                let width = width().min(6);
                let index = self.planes(width, Level::Element);
                format!("{}[{index}]", self.table(&[1 << width]))
            }
            _ => {
                let width = width().min(if self.layout.run > 8 { 3 } else { 7 });
                let index = self.planes(width, Level::Vector);
                format!("{}[{index}][j]", self.table(&[1 << width, self.layout.run]))
            }
        };
        if !scope.chance("sign plane", 8) {
            return code;
        }
        format!("{code} * (1 - 2 * {})", self.layout.add("sign", "u1", Level::Element))
    }

    /// An unsigned number of `width` bits, kept in up to three fields.
    fn planes(&mut self, width: u32, level: Level) -> String {
        let scope = self.scope;
        let is_split = scope.chance("planes", if width.is_power_of_two() { 12 } else { 70 });
        if !is_split || width == 1 {
            let field = format!("u{width}");
            let is_reversed = level == Level::Element && scope.chance("reversed", 6);
            if !is_reversed {
                return self.layout.add("q", field, level);
            }
            let run = self.layout.run;
            let field = self.layout.add_array("q", field, Level::Vector, Some(run));
            return format!("{field}[{} - j]", run - 1);
        }
        let (mut parts, mut shift) = (Vec::new(), 0);
        while shift < width {
            let bits = 1 << (width - shift).min(width - 1).ilog2();
            let field = self.layout.add(&format!("q{shift}"), format!("u{bits}"), level);
            parts.insert(0, if shift == 0 { field } else { format!("({field} << {shift})") });
            shift += bits;
        }
        format!("({})", parts.join(scope.weighted("joint", &[(4, " | "), (1, " + ")])))
    }

    fn centre(&mut self, bits: String, width: u32) -> String {
        let kinds = [(3, "none"), (6, "middle"), (3, "stored"), (1, "odd"), (1, "fraction")];
        match self.scope.weighted("zero point", &kinds) {
            "middle" => format!("({bits} - {})", 1 << (width - 1)),
            "stored" => {
                let level = self.scope.pick("zero level", &[Level::Block, Level::Group]);
                let less = if self.scope.chance("zero less one", 30) { " - 1" } else { "" };
                format!("({bits} - {}{less})", self.layout.add("zero", format!("u{width}"), level))
            }
            "odd" => format!("(2 * {bits} - {})", (1 << width) - 1),
            "fraction" => format!("({bits} - 1.5)"),
            _ => bits,
        }
    }

    /// Declares a table, or a buffer that serves as one, and gives its name.
    fn table(&mut self, shape: &[u32]) -> String {
        let elem = self.scope.pick("table type", &["i8", "f16", "u8", "f32", "bf16", "i4"]);
        if let [entries] = *shape
            && self.scope.chance("table is passed", 20)
        {
            return self.layout.add_array("levels", elem, Level::Matrix, Some(entries));
        }
        let mut rng = self.scope.rng("entries");
        let entry = |_| match elem {
            "i8" => rng.i8(..).to_string(),
            "u8" => rng.u8(..).to_string(),
            "i4" => rng.i8(-8..8).to_string(),
            "f32" => format!("{:?}", 2.0 * rng.f32() - 1.0),
            _ => format!("{:?}", f32::from(rng.i8(..)) / 32.0),
        };
        let entries: Vec<String> = (0..shape.iter().product()).map(entry).collect();
        let name = format!("{}_levels", self.name);
        self.tables += &format!("table {name}{shape:?}: {elem} = [{}];\n\n", entries.join(", "));
        name
    }

    /// Makes the value something else than `scale * code + offset`.
    fn bend(&self, code: String) -> String {
        let forms = [
            "abs(#)",
            "max(#, 1)",
            "(# * #)",
            "(if j < 2 { # } else { -(#) })",
            "(if # > 1 { 2 * # } else { # })",
            "(# + k % 3 - n % 2)",
        ];
        self.scope.pick("bend", &forms).replace('#', &code)
    }
}
