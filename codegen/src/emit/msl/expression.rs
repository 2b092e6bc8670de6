//! Literals and arithmetic, with the parentheses that a reader needs.

use gemmc_ir::{Alu, Comparison, Half, Special, Type};
use std::fmt;

const PERMUTE: &str = "\
static inline uint byte_of(uint low, uint high, uint index) {
    return (((index & 4u) != 0u ? high : low) >> ((index & 3u) * 8u)) & 0xffu;
}

// Byte i of the result is the byte of `high:low` that nibble i of `selector` names.
static inline uint permute(uint low, uint high, uint selector) {
    return byte_of(low, high, selector) | (byte_of(low, high, selector >> 4u) << 8u)
        | (byte_of(low, high, selector >> 8u) << 16u) | (byte_of(low, high, selector >> 12u) << 24u);
}
";

const BIT_SELECT: &str = "\
static inline uint bit_select(uint mask, uint ones, uint zeros) {
    return (ones & mask) | (zeros & ~mask);
}
";

const FUNNEL: &str = "\
static inline uint funnel_right(uint low, uint high, uint amount) {
    return (low >> amount) | ((high << 1u) << (31u - amount));
}
";

const DOT4: &str = "\
// Adds the products of four signed bytes.
static inline uint dot4(uint a, uint b, uint sum) {
    const char4 x = as_type<char4>(a);
    const char4 y = as_type<char4>(b);
    return sum + uint(x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w);
}
";

#[derive(Clone, Default)]
pub(super) struct Expr {
    text: String,
    /// Its outermost operator, if it has one.
    operator: Option<&'static str>,
    /// The `half2` whose bits it is, if it only casts one.
    pair: Option<Box<Expr>>,
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Expr {
    pub fn atom(text: impl Into<String>) -> Expr {
        Expr { text: text.into(), ..Expr::default() }
    }

    fn prefixed(operator: &'static str, operand: &Expr) -> Expr {
        Expr {
            text: format!("{operator}{}", operand.operand()),
            operator: Some("prefix"),
            pair: None,
        }
    }

    pub fn negated(&self) -> Expr {
        Expr::prefixed("!", self)
    }

    /// Its text, safe beside any operator.
    pub fn operand(&self) -> String {
        if self.operator.is_some() { format!("({self})") } else { self.text.clone() }
    }

    /// Its text after a pointer and a plus. The terms of a sum are then added to that in turn.
    pub fn terms(&self) -> String {
        if self.operator == Some("+") { self.text.clone() } else { self.operand() }
    }

    pub fn binary(left: &Expr, operator: &'static str, right: &Expr) -> Expr {
        let side = |expr: &Expr, is_left: bool| {
            let binds_tighter = match (expr.operator, operator) {
                (Some("*"), "+" | "-") | (Some("<" | "<=" | "==" | "!="), "&&" | "||") => true,
                (Some("prefix"), _) => true,
                (Some(inner), "+" | "*" | "|" | "&&") => is_left && inner == operator,
                _ => false,
            };
            if binds_tighter { expr.text.clone() } else { expr.operand() }
        };
        let text = format!("{} {operator} {}", side(left, true), side(right, false));
        Expr { text, operator: Some(operator), pair: None }
    }

    pub fn call(name: &str, args: &[Expr]) -> Expr {
        let args: Vec<&str> = args.iter().map(|arg| arg.text.as_str()).collect();
        Expr::atom(format!("{name}({})", args.join(", ")))
    }

    pub fn through(&self, function: &str) -> Expr {
        Expr::call(function, std::slice::from_ref(self))
    }

    /// The word that holds this `half2`.
    pub fn bits_of_pair(self) -> Expr {
        Expr { pair: Some(Box::new(self.clone())), ..self.through("as_type<uint>") }
    }

    pub fn pair(&self) -> Option<&Expr> {
        self.pair.as_deref()
    }

    fn as_pair(&self) -> Expr {
        self.pair().cloned().unwrap_or_else(|| self.through("as_type<half2>"))
    }
}

pub(super) fn literal(ty: Type, bits: u64) -> Expr {
    let float = f32::from_bits(bits as u32);
    Expr::atom(match ty {
        Type::Bool => (bits != 0).to_string(),
        Type::Word if bits > 4096 || (bits > 31 && (bits + 1).is_power_of_two()) => {
            format!("{bits:#x}u")
        }
        Type::Word => format!("{bits}u"),
        Type::Wide => format!("{bits}ul"),
        Type::F32 if !float.is_normal() && bits != 0 => format!("as_type<float>({bits:#x}u)"),
        Type::F32 if float < 0.0 => return Expr::prefixed("-", &literal(ty, bits ^ 1 << 31)),
        Type::F32 => format!("{float:?}f"),
    })
}

pub(super) fn special(which: Special) -> Expr {
    Expr::atom(match which {
        Special::ThreadIndex => "thread_index",
        Special::BlockIndex => "block",
        Special::LaneIndex => "lane",
        Special::SubgroupIndex => "simdgroup",
        Special::SubgroupSize => "lanes",
    })
}

/// The function that the expression for `alu` calls, if Metal's library does not have it.
pub(super) fn helper(alu: Alu) -> Option<&'static str> {
    match alu {
        Alu::Permute => Some(PERMUTE),
        Alu::BitSelect => Some(BIT_SELECT),
        Alu::FunnelShr => Some(FUNNEL),
        Alu::Dot4 => Some(DOT4),
        _ => None,
    }
}

/// `alu` on `args`, whose first has type `ty`; `None` for what should have been expanded.
pub(super) fn arithmetic(alu: Alu, ty: Type, args: &[Expr]) -> Option<Expr> {
    let all = |function: &str| args.iter().map(|arg| arg.through(function)).collect::<Vec<_>>();
    let signed = || all("as_type<int>");
    let halves = || args.iter().map(Expr::as_pair).collect::<Vec<_>>();
    let infix = |operator, args: &[Expr]| Expr::binary(&args[0], operator, &args[1]);
    let word = |expr: Expr| expr.through("as_type<uint>");
    if (alu, ty) == (Alu::Xor, Type::Bool) && args[1].text == "true" {
        return Some(args[0].negated());
    } else if let Some(operator) = operator(alu, ty) {
        return Some(infix(operator, args));
    } else if let Some(function) = function(alu, ty) {
        return Some(Expr::call(function, args));
    }
    Some(match alu {
        Alu::Select => {
            let [condition, then, otherwise] = [0, 1, 2].map(|i| args[i].operand());
            Expr {
                text: format!("{condition} ? {then} : {otherwise}"),
                operator: Some("?"),
                pair: None,
            }
        }
        Alu::Neg => Expr::prefixed("-", &args[0]),
        Alu::MaxSigned => word(Expr::call("max", &signed())),
        Alu::ShrSigned => word(Expr::binary(&signed()[0], ">>", &args[1])),
        Alu::CompareSigned(how) => infix(comparison(how), &signed()),
        Alu::SignedToFloat => signed()[0].through("float"),
        Alu::FloatToSigned => word(args[0].through("int")),
        Alu::UnpackHalf { half: Half::F16, high } => {
            Expr::atom(format!("float({}.{})", halves()[0].operand(), if high { 'y' } else { 'x' }))
        }
        Alu::PackHalves(Half::F16) => Expr::call("half2", &all("half")).bits_of_pair(),
        Alu::PairAdd(Half::F16) => infix("+", &halves()).bits_of_pair(),
        Alu::PairMul(Half::F16) => infix("*", &halves()).bits_of_pair(),
        Alu::PairFma(Half::F16) => Expr::call("fma", &halves()).bits_of_pair(),
        _ => return None,
    })
}

fn operator(alu: Alu, ty: Type) -> Option<&'static str> {
    Some(match (alu, ty) {
        (Alu::And, Type::Bool) => "&&",
        (Alu::Or, Type::Bool) => "||",
        (Alu::Xor, Type::Bool) => "!=",
        (Alu::Add, _) => "+",
        (Alu::Sub, _) => "-",
        (Alu::Mul, _) => "*",
        (Alu::Div, Type::Word) => "/",
        (Alu::Rem, _) => "%",
        (Alu::And, _) => "&",
        (Alu::Or, _) => "|",
        (Alu::Xor, _) => "^",
        (Alu::Shl, _) => "<<",
        (Alu::Shr, _) => ">>",
        (Alu::Compare(how), _) => comparison(how),
        _ => return None,
    })
}

fn comparison(how: Comparison) -> &'static str {
    match how {
        Comparison::Eq => "==",
        Comparison::Ne => "!=",
        Comparison::Lt => "<",
        Comparison::Le => "<=",
    }
}

/// The `precise` functions keep their full range whatever the compiler's options.
fn function(alu: Alu, ty: Type) -> Option<&'static str> {
    Some(match (alu, ty) {
        (Alu::Min, Type::F32) => "precise::fmin",
        (Alu::Max, Type::F32) => "precise::fmax",
        (Alu::Min, _) => "min",
        (Alu::Max, _) => "max",
        (Alu::Div | Alu::DivExact, _) => "precise::divide",
        (Alu::Sqrt, _) => "precise::sqrt",
        (Alu::Exp2, _) => "precise::exp2",
        (Alu::Log2, _) => "precise::log2",
        (Alu::Fma, _) => "fma",
        (Alu::Abs, _) => "fabs",
        (Alu::Popcount, _) => "popcount",
        (Alu::Widen, _) => "ulong",
        (Alu::Narrow, _) => "uint",
        (Alu::UnsignedToFloat, _) => "float",
        (Alu::Bitcast, Type::F32) => "as_type<uint>",
        (Alu::Bitcast, _) => "as_type<float>",
        (Alu::Permute, _) => "permute",
        (Alu::BitSelect, _) => "bit_select",
        (Alu::FunnelShr, _) => "funnel_right",
        (Alu::Dot4, _) => "dot4",
        _ => return None,
    })
}
