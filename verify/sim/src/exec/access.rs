//! Loads, stores and atomic additions.

use super::Machine;
use super::subgroup::Subgroup;
use crate::fault::Outcome;
use crate::order::Rules;
use crate::port::{ConstantPort, Port, WritablePort, low_bytes};
use crate::program::Call;
use crate::registers::{Datum, Mask, ROW_LANES, Reg, Registers, ZERO, lanes};
use gemmc_ir::{Access, Caching, Space};

/// How an instruction finds the offset of each lane.
#[derive(Clone, Copy)]
struct Addressing {
    regs: [Reg; 2],
    /// The bits that an offset has.
    width: u64,
    displacement: u64,
    bytes: usize,
    base_align: usize,
}

impl Addressing {
    #[inline(always)]
    fn join(self, read: impl Fn(Reg) -> u32) -> u64 {
        u64::from(read(self.regs[1])) << 32 | u64::from(read(self.regs[0]))
    }

    #[inline(always)]
    fn displace(self, port: &impl Port, base: u64, lane: usize) -> Outcome<u64> {
        let offset = base.wrapping_add(self.displacement) & self.width;
        port.check_alignment(offset, self.bytes, lane)?;
        port.check_alignment(base, self.base_align, lane)?;
        // Narrow offsets wrap to just before a buffer, where a whole word may still be read.
        Ok(if offset > self.width - 16 { offset | !self.width } else { offset })
    }

    #[inline(always)]
    fn defined(self, regs: &Registers, port: &impl Port, lane: usize) -> Outcome<u64> {
        self.displace(port, regs.defined_wide(self.regs[0], self.regs[1], lane)?, lane)
    }
}

impl Machine<'_> {
    /// The addressing of an instruction, and the arguments after its offset.
    fn addressing<'c>(&self, call: &'c Call, access: Access) -> (Addressing, &'c [Reg]) {
        let is_buffer = matches!(access.space, Space::Buffer(_));
        let addressing = Addressing {
            regs: [call.args[0], if is_buffer { call.args[1] } else { ZERO }],
            width: if is_buffer && !self.program.narrow_addresses { !0 } else { u32::MAX.into() },
            displacement: access.displacement.into(),
            bytes: access.bytes.into(),
            base_align: access.base_align.into(),
        };
        (addressing, &call.args[1 + usize::from(is_buffer)..])
    }

    pub(super) fn load(&mut self, subgroup: &mut Subgroup, call: &Call, access: Access) -> Outcome {
        let ((at, _), mask) = (self.addressing(call, access), subgroup.mask);
        match access.space {
            Space::Constant => load(
                ConstantPort(&self.program.constants),
                &mut subgroup.regs,
                mask,
                at,
                &call.results,
            ),
            Space::Shared => {
                let event = self.shared.plain(subgroup);
                let port = self.shared.port(subgroup.rank, &subgroup.agent, event, call);
                load(port, &mut subgroup.regs, mask, at, &call.results)
            }
            Space::Buffer(param) => {
                let (event, overlaps) = (self.global.plain(subgroup, param)?, self.global.overlaps);
                let mut port = self.global.port(param, &subgroup.agent, event, call);
                port.visit.set_rules(match access.caching {
                    Caching::Streamed if overlaps && !port.window.buffer.constant => {
                        trap!(
                            TooEarly,
                            usize::MAX,
                            "parameter {param} is streamed but not constant"
                        )
                    }
                    Caching::Streamed => Rules::Streamed,
                    Caching::Normal | Caching::Once => Rules::Cached,
                    Caching::Coherent => Rules::Any,
                });
                load(port, &mut subgroup.regs, mask, at, &call.results)
            }
        }
    }

    pub(super) fn store(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        access: Access,
    ) -> Outcome {
        let (at, words) = self.addressing(call, access);
        if let Space::Buffer(param) = access.space {
            let event = self.global.plain(subgroup, param)?;
            store(self.global.port(param, &subgroup.agent, event, call), subgroup, at, words)
        } else {
            let event = self.shared.plain(subgroup);
            store(
                self.shared.port(subgroup.rank, &subgroup.agent, event, call),
                subgroup,
                at,
                words,
            )
        }
    }

    pub(super) fn atomic(&mut self, subgroup: &mut Subgroup, call: &Call, space: Space) -> Outcome {
        let access =
            Access { space, displacement: 0, bytes: 4, base_align: 4, caching: Caching::Coherent };
        let (at, amount) = self.addressing(call, access);
        subgroup.regs.clean(call.results[0]);
        for lane in lanes(subgroup.mask) {
            let offset = subgroup.regs.defined_wide(at.regs[0], at.regs[1], lane)?;
            let amount = subgroup.regs.gather(amount, lane);
            let old = if let Space::Buffer(param) = space {
                self.global.plain(subgroup, param)?;
                subgroup.agent.add_atomically(1 << lane);
                let address =
                    self.global.windows[param as usize].buffer.address.wrapping_add(offset);
                let event = self.global.history.atomic(&mut subgroup.agent, address);
                add(self.global.port(param, &subgroup.agent, event, call), offset, amount, lane)?
            } else {
                let event = self.shared.history.atomic(&mut subgroup.agent, offset);
                add(
                    self.shared.port(subgroup.rank, &subgroup.agent, event, call),
                    offset,
                    amount,
                    lane,
                )?
            };
            subgroup.regs.scatter(&call.results, lane, old);
        }
        Ok(())
    }
}

#[inline(never)]
fn load(
    mut port: impl Port,
    regs: &mut Registers,
    mask: Mask,
    at: Addressing,
    results: &[Reg],
) -> Outcome {
    results.iter().for_each(|&reg| regs.clean(reg));
    let may_be_vague = at.regs.iter().any(|&reg| regs.is_dirty(reg));
    if !may_be_vague {
        return match results.len() {
            1 => load_defined::<1>(port, regs, mask, at, results),
            2 => load_defined::<2>(port, regs, mask, at, results),
            _ => load_defined::<4>(port, regs, mask, at, results),
        };
    }
    for lane in lanes(mask) {
        let offset = at.displace(&port, at.join(|reg| regs.values(reg)[lane]), lane)?;
        let datum = match at.join(|reg| regs.poison(reg)[lane]) {
            0 => port.read(offset, at.bytes, lane)?,
            vague => lookup(&mut port, at, offset, vague, lane)?,
        };
        regs.scatter(results, lane, datum);
    }
    Ok(())
}

/// The usual load, whose addresses have no poison, a row of lanes at a time.
#[inline(always)]
fn load_defined<const WORDS: usize>(
    mut port: impl Port,
    regs: &mut Registers,
    mask: Mask,
    at: Addressing,
    results: &[Reg],
) -> Outcome {
    let bytes = if WORDS == 1 { at.bytes } else { 4 * WORDS };
    for first in (0..regs.values(ZERO).len()).step_by(ROW_LANES) {
        let (mut words, mut poison) = ([[0; ROW_LANES]; WORDS], [[0; ROW_LANES]; WORDS]);
        let [low, high] = at.regs.map(|reg| &regs.values(reg)[first..][..ROW_LANES]);
        let (mut left, mut any_poison) = ((mask >> first) as u32, 0);
        let (mut last, mut repeats, mut datum) = (0, 0, Datum::default());
        while left != 0 {
            let lane = left.trailing_zeros() as usize % ROW_LANES;
            left &= left - 1;
            let base = u64::from(high[lane]) << 32 | u64::from(low[lane]);
            repeats = if std::mem::replace(&mut last, base) == base { repeats + 1 } else { 1 };
            // Once two lanes have read the same bytes, a third changes nothing in their history.
            if repeats <= 2 {
                datum = port.read(at.displace(&port, base, first + lane)?, bytes, first + lane)?;
                any_poison |= datum.poison;
            }
            for word in 0..WORDS {
                words[word][lane] = (datum.bits >> (32 * word)) as u32;
                poison[word][lane] = (datum.poison >> (32 * word)) as u32;
            }
        }
        for (word, &reg) in results.iter().enumerate() {
            regs.values_mut(reg)[first..][..ROW_LANES].copy_from_slice(&words[word]);
            if (any_poison >> (32 * word)) as u32 != 0 {
                regs.poison_mut(reg)[first..][..ROW_LANES].copy_from_slice(&poison[word]);
            }
        }
    }
    Ok(())
}

/// A table may be indexed by a few undefined bits, as long as what it gives is thrown away.
#[cold]
fn lookup(
    port: &mut impl Port,
    at: Addressing,
    offset: u64,
    vague: u64,
    lane: usize,
) -> Outcome<Datum> {
    if vague >= port.extent().next_power_of_two() || !vague.is_multiple_of(at.bytes as u64) {
        trap!(Undefined, lane, "an address is undefined");
    }
    Ok(Datum { poison: low_bytes(at.bytes), ..port.read(offset, at.bytes, lane)? })
}

#[inline(never)]
fn store(
    mut port: impl WritablePort,
    subgroup: &Subgroup,
    at: Addressing,
    words: &[Reg],
) -> Outcome {
    for lane in lanes(subgroup.mask) {
        let offset = at.defined(&subgroup.regs, &port, lane)?;
        port.write(offset, at.bytes, lane, subgroup.regs.gather(words, lane))?;
    }
    Ok(())
}

fn add(mut port: impl WritablePort, offset: u64, amount: Datum, lane: usize) -> Outcome<Datum> {
    port.check_alignment(offset, 4, lane)?;
    let old = port.peek(offset, 4, lane)?;
    let poison = if old.poison | amount.poison == 0 { 0 } else { low_bytes(4) };
    port.write(offset, 4, lane, Datum { bits: old.bits + amount.bits, poison })?;
    Ok(old)
}
