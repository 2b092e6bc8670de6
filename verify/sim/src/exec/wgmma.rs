//! What a warpgroup does together. Each subgroup computes its quarter of a product at once, and
//! holds the operands and sums until it has waited.

use super::collective::{give_sums, pack, take_sums};
use super::subgroup::Subgroup;
use super::{Flow, Machine};
use crate::Program;
use crate::fault::Outcome;
use crate::matrix::{LaneMaps, Packed};
use crate::order::{Clock, Event, EventId, Groups, History, Kind, Rules, WHOLE_SUBGROUP};
use crate::port::Port;
use crate::program::Call;
use crate::registers::{Mask, first_lane};
use gemmc_element::Elem;
use gemmc_ir::{HopperOp, MatrixUnit, Mma, SharedOperand, Wgmma};
use rustc_hash::FxHasher;
use std::hash::Hasher;
use std::sync::LazyLock;

const PROCESSOR_REGISTERS: u32 = 65536;
/// A product is 32 bytes deep.
const WORDS_DEEP: usize = 8;

/// Operands in registers lie as those of every `mma.sync` that is 32 bytes deep.
static REGISTER_LAYOUT: LazyLock<LaneMaps> = LazyLock::new(|| {
    LaneMaps::of(Mma { unit: MatrixUnit::Nvidia, shape: [16, 8, 16], a: Elem::F16, b: Elem::F16 })
});

/// A variable or value that products use in place.
#[derive(Clone, Copy, Default)]
struct Guard {
    /// The last product to use it, and its number of sums.
    product: EventId,
    shape: usize,
    /// How many fences had run when that began, and when anything else last used it.
    fences_at_product: u32,
    fences_at_touch: u32,
}

/// One subgroup's part in its warpgroup.
#[derive(Default)]
pub struct Warpgroup {
    pub products: Groups,
    guards: Vec<Guard>,
    fences: u32,
    registers: u32,
    /// Of the instructions and arguments on which all four subgroups must agree.
    trace: FxHasher,
}

impl Warpgroup {
    pub fn new(program: &Program) -> Warpgroup {
        let share = PROCESSOR_REGISTERS / program.threads / program.blocks_per_sm;
        let guards = vec![Guard::default(); program.guards];
        Warpgroup { guards, registers: (share / 8 * 8).min(256), ..Warpgroup::default() }
    }

    #[inline(never)]
    pub fn touch(&mut self, guard: usize, history: &History, mask: Mask) -> Outcome {
        let guard = &mut self.guards[guard];
        if history.event(guard.product).time == Event::PENDING {
            trap!(Unawaited, first_lane(mask), "a pending Wgmma is using this register");
        }
        guard.fences_at_touch = self.fences;
        Ok(())
    }

    fn hold(&mut self, call: &Call, product: EventId) -> Outcome {
        let shape = call.results.len();
        for (index, &guard) in call.guards.iter().enumerate() {
            let guard = &mut self.guards[guard];
            let reshaped =
                index < shape && guard.shape != shape && guard.fences_at_product == self.fences;
            if guard.fences_at_touch == self.fences || reshaped {
                trap!(MissingFence, 0, "a register has had no WgmmaFence since its last other use");
            }
            *guard = Guard { product, shape, fences_at_product: self.fences, ..*guard };
        }
        Ok(())
    }
}

pub fn check_agreement(warpgroup: &[Subgroup]) -> Outcome {
    let trace = |subgroup: &Subgroup| subgroup.warpgroup.trace.finish();
    if warpgroup.iter().any(|subgroup| trace(subgroup) != trace(&warpgroup[0])) {
        trap!(Divergence, 0, "the subgroups of a warpgroup ran different products or operands");
    }
    Ok(())
}

impl Machine<'_> {
    pub(super) fn warpgroup_op(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        op: &HopperOp,
    ) -> Outcome<Flow> {
        subgroup.require_whole(self.lanes)?;
        let Subgroup { warpgroup, agent, mask, .. } = subgroup;
        match *op {
            HopperOp::Wgmma(ref product) => self.wgmma(subgroup, call, product)?,
            HopperOp::WgmmaCommit => warpgroup.products.commit(*mask),
            HopperOp::WgmmaWait(keep) => {
                warpgroup.products.wait(&mut self.shared.history, agent, *mask, keep);
                agent.converge(&[Clock::Shared]);
            }
            HopperOp::SetRegisters { count, .. } => {
                let spare = &mut self.blocks[subgroup.rank].spare_registers;
                let Some(left) = (*spare + warpgroup.registers).checked_sub(count.into()) else {
                    return Ok(Flow::Blocked);
                };
                (*spare, warpgroup.registers) = (left, count.into());
            }
            _ => warpgroup.fences += 1,
        }
        subgroup.warpgroup.trace.write_u16(call.site);
        Ok(Flow::Next)
    }

    fn wgmma(&mut self, subgroup: &mut Subgroup, call: &Call, product: &Wgmma) -> Outcome {
        let Subgroup { regs, agent, warpgroup, mask, .. } = subgroup;
        let event =
            warpgroup.products.begin(&mut self.shared.history, agent, *mask, Kind::AsyncProxy);
        warpgroup.hold(call, event)?;
        let mut agreed =
            |reg| regs.uniform(reg, *mask).inspect(|&value| warpgroup.trace.write_u32(value));
        let (a_args, rest) = call.args.split_at(call.args.len() - 2);
        let (b_start, accumulate) = (agreed(rest[0])?, agreed(rest[1])? != 0);

        let mut port = self.shared.port(subgroup.rank, agent, event, call);
        port.visit.set_rules(Rules::AsyncProxy);
        let ([a, b], columns) = (&mut self.operands, 2 * product.sums.len());
        a.reset(16, WORDS_DEEP);
        b.reset(columns, WORDS_DEEP);
        match product.a_shared {
            Some(layout) => fetch(
                &mut port,
                layout,
                agreed(a_args[0])?,
                agent.who.first_thread / 32 % 4 * 16,
                a,
            )?,
            None => pack(regs, a_args, &REGISTER_LAYOUT.operands[0], a),
        }
        fetch(&mut port, product.b_shared, b_start, 0, b)?;

        let places: [u16; 32] =
            std::array::from_fn(|lane| (lane / 4 * columns + lane % 4 * 2) as u16);
        let first = |index: usize| index / 2 % 2 * 8 * columns + index / 4 * 8 + index % 2;
        self.multiplier.sums.resize(16 * columns, 0);
        for (index, &sum) in call.results.iter().enumerate() {
            if !accumulate {
                regs.values_mut(sum).fill(0);
                regs.clean(sum);
            }
            give_sums(regs, sum, &mut self.multiplier, (first(index), &places));
        }
        self.multiplier.multiply([a, b], [product.a, product.b]);
        for (index, &sum) in call.results.iter().enumerate() {
            take_sums(regs, sum, &self.multiplier, (first(index), &places));
        }
        Ok(())
    }
}

/// Reads the rows or columns from `first` on of an operand that starts at 16 times `start`.
///
/// In units of 16 bytes, with `w` of them to the swizzle's width, the PTX ISA's canonical layouts
/// are `((8, m), 2) : ((w, stride), 1)` along k, and `((w, m), (8, 2)) : ((1, leading), (w, stride))`
/// transposed. The swizzle then folds the unit's bits from the fourth up into its lowest.
fn fetch(
    port: &mut impl Port,
    layout: SharedOperand,
    start: u32,
    first: u32,
    packed: &mut Packed,
) -> Outcome {
    if start >= 1 << 14 {
        trap!(OutOfBounds, 0, "the offset {start} x 16 does not fit a descriptor");
    }
    let (width, stride, side) = (layout.swizzle_bytes / 16, layout.stride_bytes / 16, packed.side);
    let mut read = |unit: u32| {
        let unit = start + unit;
        port.read(u64::from(unit ^ (unit >> 3 & (width - 1))) * 16, 16, WHOLE_SUBGROUP)
    };
    let Some(leading) = layout.transposed else {
        for (index, line) in (0..side).zip(first..) {
            for half in 0..2 {
                let unit = read(line % 8 * width + line / 8 * stride + half)?;
                for word in 0..4 {
                    let part = |bits: u128| (bits >> (32 * word)) as u32;
                    packed.merge(
                        (4 * half as usize + word) * side + index,
                        part(unit.bits),
                        part(unit.poison),
                    );
                }
            }
        }
        return Ok(());
    };
    for k in 0..16 {
        for (index, eight) in (0..side).step_by(8).zip(first / 8..) {
            let unit = read(
                eight % width + eight / width * (leading / 16) + k % 8 * width + k / 8 * stride,
            )?;
            for element in 0..8 {
                let part = |bits: u128| u32::from((bits >> (16 * element)) as u16) << (k % 2 * 16);
                packed.merge(
                    k as usize / 2 * side + index + element,
                    part(unit.bits),
                    part(unit.poison),
                );
            }
        }
    }
    Ok(())
}
