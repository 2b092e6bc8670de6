//! What a loop does to variables.

use gemmc_ir::{Alu, Comparison, Function, Inst, Op, Stmt, Value, Var, for_each_inst};
use rustc_hash::FxHashMap;
use std::slice::from_ref;

/// A variable to which each turn of a loop adds a constant, and which nothing else in it sets.
pub struct Counter {
    pub var: Var,
    /// Its value at the start of the turn.
    pub read: Value,
    pub step: u32,
    /// The loop runs while it is below this, which is made before the loop.
    pub end: Option<Value>,
}

fn written(inst: &Inst) -> &[Var] {
    match &inst.op {
        Op::Set(var) => from_ref(var),
        Op::Hopper(op) => op.vars(),
        _ => &[],
    }
}

fn mentions(block: &[Stmt]) -> FxHashMap<Var, usize> {
    let mut counts = FxHashMap::default();
    for_each_inst(block, &mut |inst| {
        let vars = if let Op::Get(var) = &inst.op { from_ref(var) } else { written(inst) };
        vars.iter().for_each(|&var| *counts.entry(var).or_default() += 1);
    });
    counts
}

/// Adds the variables that a block sets before any use, and that are used nowhere outside it.
fn add_locals(block: &[Stmt], everywhere: &FxHashMap<Var, usize>, locals: &mut Vec<Var>) {
    let mut ahead = mentions(block);
    for stmt in block {
        match stmt {
            Stmt::Inst(Inst { op: Op::Set(var), .. }) if ahead.get(var) == everywhere.get(var) => {
                locals.push(*var)
            }
            Stmt::Inst(_) => {}
            Stmt::If { then: first, otherwise: second, .. }
            | Stmt::Loop { header: first, body: second, .. } => {
                [first, second].into_iter().for_each(|it| add_locals(it, everywhere, locals));
            }
        }
        mentions(from_ref(stmt)).keys().for_each(|var| _ = ahead.remove(var));
    }
}

/// The variables that one turn of the loop `whole` may leave for the next, or for what follows.
pub fn carried(function: &Function, whole: &Stmt) -> Vec<Var> {
    let (mut vars, mut locals) = (Vec::new(), Vec::new());
    add_locals(from_ref(whole), &mentions(&function.body), &mut locals);
    for_each_inst(from_ref(whole), &mut |inst| vars.extend_from_slice(written(inst)));
    vars.retain(|var| !locals.contains(var));
    vars.sort_unstable();
    vars.dedup();
    vars
}

fn making(block: &[Stmt], value: Value) -> Option<&Inst> {
    let mut found = None;
    for_each_inst(block, &mut |inst| {
        found = found.or(inst.results.contains(&value).then_some(inst))
    });
    found
}

pub fn counters(
    function: &Function,
    header: &[Stmt],
    condition: Value,
    body: &[Stmt],
) -> Vec<Counter> {
    let mut all_written = Vec::new();
    for block in [header, body] {
        for_each_inst(block, &mut |inst| all_written.extend_from_slice(written(inst)));
    }
    let counter = |stmt: &Stmt| {
        let Stmt::Inst(Inst { op: Op::Set(var), args, .. }) = stmt else { return None };
        let next = making(&function.body, args[0]).filter(|it| it.op == Op::Alu(Alu::Add))?;
        let read = making(header, next.args[0]).filter(|it| it.op == Op::Get(*var))?.results[0];
        let Op::Const(step @ 1..) = making(&function.body, next.args[1])?.op else { return None };
        let test = making(header, condition)
            .filter(|it| it.op == Op::Alu(Alu::Compare(Comparison::Lt)) && it.args[0] == read);
        let end = test.map(|it| it.args[1]).filter(|&end| making(header, end).is_none());
        let is_only = all_written.iter().filter(|&it| it == var).count() == 1;
        let is_word = function.type_of(read) == gemmc_ir::Type::Word;
        (is_only && is_word).then_some(Counter { var: *var, read, step: step as u32, end })
    };
    body.iter().filter_map(counter).collect()
}
