//! Finds where LLVM, left to itself, would have a loop's loads wait for one another.

use gemmc_ir::{Access, Op, Space, Stmt};

/// How many statements `block` takes to start its loads from memory, before it uses anything that it
/// loads. To save registers LLVM would sink each load to its use.
pub(super) fn leading(block: &[Stmt]) -> usize {
    let (mut loaded, mut count) = (Vec::new(), 0);
    for (position, stmt) in block.iter().enumerate() {
        let Stmt::Inst(inst) = stmt else { break };
        if inst.args.iter().any(|arg| loaded.contains(arg)) {
            break;
        }
        if let Op::Load(Access { space, .. }) = inst.op {
            loaded.extend(&inst.results);
            if matches!(space, Space::Buffer(_)) {
                count = position + 1;
            }
        }
    }
    count
}

/// Whether it is a branch that loads into variables, for a later step. By then the last step's loads
/// have been used, but some under a condition, so LLVM would wait for them again among the new ones.
pub(super) fn is_prefetch(stmt: &Stmt) -> bool {
    let Stmt::If { then, .. } = stmt else { return false };
    let mut loaded = Vec::new();
    then.iter().any(|stmt| {
        let Stmt::Inst(inst) = stmt else { return false };
        if matches!(inst.op, Op::Load(Access { space: Space::Buffer(_), .. })) {
            loaded.extend(&inst.results);
        }
        matches!(inst.op, Op::Set(_)) && loaded.contains(&inst.args[0])
    })
}
