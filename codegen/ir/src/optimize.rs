//! The passes that finish a function: drop dead code, join neighbouring loads, renumber.

use crate::{Access, Block, Function, Inst, Op, Stmt, Value};
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) fn optimize(function: &mut Function) {
    let mut live = Liveness {
        values: vec![false; function.values.len()],
        vars: vec![false; function.vars.len()],
        changed: true,
    };
    while std::mem::take(&mut live.changed) {
        live.mark(&function.body);
    }
    live.sweep(&mut function.body);
    join_loads(&mut function.body);

    let types = std::mem::take(&mut function.values);
    let mut numbers = vec![None; types.len()];
    rename(&mut function.body, &mut |value| {
        *numbers[value.0 as usize].get_or_insert_with(|| {
            function.values.push(types[value.0 as usize]);
            Value(function.values.len() as u32 - 1)
        })
    });
}

struct Liveness {
    values: Vec<bool>,
    vars: Vec<bool>,
    changed: bool,
}

impl Liveness {
    fn needs(&self, inst: &Inst) -> bool {
        match &inst.op {
            Op::Set(var) => self.vars[var.0 as usize],
            op => !op.is_removable() || inst.results.iter().any(|v| self.values[v.0 as usize]),
        }
    }

    /// Marks what `block` needs, and says whether any of it must run.
    fn mark(&mut self, block: &[Stmt]) -> bool {
        let mut any = false;
        for stmt in block.iter().rev() {
            match stmt {
                Stmt::Inst(inst) if self.needs(inst) => {
                    let read = match &inst.op {
                        Op::Get(var) => std::slice::from_ref(var),
                        Op::Hopper(op) => op.vars(),
                        _ => &[],
                    };
                    for var in read {
                        self.changed |= !std::mem::replace(&mut self.vars[var.0 as usize], true);
                    }
                    for arg in &inst.args {
                        self.values[arg.0 as usize] = true;
                    }
                    any = true;
                }
                Stmt::Inst(_) => {}
                Stmt::If { condition, then, otherwise } => {
                    if self.mark(then) | self.mark(otherwise) {
                        self.values[condition.0 as usize] = true;
                        any = true;
                    }
                }
                Stmt::Loop { header, condition, body } => {
                    self.values[condition.0 as usize] = true;
                    self.mark(body);
                    self.mark(header);
                    any = true;
                }
            }
        }
        any
    }

    fn sweep(&self, block: &mut Block) {
        block.retain_mut(|stmt| match stmt {
            Stmt::Inst(inst) => self.needs(inst),
            Stmt::If { then, otherwise, .. } => {
                self.sweep(then);
                self.sweep(otherwise);
                !then.is_empty() || !otherwise.is_empty()
            }
            Stmt::Loop { header, body, .. } => {
                self.sweep(header);
                self.sweep(body);
                true
            }
        });
    }
}

/// Joins loads of adjacent words from one base, where no write or barrier stands between them
/// and the wider access is aligned. It never reads a byte that was not read before.
fn join_loads(block: &mut Block) {
    for bytes in [4, 8] {
        let mut waiting: FxHashMap<(Access, Value), usize> = FxHashMap::default();
        let mut joined = vec![false; block.len()];
        for (at, is_joined) in joined.iter_mut().enumerate() {
            let (before, rest) = block.split_at_mut(at);
            let Stmt::Inst(inst) = &rest[0] else {
                waiting.clear();
                continue;
            };
            match inst.op {
                Op::Load(access) if access.bytes == bytes && access.base_align >= 2 * bytes => {
                    let partner =
                        Access { displacement: access.displacement ^ u32::from(bytes), ..access };
                    let found = waiting.remove(&(partner, inst.args[0]));
                    let Some(Stmt::Inst(earlier)) = found.map(|index| &mut before[index]) else {
                        waiting.insert((access, inst.args[0]), at);
                        continue;
                    };
                    let is_upper = access.displacement > partner.displacement;
                    let position = if is_upper { earlier.results.len() } else { 0 };
                    earlier.results.splice(position..position, inst.results.iter().copied());
                    let displacement = access.displacement.min(partner.displacement);
                    earlier.op = Op::Load(Access { displacement, bytes: 2 * bytes, ..access });
                    *is_joined = true;
                }
                Op::Set(_) => {}
                ref op if op.is_removable() => {}
                _ => waiting.clear(),
            }
        }
        let mut joined = joined.into_iter();
        block.retain(|_| joined.next() == Some(false));
    }
    for stmt in block {
        if let Stmt::If { then: first, otherwise: second, .. }
        | Stmt::Loop { header: first, body: second, .. } = stmt
        {
            join_loads(first);
            join_loads(second);
        }
    }
}

/// Moves the loads from `start` on back to `mark`, if arithmetic alone gives their addresses.
pub(crate) fn hoist_loads(block: &mut Block, mark: usize, start: usize, except: &[Value]) {
    let rest = block.split_off(mark);
    let (mut late, mut moves) = (FxHashSet::default(), vec![false; rest.len()]);
    for (at, stmt) in rest.iter().enumerate() {
        let Stmt::Inst(inst) = stmt else { continue };
        let is_ready = !inst.args.iter().any(|arg| late.contains(arg));
        let may_move = mark + at >= start && !inst.results.iter().any(|it| except.contains(it));
        moves[at] = is_ready && may_move && matches!(inst.op, Op::Load(_));
        if !(is_ready && inst.op.is_pure()) {
            late.extend(inst.results.iter().copied());
        }
    }
    let mut wanted = FxHashSet::default();
    for (stmt, moves) in rest.iter().zip(&mut moves).rev() {
        let Stmt::Inst(inst) = stmt else { continue };
        *moves |= inst.results.iter().any(|result| wanted.contains(result));
        wanted.extend(inst.args.iter().copied().filter(|_| *moves));
    }
    let (moved, left): (Vec<_>, Vec<_>) = rest.into_iter().zip(moves).partition(|pair| pair.1);
    block.extend(moved.into_iter().chain(left).map(|pair| pair.0));
}

fn rename(block: &mut Block, new_name: &mut impl FnMut(Value) -> Value) {
    for stmt in block {
        match stmt {
            Stmt::Inst(inst) => {
                inst.args.iter_mut().for_each(|arg| *arg = new_name(*arg));
                inst.results.iter_mut().for_each(|result| *result = new_name(*result));
            }
            Stmt::If { condition, then: first, otherwise: second }
            | Stmt::Loop { condition, header: first, body: second } => {
                rename(first, new_name);
                rename(second, new_name);
                *condition = new_name(*condition);
            }
        }
    }
}
