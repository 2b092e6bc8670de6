//! Decides which values need a name, and where each variable is declared.

use gemmc_ir::{Alu, Function, Inst, Op, Stmt, Value, Var};
use std::ops::Range;

/// The most operations printed as one expression.
const MAX_INLINED: u32 = 4;

pub(super) struct Naming {
    /// Values that are written out where they are used.
    inlined: Vec<bool>,
    /// Variables that their first assignment can declare.
    local: Vec<bool>,
}

impl Naming {
    pub fn of(function: &Function) -> Naming {
        let mut survey = Survey {
            values: vec![ValueUses::default(); function.values.len()],
            vars: vec![VarUses::default(); function.vars.len()],
            ..Survey::default()
        };
        survey.block(&function.body, length(&function.body));
        let local = survey.vars.iter().map(|var| var.last < var.scope_end).collect();
        Naming { inlined: survey.inlined(), local }
    }

    pub fn is_inlined(&self, value: Value) -> bool {
        self.inlined[value.0 as usize]
    }

    pub fn is_local(&self, var: Var) -> bool {
        self.local[var.0 as usize]
    }
}

/// Positions count instructions and conditions in program order.
#[derive(Clone, Default)]
struct ValueUses {
    defined: u32,
    count: u32,
    /// The last position at which it is needed.
    last: u32,
    is_in_loop: bool,
    used_in_deeper_loop: bool,
}

#[derive(Clone, Default)]
struct VarUses {
    accessed: bool,
    assignments: Vec<u32>,
    last: u32,
    /// The end of the block that holds its first access, if that is an assignment; else 0.
    scope_end: u32,
}

#[derive(Default)]
struct Survey<'f> {
    position: u32,
    open_loops: Vec<Range<u32>>,
    insts: Vec<&'f Inst>,
    values: Vec<ValueUses>,
    vars: Vec<VarUses>,
}

fn length(block: &[Stmt]) -> u32 {
    let nested = |stmt: &Stmt| match stmt {
        Stmt::Inst(_) => 0,
        Stmt::If { then: first, otherwise: second, .. }
        | Stmt::Loop { header: first, body: second, .. } => length(first) + length(second),
    };
    block.iter().map(|stmt| 1 + nested(stmt)).sum()
}

impl<'f> Survey<'f> {
    fn block(&mut self, block: &'f [Stmt], end: u32) {
        for stmt in block {
            match stmt {
                Stmt::Inst(inst) => self.inst(inst, end),
                Stmt::If { condition, then, otherwise } => {
                    self.step(&[*condition]);
                    self.block(then, self.position + length(then));
                    self.block(otherwise, self.position + length(otherwise));
                }
                Stmt::Loop { header, condition, body } => {
                    let end = self.position + length(std::slice::from_ref(stmt));
                    self.open_loops.push(self.position..end);
                    self.block(header, end);
                    self.step(&[*condition]);
                    self.block(body, end);
                    self.open_loops.pop();
                }
            }
        }
    }

    fn inst(&mut self, inst: &'f Inst, block_end: u32) {
        self.insts.push(inst);
        for result in &inst.results {
            let uses = &mut self.values[result.0 as usize];
            (uses.defined, uses.is_in_loop) = (self.position, !self.open_loops.is_empty());
        }
        if let Op::Get(var) | Op::Set(var) = inst.op {
            let var = &mut self.vars[var.0 as usize];
            if matches!(inst.op, Op::Set(_)) {
                var.assignments.push(self.position);
                if !var.accessed {
                    var.scope_end = block_end;
                }
            }
            (var.accessed, var.last) = (true, self.position);
        }
        self.step(&inst.args);
    }

    fn step(&mut self, args: &[Value]) {
        for arg in args {
            let uses = &mut self.values[arg.0 as usize];
            let deeper = self.open_loops.iter().find(|span| span.start > uses.defined);
            uses.count += 1;
            uses.last = uses.last.max(deeper.map_or(self.position, |span| span.end));
            uses.used_in_deeper_loop |= deeper.is_some();
        }
        self.position += 1;
    }

    fn inlined(mut self) -> Vec<bool> {
        let mut inlined = vec![false; self.values.len()];
        let mut operations = vec![0; self.values.len()];
        let mut is_widened = vec![false; self.values.len()];
        for inst in self.insts.iter().filter(|inst| inst.op.is_pure()) {
            let result = inst.results[0].0 as usize;
            let uses = &self.values[result];
            let size = 1 + inst.args.iter().map(|arg| operations[arg.0 as usize]).sum::<u32>();
            is_widened[result] = inst.op == Op::Alu(Alu::Widen);
            // An access takes a pointer and a 32-bit offset, so their sum is left for each to make.
            let is_offset = is_widened[result]
                || inst.op == Op::Alu(Alu::Add) && is_widened[inst.args[1].0 as usize];
            if inst.args.is_empty() || is_offset && uses.is_in_loop && !uses.used_in_deeper_loop {
                inlined[result] = true;
            } else if uses.count == 1 && !uses.used_in_deeper_loop && size < MAX_INLINED {
                (inlined[result], operations[result]) = (true, size);
            }
        }
        // A variable stands for a value read from it, unless it is assigned before the last use.
        for inst in self.insts.iter().rev() {
            let Some(&Value(result)) = inst.results.first() else { continue };
            let ValueUses { defined, last, .. } = self.values[result as usize];
            if let Op::Get(var) = inst.op {
                let assignments = &self.vars[var.0 as usize].assignments;
                inlined[result as usize] = !assignments.iter().any(|&at| defined < at && at < last);
            } else if inlined[result as usize] {
                for arg in &inst.args {
                    let uses = &mut self.values[arg.0 as usize];
                    uses.last = uses.last.max(last);
                }
            }
        }
        inlined
    }
}
