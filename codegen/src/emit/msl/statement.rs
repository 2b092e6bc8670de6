//! The kernel's body: declarations, control flow, memory and simdgroup operations.

use super::expression::{self, Expr};
use super::naming::Naming;
use super::{scalar_name, type_name};
use crate::Error;
use gemmc_element::Elem;
use gemmc_ir::{
    Access, Fragment, FragmentOp, FragmentRole, FragmentType, Function, Inst, Op, Param,
    SharedMatrix, Shuffle, Space, Stmt, Type, Value, Var,
};
use std::collections::BTreeSet;

const NAMES_PER_LINE: usize = 12;
const LONGEST_CONSTRUCTOR: usize = 60;

pub(super) struct Printer<'f> {
    pub text: String,
    /// Definitions of the functions that `text` calls.
    pub helpers: BTreeSet<&'static str>,
    function: &'f Function,
    naming: Naming,
    exprs: Vec<Expr>,
    declared: Vec<bool>,
    names_given: u32,
    depth: usize,
}

fn unsupported(what: impl std::fmt::Debug) -> Error {
    Error::Internal(format!("Metal has no {what:?}"))
}

fn memory_type(bytes: u8) -> &'static str {
    ["uchar", "ushort", "uint", "uint2", "uint4"][bytes.ilog2() as usize]
}

fn type_letter(ty: Type) -> char {
    match ty {
        Type::Bool => 'p',
        Type::Word => 'u',
        Type::Wide => 'o',
        Type::F32 => 'f',
    }
}

impl<'f> Printer<'f> {
    pub fn new(function: &'f Function) -> Printer<'f> {
        Printer {
            text: String::new(),
            helpers: BTreeSet::new(),
            function,
            naming: Naming::of(function),
            exprs: vec![Expr::default(); function.values.len()],
            declared: vec![false; function.vars.len()],
            names_given: 0,
            depth: 1,
        }
    }

    pub fn body(&mut self) -> Result<(), Error> {
        self.line("const uint block = group.y * groups.x + group.x;");
        self.line("if (block >= scalars.blocks) return;");
        if self.function.shared_bytes > 0 {
            self.line("threadgroup uchar* shared = (threadgroup uchar*)shared_words;");
        }
        self.declare_outer()?;
        self.text.push('\n');
        self.block(&self.function.body)
    }

    /// Declares the matrices, and the variables that outlive the block which first assigns them.
    fn declare_outer(&mut self) -> Result<(), Error> {
        let mut outer = BTreeSet::new();
        self.function.for_each_inst(|inst| match inst.op {
            Op::Get(var) | Op::Set(var) if !self.naming.is_local(var) => drop(outer.insert(var)),
            _ => {}
        });
        let mut declarations = Vec::new();
        for var in outer {
            self.declared[var.0 as usize] = true;
            let ty = type_name(self.function.vars[var.0 as usize]);
            declarations.push((ty.to_owned(), self.var(var)));
        }
        for fragment in (0..self.function.fragments.len() as u32).map(Fragment) {
            let ty = format!("simdgroup_{}8x8", self.fragment_elem(fragment)?);
            declarations.push((ty, self.fragment(fragment)));
        }
        declarations.sort_by(|a, b| a.0.cmp(&b.0));
        let same_type = declarations.chunk_by(|a, b| a.0 == b.0);
        for line in same_type.flat_map(|run| run.chunks(NAMES_PER_LINE)) {
            let names: Vec<&str> = line.iter().map(|(_, name)| name.as_str()).collect();
            self.line(format!("{} {};", line[0].0, names.join(", ")));
        }
        Ok(())
    }

    fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend(std::iter::repeat_n("    ", self.depth).chain([line.as_ref(), "\n"]));
    }

    fn expr(&self, value: Value) -> Expr {
        self.exprs[value.0 as usize].clone()
    }

    fn var(&self, var: Var) -> String {
        format!("{}var{}", type_letter(self.function.vars[var.0 as usize]), var.0)
    }

    fn block(&mut self, block: &[Stmt]) -> Result<(), Error> {
        block.iter().try_for_each(|stmt| match stmt {
            Stmt::Inst(inst) => self.inst(inst),
            Stmt::If { condition, then, otherwise } => {
                self.line(format!("if ({}) {{", self.expr(*condition)));
                self.nested(then)?;
                if !otherwise.is_empty() {
                    self.line("} else {");
                    self.nested(otherwise)?;
                }
                self.line("}");
                Ok(())
            }
            Stmt::Loop { header, condition, body } => self.repeat(header, *condition, body),
        })
    }

    fn nested(&mut self, block: &[Stmt]) -> Result<(), Error> {
        self.depth += 1;
        self.block(block)?;
        self.depth -= 1;
        Ok(())
    }

    fn repeat(&mut self, header: &[Stmt], condition: Value, body: &[Stmt]) -> Result<(), Error> {
        let start = self.text.len();
        self.nested(header)?;
        let header = self.text.split_off(start);
        if header.is_empty() {
            self.line(format!("while ({}) {{", self.expr(condition)));
        } else {
            self.line("while (true) {");
            self.text.push_str(&header);
            self.line(format!("    if ({}) break;", self.expr(condition).negated()));
        }
        self.nested(body)?;
        self.line("}");
        Ok(())
    }

    fn inst(&mut self, inst: &Inst) -> Result<(), Error> {
        let args: Vec<Expr> = inst.args.iter().map(|&arg| self.expr(arg)).collect();
        if !inst.results.is_empty() {
            let expr = self.value(inst, &args)?;
            self.define(&inst.results, expr);
            return Ok(());
        }
        let statement = match &inst.op {
            Op::Set(var) if args[0].to_string() == self.var(*var) => return Ok(()),
            Op::Set(var) if std::mem::replace(&mut self.declared[var.0 as usize], true) => {
                format!("{} = {}", self.var(*var), args[0])
            }
            Op::Set(var) => {
                let ty = type_name(self.function.vars[var.0 as usize]);
                format!("{ty} {} = {}", self.var(*var), args[0])
            }
            Op::Store(access) => {
                let stored = match access.bytes {
                    4 => args[1].clone(),
                    bytes => self.constructor(memory_type(bytes), &args[1..]),
                };
                format!("{} = {stored}", self.place(access, &args[0]))
            }
            Op::Barrier { global: false } => {
                "threadgroup_barrier(mem_flags::mem_threadgroup)".into()
            }
            Op::Barrier { global: true } => {
                "threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device)".into()
            }
            Op::SubgroupBarrier => "simdgroup_barrier(mem_flags::mem_threadgroup)".into(),
            Op::Fragment(op) => self.matrix(op, &args)?,
            Op::WaitForPrevious | Op::ReleaseNext => return Ok(()),
            op => return Err(unsupported(op)),
        };
        self.line(statement + ";");
        Ok(())
    }

    /// With a line for each component, if they are long.
    fn constructor(&self, ty: &str, components: &[Expr]) -> Expr {
        let call = Expr::call(ty, components);
        if components.len() == 1 || call.to_string().len() <= LONGEST_CONSTRUCTOR {
            return call;
        }
        let indent = "    ".repeat(self.depth + 1);
        let lines: Vec<String> = components.iter().map(|it| format!("\n{indent}{it}")).collect();
        Expr::atom(format!("{ty}({})", lines.join(",")))
    }

    fn value(&mut self, inst: &Inst, args: &[Expr]) -> Result<Expr, Error> {
        Ok(match &inst.op {
            Op::Const(bits) => expression::literal(self.function.type_of(inst.results[0]), *bits),
            Op::Param(index) => Expr::atom(format!("scalars.{}", scalar_name(*index))),
            Op::Special(which) => expression::special(*which),
            Op::Alu(alu) => {
                self.helpers.extend(expression::helper(*alu));
                let ty = self.function.type_of(inst.args[0]);
                expression::arithmetic(*alu, ty, args).ok_or_else(|| unsupported(alu))?
            }
            Op::Get(var) => Expr::atom(self.var(*var)),
            Op::Load(access) => Expr::atom(self.place(access, &args[0])),
            Op::AtomicAdd(space) => {
                let counter = self.pointer(*space, "atomic_uint", &args[0]);
                let args =
                    [Expr::atom(counter), args[1].clone(), Expr::atom("memory_order_relaxed")];
                Expr::call("atomic_fetch_add_explicit", &args)
            }
            Op::Shuffle(how) => {
                let name = if *how == Shuffle::Xor { "simd_shuffle_xor" } else { "simd_shuffle" };
                Expr::call(name, &[args[0].clone(), args[1].through("ushort")])
            }
            Op::SubgroupSum => args[0].through("simd_sum"),
            op => return Err(unsupported(op)),
        })
    }

    fn define(&mut self, results: &[Value], expr: Expr) {
        let first = results[0];
        if self.naming.is_inlined(first) {
            self.exprs[first.0 as usize] = expr;
            return;
        }
        self.names_given += 1;
        let ty = self.function.type_of(first);
        let name = format!("{}{}", type_letter(ty), self.names_given);
        if let Some(pair) = expr.pair() {
            let name = format!("h{}", self.names_given);
            self.line(format!("const half2 {name} = {pair};"));
            self.exprs[first.0 as usize] = Expr::atom(name).bits_of_pair();
        } else if let [_] = results {
            self.line(format!("const {} {name} = {expr};", type_name(ty)));
            self.exprs[first.0 as usize] = Expr::atom(name);
        } else {
            self.line(format!("const uint{} {name} = {expr};", results.len()));
            for (result, component) in results.iter().zip(['x', 'y', 'z', 'w']) {
                self.exprs[result.0 as usize] = Expr::atom(format!("{name}.{component}"));
            }
        }
    }

    fn place(&self, access: &Access, offset: &Expr) -> String {
        let offset = match access.displacement {
            0 => offset.clone(),
            bytes => Expr::binary(offset, "+", &Expr::atom(format!("{bytes}u"))),
        };
        format!("*{}", self.pointer(access.space, memory_type(access.bytes), &offset))
    }

    fn pointer(&self, space: Space, pointee: &str, offset: &Expr) -> String {
        let (qualifiers, base) = match space {
            Space::Buffer(index) => {
                let param = self.function.params[index as usize];
                let writable = param == Param::Buffer { writable: true };
                (if writable { "device" } else { "const device" }, format!("buffer{index}"))
            }
            Space::Shared => ("threadgroup", "shared".to_owned()),
            Space::Constant => ("constant", "(constant uchar*)tables".to_owned()),
        };
        // The other spaces' offsets may wrap.
        let offset =
            if matches!(space, Space::Buffer(_)) { offset.terms() } else { offset.operand() };
        format!("({qualifiers} {pointee}*)({base} + {offset})")
    }

    fn fragment(&self, fragment: Fragment) -> String {
        let role = match self.function.fragments[fragment.0 as usize].role {
            FragmentRole::A => "a",
            FragmentRole::B => "b",
            FragmentRole::Sum => "sum",
        };
        format!("{role}{}", fragment.0)
    }

    fn fragment_elem(&self, fragment: Fragment) -> Result<&'static str, Error> {
        match self.function.fragments[fragment.0 as usize] {
            FragmentType { elem: Elem::F16, rows: 8, columns: 8, .. } => Ok("half"),
            FragmentType { elem: Elem::BF16, rows: 8, columns: 8, .. } => Ok("bfloat"),
            FragmentType { elem: Elem::F32, rows: 8, columns: 8, .. } => Ok("float"),
            other => Err(unsupported(other)),
        }
    }

    fn matrix(&self, op: &FragmentOp, args: &[Expr]) -> Result<String, Error> {
        let transfer = |verb: &str, fragment: Fragment, layout: SharedMatrix| {
            let pointer = self.pointer(Space::Shared, self.fragment_elem(fragment)?, &args[0]);
            let pitch = layout.pitch / self.function.fragments[fragment.0 as usize].elem.bytes();
            let transposed = if layout.column_major { ", ulong2(0, 0), true" } else { "" };
            let name = self.fragment(fragment);
            Ok(format!("simdgroup_{verb}({name}, {pointer}, {pitch}{transposed})"))
        };
        match *op {
            FragmentOp::Tile(..) => Err(unsupported(op)),
            FragmentOp::Zero(fragment) => {
                let (name, elem) = (self.fragment(fragment), self.fragment_elem(fragment)?);
                Ok(format!("{name} = make_filled_simdgroup_matrix<{elem}, 8, 8>({elem}(0.0f))"))
            }
            FragmentOp::Load(fragment, layout) => transfer("load", fragment, layout),
            FragmentOp::Store(fragment, layout) => transfer("store", fragment, layout),
            FragmentOp::MultiplyAdd { a, b, sum } => {
                let [a, b, sum] = [a, b, sum].map(|fragment| self.fragment(fragment));
                Ok(format!("simdgroup_multiply_accumulate({sum}, {a}, {b}, {sum})"))
            }
        }
    }
}
