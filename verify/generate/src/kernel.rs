//! An invented kernel: its operands' types and dimensions, its products and its epilogue.

use crate::choices::Scope;
use crate::{KERNEL, format};

const DENSE: [(u32, &str); 7] =
    [(12, "f16"), (5, "bf16"), (5, "f32"), (2, "e4m3"), (2, "i8"), (1, "e5m2"), (1, "u8")];

type Dims = Vec<&'static str>;

/// The dimensions of the activations and the weights, both without K, and of the ids and result.
struct Shape {
    x: Dims,
    w: Dims,
    ids: Option<Dims>,
    result: Dims,
}

struct Inventor<'s> {
    scope: &'s Scope<'s>,
    shape: Shape,
    formats: String,
    params: Vec<String>,
}

pub fn declare(scope: &Scope) -> String {
    let shape = Shape::new(&scope.part("shape"));
    let mut inventor = Inventor { scope, shape, formats: String::new(), params: Vec::new() };
    let results = [(8, "f32"), (6, "f16"), (3, "bf16"), (1, "e4m3"), (1, "e5m2")];
    let elem = scope.weighted("result", &results);
    let mut body = inventor.products();
    for step in 0..scope.weighted("epilogue steps", &[(4, 0), (3, 1), (2, 2), (1, 3)]) {
        body = inventor.epilogue_step(step, body, elem);
    }
    let Inventor { shape, formats, params, .. } = inventor;
    let (params, result) = (params.join(", "), tensor(elem, &shape.result));
    format!("{formats}kernel {KERNEL}({params}) -> {result} {{\n    {body}\n}}\n")
}

pub fn tensor(elem: &str, dims: &[&str]) -> String {
    if dims.is_empty() { elem.into() } else { format!("{elem}[{}]", dims.join(", ")) }
}

/// A standard format, or else one called `name`, which is added to `formats` unless it is there.
pub fn format_name(scope: &Scope, mut name: &str, formats: &mut String) -> String {
    if scope.chance("standard", 25) {
        let names: Vec<&str> = gemmc_dsl::Program::standard_format_names().collect();
        name = scope.pick("standard name", &names);
    } else if !formats.contains(name) {
        *formats += &format::declare(&scope.part("format"), name);
    }
    if scope.chance("repacked", 25) { format!("repacked {name}") } else { name.into() }
}

/// Casts or quantizes an operand `percent` times in a hundred. Both sides of a `product` cast alike.
pub fn converted(
    product: &Scope,
    scope: &Scope,
    operand: String,
    summed: &str,
    percent: u32,
) -> String {
    if !scope.chance("converted", percent) {
        return operand;
    }
    let groups = [(10, "32"), (3, summed), (3, "128"), (1, "16"), (1, "64"), (1, "256"), (1, "20")];
    match scope.weighted("conversion", &[(3, "cast"), (6, "i8"), (2, "e4m3"), (1, "e2m1")]) {
        "cast" => format!("{operand} as {}", product.pick("cast", &["f16", "bf16", "tf32"])),
        elem => {
            let scale = scope.weighted("scale", &[(6, ""), (1, ", e8m0"), (1, ", e4m3")]);
            format!("quantize({operand}, {elem}, {}{scale})", scope.weighted("group", &groups))
        }
    }
}

impl Shape {
    fn new(scope: &Scope) -> Shape {
        let shape = |x: &[_], w: &[_], ids: &[_], result: &[_]| Shape {
            x: x.into(),
            w: w.into(),
            ids: (!ids.is_empty()).then(|| ids.into()),
            result: result.into(),
        };
        let routed = scope.chance("routed", 12).then(|| scope.pick("routing", &[0, 1, 2]));
        let plain = || scope.weighted("kind", &[(24, 0), (3, 1), (2, 2), (2, 3), (2, 4), (1, 5)]);
        let mut shape = match routed.ok_or_else(plain) {
            Ok(0) => shape(&["M"], &["E", "N"], &["M"], &["M", "N"]),
            Ok(1) => shape(&["M"], &["E", "N"], &["M", "S"], &["M", "S", "N"]),
            Ok(_) => shape(&["M", "S"], &["E", "N"], &["M", "S"], &["M", "S", "N"]),
            Err(0) => shape(&["M"], &["N"], &[], &["M", "N"]),
            Err(1) => shape(&["B", "M"], &["B", "N"], &[], &["B", "M", "N"]),
            Err(2) => shape(&["T", "M"], &["N"], &[], &["T", "M", "N"]),
            Err(3) => shape(&["M"], &["H", "N"], &[], &["M", "H", "N"]),
            Err(4) => shape(&["B", "G", "M"], &["B", "N"], &[], &["B", "G", "M", "N"]),
            Err(_) => shape(&[], &["N"], &[], &["N"]),
        };
        scope.shuffle("result order", 12, &mut shape.result);
        scope.shuffle("activation order", 10, &mut shape.x);
        shape
    }
}

impl Inventor<'_> {
    fn products(&mut self) -> String {
        let scope = self.scope;
        let is_packed = !self.shape.x.is_empty() && scope.chance("packed activations", 3);
        let x = self.operand("x", self.shape.x.clone(), is_packed);
        let x = converted(scope, &scope.part("x"), x, "K", 30);
        let count = scope.weighted("products", &[(17, 1), (2, 2), (1, 3)]);
        let dots = ["w", "v", "u"][..count].iter().map(|&name| {
            let is_packed = scope.part(name).chance("packed", 70);
            let w = self.operand(name, self.shape.w.clone(), is_packed);
            let w = if self.shape.ids.is_some() { w + "[ids]" } else { w };
            let w = converted(scope, &scope.part(name), w, "K", 3);
            if scope.chance("swapped", 8) {
                format!("dot({w}, {x})")
            } else {
                format!("dot({x}, {w})")
            }
        });
        let dots: Vec<String> = dots.collect();
        if let Some(dims) = &self.shape.ids {
            let elem = scope.weighted("ids", &[(6, "i32"), (1, "u8"), (1, "i16"), (1, "u32")]);
            self.params.push(format!("ids: {}", tensor(elem, dims)));
        }
        match &dots[..] {
            [gate, up] if scope.chance("gated", 50) => format!("silu({gate}) * {up}"),
            _ => dots.join(" - "),
        }
    }

    /// Adds a parameter that has `dims` and K.
    fn operand(&mut self, name: &str, mut dims: Dims, is_packed: bool) -> String {
        let scope = self.scope.part(name);
        let is_transposed = !is_packed && !dims.is_empty() && scope.chance("transposed", 25);
        dims.insert(dims.len() - usize::from(is_transposed), "K");
        let elem = match is_packed {
            true => self.format(&scope, name),
            // Most products are of one type, and only those reach the matrix units.
            false if scope.chance("own type", 25) => scope.weighted("type", &DENSE).into(),
            false => self.scope.weighted("type", &DENSE).into(),
        };
        let prefix = if scope.chance("const", 60) { "const " } else { "" };
        self.params.push(format!("{prefix}{name}: {}", tensor(&elem, &dims)));
        name.into()
    }

    fn format(&mut self, scope: &Scope, param: &str) -> String {
        // Later weights mostly share the first one's format.
        let is_own = matches!(param, "x" | "w") || scope.chance("own format", 25);
        let owner = if is_own { param } else { "w" };
        format_name(&self.scope.part(owner), &format!("{owner}_format"), &mut self.formats)
    }

    fn epilogue_step(&mut self, step: usize, body: String, result: &str) -> String {
        let scope = self.scope.part(&format!("step{step}"));
        let (name, all) = (format!("e{step}"), self.shape.result.clone());
        let kind =
            scope.weighted("kind", &[(6, "input"), (3, "function"), (2, "old"), (1, "size")]);
        match kind {
            "function" => {
                let forms = ["relu(#)", "gelu(#)", "silu(#)", "gelu_tanh(#)", "tanh(#)", "abs(#)"];
                let more = ["sqrt(abs(#))", "log(1.0 + abs(#))", "clamp(#, -2.0, 3.0)", "erf(#)"];
                scope.pick("function", &[&forms[..], &more].concat()).replace('#', &body)
            }
            "old" => {
                self.params.push(format!("{name}: {}, beta{step}: f32", tensor(result, &all)));
                format!("({body}) + (if beta{step} < 0.0 {{ 0.0 }} else {{ beta{step} * {name} }})")
            }
            "size" => format!("({body}) / (K + 1)"),
            _ => {
                let mut dims = all;
                dims.retain(|dim| scope.chance(dim, 50));
                let is_routed = self.shape.ids.is_some() && scope.chance("routed", 40);
                if is_routed {
                    dims.retain(|&dim| dim == "N");
                    dims.insert(0, "E");
                }
                let types =
                    [(6, "f32"), (2, "f16"), (2, "bf16"), (1, "i8"), (1, "i32"), (1, "e4m3")];
                let elem = scope.weighted("type", &types);
                self.params.push(format!("{name}: {}", tensor(elem, &dims)));
                let input = if is_routed { name + "[ids]" } else { name };
                let form = scope.pick("operator", &["(#) + @", "(#) * @", "@ - (#)", "max(#, @)"]);
                form.replace('@', &input).replace('#', &body)
            }
        }
    }
}
