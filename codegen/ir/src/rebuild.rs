//! Copies a function through a [`Builder`], replacing some instructions on the way.

use crate::{Builder, Function, Inst, Op, Stmt, Type, Value};
use std::cell::Cell;

pub(crate) trait Rewrite {
    /// Builds what replaces an instruction and gives its results, or `None` to keep it.
    fn inst(&self, op: &Op, args: &[Value]) -> Option<Vec<Value>>;

    /// Changes what an operation that is kept refers to.
    fn rename(&self, _: &mut Op) {}

    /// Builds a loop by calling `build`, and perhaps more around it.
    fn around_loop(&self, _header: &[Stmt], build: &dyn Fn()) {
        build();
    }
}

/// A builder with all of `function` but its code.
pub(crate) fn start(function: &Function) -> Builder {
    let b = Builder::new(function.threads);
    b.configure(|new| *new = Function { values: Vec::new(), body: Vec::new(), ..function.clone() });
    b
}

/// Appends the code of `function` to `b`.
pub(crate) fn copy(function: &Function, b: &Builder, rewrite: &dyn Rewrite) {
    let renamed = vec![Cell::new(Value(u32::MAX)); function.values.len()];
    Copier { old: function, b, rewrite, renamed }.block(&function.body);
}

struct Copier<'a> {
    old: &'a Function,
    b: &'a Builder,
    rewrite: &'a dyn Rewrite,
    /// The new value for each old one.
    renamed: Vec<Cell<Value>>,
}

impl Copier<'_> {
    fn new_name(&self, old: Value) -> Value {
        self.renamed[old.0 as usize].get()
    }

    fn block(&self, block: &[Stmt]) {
        for stmt in block {
            match stmt {
                Stmt::Inst(inst) => self.inst(inst),
                Stmt::If { condition, then, otherwise } => {
                    let condition = self.new_name(*condition);
                    self.b.branch(condition, || self.block(then), || self.block(otherwise));
                }
                Stmt::Loop { header, condition, body } => {
                    let test = || {
                        self.block(header);
                        (self.new_name(*condition), ())
                    };
                    let build = || self.b.repeat_while(test, |()| self.block(body));
                    self.rewrite.around_loop(header, &build);
                }
            }
        }
    }

    fn inst(&self, inst: &Inst) {
        let args: Vec<Value> = inst.args.iter().map(|&arg| self.new_name(arg)).collect();
        let types: Vec<Type> = inst.results.iter().map(|&old| self.old.type_of(old)).collect();
        let results = self.rewrite.inst(&inst.op, &args).unwrap_or_else(|| match inst.op {
            Op::Const(bits) => vec![self.b.constant(types[0], bits)],
            Op::Alu(alu) => vec![self.b.alu(alu, &args)],
            ref op => {
                let mut op = op.clone();
                self.rewrite.rename(&mut op);
                self.b.inst(op, &args, &types)
            }
        });
        for (old, new) in inst.results.iter().zip(results) {
            self.renamed[old.0 as usize].set(new);
        }
    }
}
