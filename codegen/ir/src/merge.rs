//! Joins functions into one, in which each has a range of the blocks.

use crate::rebuild::{self, Rewrite};
use crate::{Builder, Function, HopperOp, Op, Param, Space, Special, Type, Value, Var, Wgmma};

/// Each member comes with the positions that its parameters take among `params`. Its first is still
/// its own number of blocks. Members have blocks of one size, and neither clusters nor fragments.
pub fn side_by_side(params: Vec<Param>, members: &[(&Function, Vec<u32>)]) -> Function {
    let functions = || members.iter().map(|(function, _)| function);
    let b = rebuild::start(members[0].0);
    b.configure(|whole| {
        (whole.params, whole.vars, whole.constants) = (params, Vec::new(), Vec::new());
        whole.shared_bytes = functions().map(|it| it.shared_bytes).max().unwrap_or(0);
    });
    choose(&b, members, b.special(Special::BlockIndex));
    b.finish()
}

/// `block` counts from the first member's first.
fn choose(b: &Builder, members: &[(&Function, Vec<u32>)], block: Value) {
    let Some(((function, params), rest)) = members.split_first() else { return };
    let own = || {
        let constants = b.add_constants(&function.constants);
        let vars = b.configure(|whole| whole.vars.len()) as u32;
        b.configure(|whole| whole.vars.extend(&function.vars));
        rebuild::copy(function, b, &Member { b, function, params, block, vars, constants });
    };
    let count = b.param(params[0], Type::Word);
    let is_own = if rest.is_empty() { b.bool(true) } else { b.lt(block, count) };
    b.branch(is_own, own, || choose(b, rest, b.sub(block, count)));
}

struct Member<'a> {
    b: &'a Builder,
    function: &'a Function,
    params: &'a [u32],
    block: Value,
    /// Where its variables and its constants start.
    vars: u32,
    constants: u32,
}

impl Rewrite for Member<'_> {
    /// What follows from these stays in the member's branch, where no other member pays for it.
    fn inst(&self, op: &Op, _: &[Value]) -> Option<Vec<Value>> {
        let value = match *op {
            Op::Special(Special::BlockIndex) => self.block,
            Op::Special(which) => self.b.special(which),
            Op::Param(own) => match self.function.params[own as usize] {
                Param::Scalar(ty) => self.b.param(self.params[own as usize], ty),
                Param::Buffer { .. } | Param::TensorMap => return None,
            },
            _ => return None,
        };
        Some(vec![self.b.no_hoist(value)])
    }

    fn rename(&self, op: &mut Op) {
        let param = |own: &mut u32| *own = self.params[*own as usize];
        let var = |own: &mut Var| own.0 += self.vars;
        match op {
            Op::Get(own) | Op::Set(own) => var(own),
            Op::Load(access) | Op::Store(access) => match &mut access.space {
                Space::Buffer(own) => param(own),
                Space::Constant => access.displacement += self.constants,
                Space::Shared => {}
            },
            Op::Hopper(HopperOp::Wgmma(product)) => {
                let Wgmma { sums, .. } = &mut **product;
                sums.iter_mut().for_each(var);
            }
            Op::AtomicAdd(Space::Buffer(own))
            | Op::AcquiringAdd(Space::Buffer(own))
            | Op::AsyncCopy { buffer: own, .. }
            | Op::Hopper(
                HopperOp::BulkCopy { buffer: own, .. }
                | HopperOp::Prefetch { buffer: own }
                | HopperOp::PrefetchMap { map: own }
                | HopperOp::TensorLoad { map: own, .. }
                | HopperOp::TensorStore { map: own }
                | HopperOp::TensorPrefetch { map: own },
            ) => param(own),
            _ => {}
        }
    }
}
