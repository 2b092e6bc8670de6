//! A file as written. It owns its text and spans, so it outlives the tokens and crosses threads.

use crate::model::{Binary, Span, Unary};

#[derive(Clone, Debug)]
pub struct Name {
    pub text: String,
    pub span: Span,
}

#[derive(Debug, Default)]
pub struct File {
    /// The path of each `use`.
    pub uses: Vec<Name>,
    pub items: Vec<Item>,
}

#[derive(Debug)]
pub struct Item {
    pub name: Name,
    pub doc: String,
    /// All of its text, from its keyword on.
    pub span: Span,
    pub body: Body,
}

#[derive(Debug)]
pub enum Body {
    Format(Format),
    Table(Table),
    Function(Function),
    Kernel(Kernel),
    Schedule(Schedule),
}

/// Each kind of item has its own names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Format,
    Table,
    Function,
    Kernel,
    Schedule,
}

impl Kind {
    pub const ALL: [Kind; 5] =
        [Kind::Format, Kind::Table, Kind::Function, Kind::Kernel, Kind::Schedule];

    pub fn keyword(self) -> &'static str {
        ["format", "table", "fn", "kernel", "schedule"][self as usize]
    }
}

impl Item {
    pub fn kind(&self) -> Kind {
        match self.body {
            Body::Format(_) => Kind::Format,
            Body::Table(_) => Kind::Table,
            Body::Function(_) => Kind::Function,
            Body::Kernel(_) => Kind::Kernel,
            Body::Schedule(_) => Kind::Schedule,
        }
    }
}

/// A parameter in angle brackets: `W`, `GROUP = 128` or `W in [a, b]`.
#[derive(Debug)]
pub struct Generic {
    pub name: Name,
    pub defaults: Vec<Term>,
}

/// An integer, an element type, a parameter, or a format with its arguments.
#[derive(Debug)]
pub enum Term {
    Int(i64, Span),
    Named(Name, Vec<Argument>),
}

impl Term {
    pub fn span(&self) -> Span {
        match self {
            Term::Int(_, span) => *span,
            Term::Named(name, _) => name.span,
        }
    }
}

#[derive(Debug)]
pub struct Argument {
    pub name: Option<Name>,
    pub value: Term,
}

#[derive(Debug)]
pub struct Format {
    pub generics: Vec<Generic>,
    pub definition: Definition,
}

#[derive(Debug)]
pub enum Definition {
    Alias(Term),
    Layout(Layout),
}

#[derive(Debug)]
pub struct Layout {
    pub splits: Vec<Split>,
    pub buffers: Vec<Field>,
    pub lets: Vec<Let>,
    pub value: Expr,
}

#[derive(Debug)]
pub struct Split {
    pub axis: Name,
    pub digits: Vec<(Name, Option<Expr>)>,
}

#[derive(Debug)]
pub struct Field {
    pub name: Name,
    pub dims: Vec<Expr>,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    Number(Name),
    Record(Vec<Field>),
}

#[derive(Debug)]
pub struct Table {
    pub shape: Vec<Expr>,
    pub elem: Name,
    pub entries: Entry,
}

#[derive(Debug)]
pub enum Entry {
    Number(f64, Span),
    List(Vec<Entry>, Span),
}

#[derive(Debug)]
pub struct Function {
    pub params: Vec<Name>,
    pub body: Expr,
}

#[derive(Debug)]
pub struct Kernel {
    pub generics: Vec<Generic>,
    pub params: Vec<Param>,
    /// A single result may have no name.
    pub results: Vec<(Option<Name>, TensorType)>,
    pub statements: Vec<Statement>,
    /// One for each result.
    pub values: Vec<Expr>,
}

impl Kernel {
    pub fn splits(&self) -> impl Iterator<Item = &Split> + Clone {
        self.statements.iter().filter_map(|statement| match statement {
            Statement::Split(split) => Some(split),
            _ => None,
        })
    }
}

#[derive(Debug)]
pub enum Statement {
    Split(Split),
    Let(Let),
    /// `target[index] = value;`
    Store {
        target: Name,
        index: Expr,
        value: Expr,
    },
}

#[derive(Debug)]
pub struct Param {
    pub name: Name,
    pub is_const: bool,
    pub is_mut: bool,
    pub ty: TensorType,
}

#[derive(Debug)]
pub struct TensorType {
    pub repacked: Option<Span>,
    pub storage: Term,
    pub dims: Vec<Name>,
}

#[derive(Debug, Default)]
pub struct Schedule {
    pub rules: Vec<Rule>,
    pub batch_invariant: Option<bool>,
    pub allow_slow: Option<bool>,
}

#[derive(Debug)]
pub struct Rule {
    pub name: Name,
    pub on: Option<Name>,
    pub when: Option<Expr>,
    pub knobs: Vec<Knob>,
}

pub const KNOBS: [&str; 6] = ["tile", "split_k", "warps", "stages", "cluster", "unit"];

#[derive(Debug)]
pub struct Knob {
    pub name: Name,
    /// Each is one expression, or the several in a pair of brackets.
    pub alternatives: Vec<(Vec<Expr>, Span)>,
}

/// The name of an instance: `linear<q6_k, split_k = 4>`.
#[derive(Debug)]
pub struct Spec {
    pub name: Name,
    pub arguments: Vec<Argument>,
    pub schedule: Schedule,
}

#[derive(Debug)]
pub struct Let {
    pub name: Name,
    pub value: Expr,
}

#[derive(Debug)]
pub struct Expr {
    pub kind: ExprKind,
    pub span: Span,
}

#[derive(Debug)]
pub enum ExprKind {
    Bool(bool),
    Int(i64),
    Float(f32),
    Name(String),
    Unary(Unary, Box<Expr>),
    Binary(Binary, Box<[Expr; 2]>),
    /// `&&` or `||`.
    Logical(Binary, Box<[Expr; 2]>),
    Cast(Box<Expr>, Name),
    Call(Name, Vec<Expr>),
    FromBits(Name, Box<Expr>),
    /// What is indexed and the index, with the axis of `[axis = index]`.
    Index(Box<[Expr; 2]>, Option<Name>),
    If(Box<[Expr; 3]>),
    Block(Vec<Let>, Box<Expr>),
}
