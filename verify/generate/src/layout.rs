//! Where an invented format's fields lie: its digits, and its buffers and records.

use crate::choices::Scope;

/// How often a field has a new number, from the most often to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Element,
    /// A run of `j`.
    Vector,
    /// One value of `s`.
    Group,
    /// One value of `b`.
    Block,
    /// A block of every row that shares `r`.
    Square,
    Row,
    Matrix,
}

pub struct Field {
    pub name: String,
    pub elem: String,
    pub level: Level,
    /// A last, numeric axis.
    pub entries: Option<u32>,
}

/// `k = [b, s, h, j]` and `n = [r, i]`. A digit of size 1 is left out.
pub struct Layout {
    pub groups: u32,
    pub halves: u32,
    pub run: u32,
    pub rows: u32,
    pub fields: Vec<Field>,
    /// The codes that share a word in a second split of k, if a buffer has one.
    word: Option<u32>,
}

fn array(name: &str, axes: &[String]) -> String {
    if axes.is_empty() { name.into() } else { format!("{name}[{}]", axes.join(", ")) }
}

impl Field {
    fn declare(&self, mut axes: Vec<String>) -> String {
        axes.extend(self.entries.map(|count| count.to_string()));
        format!("{}: {}", array(&self.name, &axes), self.elem)
    }
}

impl Layout {
    pub fn new(scope: &Scope) -> Layout {
        let runs = [(8, 32), (8, 16), (5, 8), (3, 4), (2, 64), (1, 2), (1, 12), (1, 5), (1, 24)];
        let run = scope.weighted("run", &runs);
        let halves = scope.weighted("halves", &[(6, 1), (5, 2), (2, 4)]);
        let groups = scope.weighted("groups", &[(8, 1), (3, 2), (3, 4), (3, 8), (1, 3)]);
        let rows = scope.weighted("rows", &[(16, 1), (1, 2), (1, 4), (2, 8), (1, 32), (1, 3)]);
        let groups = groups.min((512 / run / halves).max(1));
        Layout { groups, halves, run, rows, fields: Vec::new(), word: None }
    }

    /// Adds a field, and gives its name.
    pub fn add(&mut self, name: &str, elem: impl Into<String>, level: Level) -> String {
        self.add_array(name, elem, level, None)
    }

    pub fn add_array(
        &mut self,
        name: &str,
        elem: impl Into<String>,
        level: Level,
        entries: Option<u32>,
    ) -> String {
        self.fields.push(Field { name: name.into(), elem: elem.into(), level, entries });
        name.into()
    }

    /// The sized digits of k that a level has.
    fn digits(&self, level: Level) -> Vec<(&'static str, u32)> {
        let all = [("s", self.groups), ("h", self.halves), ("j", self.run)];
        all.into_iter().take(3usize.saturating_sub(level as usize)).filter(|it| it.1 > 1).collect()
    }

    fn inner_axes(&self, level: Level) -> Vec<String> {
        self.digits(level).into_iter().map(|(name, _)| name.into()).collect()
    }

    /// The `split`s and the buffers, one to a line.
    pub fn declare(mut self, scope: &Scope) -> Vec<String> {
        let mut fields = std::mem::take(&mut self.fields);
        scope.shuffle("field order", 50, &mut fields);
        let has_record = scope.chance("record", 55);
        let (inside, outside): (Vec<Field>, Vec<Field>) = fields.into_iter().partition(|field| {
            let can_join = has_record && field.level <= Level::Block && field.name != "order";
            can_join && !scope.part(&field.name).chance("apart", 10)
        });
        let mut buffers: Vec<String> = self.record(scope, &inside).into_iter().collect();
        buffers.extend(outside.iter().map(|field| self.plane(&scope.part(&field.name), field)));

        let digits = self.digits(Level::Element).into_iter();
        let digits: String = digits.map(|(name, size)| format!(", {name}: {size}")).collect();
        let splits = [
            (self.rows > 1).then(|| format!("split n = [r, i: {}];", self.rows)),
            Some(format!("split k = [b{digits}];")),
            self.word.map(|size| format!("split k = [w, e: {size}];")),
        ];
        splits.into_iter().flatten().chain(buffers).collect()
    }

    fn record(&self, scope: &Scope, fields: &[Field]) -> Option<String> {
        let has_rows = self.rows > 1 && scope.chance("interleaved rows", 50);
        let nests = self.groups > 1 && scope.chance("nested", 25);
        let (mut members, mut nested) = (Vec::new(), Vec::new());
        for field in fields {
            let mut axes = self.inner_axes(field.level);
            let is_nested = nests && field.level <= Level::Group;
            axes.retain(|axis| !is_nested || axis != "s");
            axes.splice(0..0, has_rows.then(|| "i".into()));
            scope.part(&field.name).shuffle("axis order", 60, &mut axes);
            if is_nested { &mut nested } else { &mut members }.push(field.declare(axes));
        }
        members
            .extend((!nested.is_empty()).then(|| format!("groups[s] {{ {} }}", nested.join(", "))));
        let last = members.len().checked_sub(1)?;
        if scope.chance("padded", 15) {
            let elem = scope.pick("padding", &["u16", "u8", "u32", "u4", "u3"]);
            members.insert(scope.rng("padding place").usize(..=last + 1), format!("_: {elem}"));
        }
        let mut outer = [if has_rows { "r" } else { "n" }, "b"];
        scope.shuffle("record order", 25, &mut outer);
        Some(format!("blocks[{}] {{ {} }}", outer.join(", "), members.join(", ")))
    }

    /// A field that is a buffer of its own.
    fn plane(&mut self, scope: &Scope, field: &Field) -> String {
        let row: &[&str] = match field.level {
            _ if field.name == "order" => &[],
            Level::Matrix => &[],
            Level::Square if self.rows > 1 => &["r"],
            _ if self.rows > 1 && scope.chance("row digits", 50) => &["r", "i"],
            _ => &["n"],
        };
        let mut axes: Vec<String> = row.iter().map(|&axis| axis.into()).collect();
        let form = (field.level == Level::Element)
            .then(|| scope.weighted("form", &[(5, "k"), (4, "digits"), (2, "words")]));
        match form {
            Some("k") => axes.push("k".into()),
            Some("words") => {
                self.word.get_or_insert(scope.pick("word", &[8, 4, 16, 32, 10]));
                axes = [vec!["w".into()], axes, vec!["e".into()]].concat();
            }
            _ if field.level >= Level::Row => {}
            _ => {
                let mut inner = self.inner_axes(field.level);
                scope.shuffle("digit order", 60, &mut inner);
                axes.extend(["b".into()].into_iter().chain(inner));
            }
        }
        scope.shuffle("axis order", if form.is_some() { 20 } else { 50 }, &mut axes);
        field.declare(axes) + ";"
    }
}
