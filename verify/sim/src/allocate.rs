//! Packs temporaries into few registers, so that a subgroup's stay in the host's cache.

use crate::program::{Program, Step};
use crate::registers::Reg;

/// Until they are allocated, temporaries are numbered from here. Presets keep their numbers.
pub const FIRST_TEMPORARY: Reg = 1 << 31;

fn temporary(reg: Reg) -> Option<usize> {
    reg.checked_sub(FIRST_TEMPORARY).map(|index| index as usize)
}

pub fn allocate(program: &mut Program, temporaries: usize) {
    let Program { steps, presets, .. } = program;
    let last_uses = last_uses(steps, temporaries);
    let mut writes = vec![Vec::new(); presets.len()];
    for (at, step) in steps.iter_mut().enumerate() {
        step.for_each_reg(|reg, written| {
            if written && temporary(*reg).is_none() {
                writes[*reg as usize].push(at);
            }
        });
    }

    let mut homes = vec![0; temporaries];
    let mut expiring = std::collections::BinaryHeap::new();
    let (mut free, mut count, mut next) = (Vec::new(), presets.len() as Reg, 0);
    steps.retain_mut(|step| {
        let at = next;
        next += 1;
        // A variable can stand for its own value while nothing sets it.
        if let Step::Get { to, from } = *step
            && let Some(index) = temporary(to)
        {
            let sets = &writes[from as usize];
            let next_set = sets.get(sets.partition_point(|&set| set < at));
            if next_set.is_none_or(|&set| set > last_uses[index]) {
                homes[index] = from;
                return false;
            }
        }
        while let Some(&(std::cmp::Reverse(end), home)) = expiring.peek()
            && end < at
        {
            expiring.pop();
            free.push(home);
        }
        step.for_each_reg(|reg, written| {
            let Some(index) = temporary(*reg) else { return };
            if written {
                homes[index] = free.pop().unwrap_or(count);
                count = count.max(homes[index] + 1);
                expiring.push((std::cmp::Reverse(last_uses[index]), homes[index]));
            }
            *reg = homes[index];
        });
        true
    });
    program.registers = count as usize;
}

/// The last step that needs each temporary. One made outside a loop is needed to its end.
fn last_uses(steps: &mut [Step], temporaries: usize) -> Vec<usize> {
    let (mut made, mut last) = (vec![0; temporaries], vec![0; temporaries]);
    // The start of each open loop, and the temporaries that must outlive it.
    let mut loops: Vec<(usize, Vec<usize>)> = Vec::new();
    for (at, step) in steps.iter_mut().enumerate() {
        match step {
            Step::Loop => loops.push((at, Vec::new())),
            Step::Repeat { .. } => {
                loops.pop().into_iter().flat_map(|open| open.1).for_each(|index| last[index] = at);
            }
            _ => step.for_each_reg(|reg, written| {
                let Some(index) = temporary(*reg) else { return };
                last[index] = at;
                if written {
                    made[index] = at;
                } else if let Some(open) = loops.iter_mut().find(|open| open.0 > made[index]) {
                    open.1.push(index);
                }
            }),
        }
    }
    last
}
