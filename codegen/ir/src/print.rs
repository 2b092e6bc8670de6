//! Functions as text, for people to read.

use crate::{Access, Caching, Function, HopperOp, Inst, Op, Space, Stmt, Type, Value, Wgmma};
use std::fmt::{self, Display, Formatter};

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

impl Display for Space {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Space::Buffer(index) => write!(f, "buffer{index}"),
            Space::Shared => f.write_str("shared"),
            Space::Constant => f.write_str("constant"),
        }
    }
}

impl Display for Access {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Access { space, displacement, bytes, base_align, caching } = self;
        write!(f, "{bytes}({space} + {displacement}, align {base_align}")?;
        match caching {
            Caching::Normal => f.write_str(")"),
            _ => write!(f, ", {caching:?})"),
        }
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Op::Const(bits) => write!(f, "{bits:#x}"),
            Op::Special(special) => write!(f, "{special:?}"),
            Op::Alu(alu) => write!(f, "{alu:?}"),
            Op::Get(var) => write!(f, "Get(var{})", var.0),
            Op::Set(var) => write!(f, "Set(var{})", var.0),
            Op::Load(access) => write!(f, "Load{access}"),
            Op::Store(access) => write!(f, "Store{access}"),
            Op::Mma(mma) => {
                let [m, n, k] = mma.shape;
                write!(f, "Mma({:?} m{m}n{n}k{k} {} {})", mma.unit, mma.a, mma.b)
            }
            Op::Fragment(op) => write!(f, "Fragment{op:?}"),
            Op::Hopper(HopperOp::Wgmma(product)) => {
                let Wgmma { a, b, a_shared, b_shared, sums } = &**product;
                let first = sums.first().map_or(0, |var| var.0);
                let n = 2 * sums.len();
                write!(f, "Wgmma(n{n} {a} {b}, sums from var{first}, {a_shared:?}, {b_shared:?})")
            }
            Op::Hopper(op) => write!(f, "{op:?}"),
            _ => write!(f, "{self:?}"),
        }
    }
}

impl Display for Inst {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let list = |values: &[Value]| values.iter().map(Value::to_string).collect::<Vec<_>>();
        if !self.results.is_empty() {
            write!(f, "{} = ", list(&self.results).join(", "))?;
        }
        write!(f, "{}", self.op)?;
        if !self.args.is_empty() {
            write!(f, " {}", list(&self.args).join(", "))?;
        }
        Ok(())
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "threads {}, shared bytes {}", self.threads, self.shared_bytes)?;
        if let Some(size) = self.subgroup_size {
            write!(f, ", subgroup {size}")?;
        }
        write!(f, ", cluster {}, blocks per SM {}", self.cluster, self.blocks_per_sm)?;
        writeln!(f, "{}", if self.narrow_addresses { ", narrow addresses" } else { "" })?;
        for (index, param) in self.params.iter().enumerate() {
            writeln!(f, "param {index}: {param:?}")?;
        }
        for (index, ty) in self.fragments.iter().enumerate() {
            writeln!(
                f,
                "fragment {index}: {:?} {}[{}, {}]",
                ty.role, ty.elem, ty.rows, ty.columns
            )?;
        }
        for (line, words) in self.constants.chunks(8).enumerate() {
            writeln!(f, "constant + {}: {words:08x?}", line * 32)?;
        }
        self.print_block(f, &self.body, 0)
    }
}

impl Function {
    fn print_block(&self, f: &mut Formatter<'_>, block: &[Stmt], indent: usize) -> fmt::Result {
        let margin = " ".repeat(indent);
        for stmt in block {
            let (opening, first, middle, second) = match stmt {
                Stmt::Inst(inst) => {
                    writeln!(f, "{margin}{inst}{}", self.remark(inst))?;
                    continue;
                }
                Stmt::If { condition, then, otherwise } => {
                    (format!("if {condition}"), then, "else".to_owned(), otherwise)
                }
                Stmt::Loop { header, condition, body } => {
                    ("loop".to_owned(), header, format!("while {condition}"), body)
                }
            };
            writeln!(f, "{margin}{opening} {{")?;
            self.print_block(f, first, indent + 2)?;
            if !second.is_empty() || matches!(stmt, Stmt::Loop { .. }) {
                writeln!(f, "{margin}}} {middle} {{")?;
                self.print_block(f, second, indent + 2)?;
            }
            writeln!(f, "{margin}}}")?;
        }
        Ok(())
    }

    /// The type of the result, and the number that a constant stands for.
    fn remark(&self, inst: &Inst) -> String {
        let ty = inst.results.first().and_then(|result| self.values.get(result.0 as usize));
        match (&inst.op, ty) {
            (Op::Const(bits), Some(Type::F32)) => format!(" : {:?}", f32::from_bits(*bits as u32)),
            (Op::Const(bits), Some(ty)) => format!(" : {ty:?} {bits}"),
            (_, Some(ty)) => format!(" : {ty:?}"),
            (_, None) => String::new(),
        }
    }
}
