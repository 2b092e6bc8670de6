//! Branches, loops, and guards in place of short branches.

use super::{Class, Operand, Printer};
use crate::Error;
use gemmc_ir::{Alu, Comparison, HopperOp, Inst, Op, Special, Stmt, Value};

/// The longest arm that every thread steps through rather than branch around.
const MAX_GUARDED: usize = 16;

impl Printer<'_> {
    pub(super) fn block(&mut self, block: &[Stmt]) -> Result<(), Error> {
        for stmt in block {
            match stmt {
                Stmt::Inst(inst) => self.inst(inst)?,
                Stmt::If { condition, then, otherwise } => {
                    self.branch(*condition, then, otherwise)?
                }
                Stmt::Loop { header, condition, body } => self.repeat(header, *condition, body)?,
            }
        }
        Ok(())
    }

    /// A block that may not run, so that nothing after it can use its addresses.
    fn nested(&mut self, block: &[Stmt]) -> Result<(), Error> {
        let outer = self.addresses.clone();
        self.block(block)?;
        self.addresses = outer;
        Ok(())
    }

    pub(super) fn new_label(&mut self) -> String {
        self.label_count += 1;
        format!("$L{}", self.label_count)
    }

    pub(super) fn place(&mut self, label: &str) {
        self.text.extend([label, ":\n"]);
    }

    fn repeat(&mut self, header: &[Stmt], condition: Value, body: &[Stmt]) -> Result<(), Error> {
        let (top, end) = (self.new_label(), self.new_label());
        self.place(&top);
        // Lowering has unrolled what should be, within its register budget.
        self.put(".pragma \"nounroll\"");
        self.block(header)?;
        let condition = self.operand(condition);
        put!(self, "@!{condition} bra {end}");
        self.nested(body)?;
        put!(self, "bra {top}");
        self.place(&end);
        Ok(())
    }

    fn branch(&mut self, condition: Value, then: &[Stmt], otherwise: &[Stmt]) -> Result<(), Error> {
        let elects = starts_copies(then) && self.picks_first_lane(condition);
        let condition = self.operand(condition);
        if let (Some(then), Some(otherwise)) = (guardable(then), guardable(otherwise)) {
            self.guarded((condition, false), &then)?;
            return self.guarded((condition, true), &otherwise);
        }
        let skip = self.new_label();
        put!(self, "@!{condition} bra {skip}");
        if elects && otherwise.is_empty() {
            // This always holds. Without it ptxas wraps each copy in a loop over the active lanes.
            let elected = self.fresh(Class::Predicate);
            put!(self, "elect.sync _|{elected}, 1");
            put!(self, "@!{elected} bra {skip}");
        }
        self.nested(then)?;
        if otherwise.is_empty() {
            self.place(&skip);
            return Ok(());
        }
        let end = self.new_label();
        put!(self, "bra {end}");
        self.place(&skip);
        self.nested(otherwise)?;
        self.place(&end);
        Ok(())
    }

    /// Whether a condition says that the index of the lane or of the thread is zero.
    fn picks_first_lane(&self, condition: Value) -> bool {
        let is_equality = |inst: &&Inst| inst.op == Op::Alu(Alu::Compare(Comparison::Eq));
        self.definition(condition).filter(is_equality).is_some_and(|equality| {
            let index = self.definition(equality.args[0]).map(|inst| &inst.op);
            matches!(index, Some(Op::Special(Special::LaneIndex | Special::ThreadIndex)))
                && self.constant(equality.args[1]) == Some(0)
        })
    }

    fn guarded(&mut self, guard: (Operand, bool), insts: &[&Inst]) -> Result<(), Error> {
        for inst in insts {
            if let Op::Load(_) = inst.op {
                inst.results.iter().for_each(|&result| self.prepare_guarded_result(result, insts));
            }
            self.guard = (!inst.op.is_pure() && !matches!(inst.op, Op::Get(_))).then_some(guard);
            self.inst(inst)?;
            self.guard = None;
        }
        Ok(())
    }

    /// Loads straight into the variable that `result` is for, since a copy would wait for the load.
    /// Failing that it defines `result` in all threads, or it would be live around any outer loop.
    fn prepare_guarded_result(&mut self, result: Value, insts: &[&Inst]) {
        let mentions = |var| {
            insts
                .iter()
                .filter(|inst| matches!(inst.op, Op::Get(v) | Op::Set(v) if v == var))
                .count()
        };
        let target = insts.iter().find_map(|inst| match inst.op {
            Op::Set(var) if inst.args[0] == result && mentions(var) == 1 => Some(var),
            _ => None,
        });
        match target {
            Some(var) => self.values[result.0 as usize] = Some(self.vars[var.0 as usize]),
            None => {
                let register = self.operand(result);
                self.copy(register, Operand::Integer(0));
            }
        }
    }
}

fn starts_copies(block: &[Stmt]) -> bool {
    use HopperOp::{BulkCopy, TensorLoad, TensorStore};
    let mut found = false;
    gemmc_ir::for_each_inst(block, &mut |inst| {
        found |=
            matches!(inst.op, Op::Hopper(BulkCopy { .. } | TensorLoad { .. } | TensorStore { .. }));
    });
    found
}

/// The instructions of `block`, if it is short and each can take a guard.
fn guardable(block: &[Stmt]) -> Option<Vec<&Inst>> {
    let takes_guard = |op: &Op| match op {
        Op::Get(_) | Op::Set(_) | Op::Load(_) | Op::Store(_) | Op::AsyncCopy { .. } => true,
        Op::Hopper(HopperOp::BarrierArrive | HopperOp::BarrierArriveRemote) => true,
        // Behind a branch, these can make ptxas give up uniform registers in the loops around.
        Op::Hopper(HopperOp::TensorStore { .. } | HopperOp::BulkCommit | HopperOp::BulkWait(_)) => {
            true
        }
        op => op.is_pure(),
    };
    let insts = block.iter().map(|stmt| match stmt {
        Stmt::Inst(inst) if block.len() <= MAX_GUARDED && takes_guard(&inst.op) => Some(inst),
        _ => None,
    });
    insts.collect()
}
