//! What the lanes of a subgroup do together in registers of known layout.

use super::Machine;
use super::subgroup::Subgroup;
use crate::fault::Outcome;
use crate::matrix::{Multiplier, Packed, scale_lane};
use crate::order::WHOLE_SUBGROUP;
use crate::port::{Port, WritablePort};
use crate::program::Call;
use crate::registers::{Datum, Mask, ROW_LANES, Reg, Registers, Row, lanes};
use gemmc_ir::{MatrixUnit, Mma, Shuffle};

impl Subgroup {
    pub(super) fn shuffle(&mut self, call: &Call, how: Shuffle, size: usize) -> Outcome {
        self.require_all_lanes()?;
        self.regs.clean(call.results[0]);
        let is_plain = size == ROW_LANES && self.all == u32::MAX.into();
        if is_plain && !call.args.iter().any(|&reg| self.regs.is_dirty(reg)) {
            let [values, selectors] = [0, 1].map(|arg| self.regs.values(call.args[arg]));
            if selectors.iter().fold(0, |any, selector| any | selector) < ROW_LANES as u32 {
                let moved: Row = std::array::from_fn(|lane| {
                    values[selectors[lane] as usize ^ if how == Shuffle::Xor { lane } else { 0 }]
                });
                self.regs.values_mut(call.results[0]).copy_from_slice(&moved);
                return Ok(());
            }
        }
        for lane in lanes(self.mask) {
            let selector = self.regs.gather(&call.args[1..], lane);
            let source = selector.bits as usize ^ if how == Shuffle::Xor { lane } else { 0 };
            let mut datum = self.regs.gather(&call.args[..1], source % size);
            if selector.poison != 0 || source >= size || self.all >> source & 1 == 0 {
                datum.poison = !0;
            }
            self.regs.scatter(&call.results, lane, datum);
        }
        Ok(())
    }

    pub(super) fn sum(&mut self, call: &Call, size: usize) -> Outcome {
        self.require_all_lanes()?;
        let (mut terms, mut poison) = ([0.0; Mask::BITS as usize], 0);
        for lane in lanes(self.mask) {
            let datum = self.regs.gather(&call.args, lane);
            terms[lane] = f32::from_bits(datum.bits as u32);
            poison |= datum.poison;
        }
        for distance in (0..size.ilog2()).rev().map(|level| 1 << level) {
            (0..distance).for_each(|lane| terms[lane] += terms[lane + distance]);
        }
        self.regs.values_mut(call.results[0]).fill(terms[0].to_bits());
        self.regs.clean(call.results[0]);
        if poison != 0 {
            self.regs.poison_mut(call.results[0]).fill(!0);
        }
        Ok(())
    }
}

/// Moves each lane of `args` to its place in `packed`.
pub fn pack(regs: &Registers, args: &[Reg], places: &[u16], packed: &mut Packed) {
    for (&reg, places) in args.iter().zip(places.chunks_exact(places.len() / args.len())) {
        let spread = |words: &mut [u32], source: &[u32]| {
            places.iter().zip(source).for_each(|(&at, &word)| words[usize::from(at)] = word);
        };
        spread(&mut packed.words, regs.values(reg));
        if regs.is_dirty(reg) {
            spread(packed.poison_mut(), regs.poison(reg));
        }
    }
}

/// Gives the multiplier each lane of `sum`, as the accumulator at `first` plus its place.
#[inline(always)]
pub fn give_sums(
    regs: &Registers,
    sum: Reg,
    to: &mut Multiplier,
    (first, places): (usize, &[u16]),
) {
    let sums = &mut to.sums[first..];
    places.iter().zip(regs.values(sum)).for_each(|(&at, &sum)| sums[usize::from(at)] = sum);
}

/// Takes them back after the product.
#[inline(always)]
pub fn take_sums(
    regs: &mut Registers,
    sum: Reg,
    multiplier: &Multiplier,
    (first, places): (usize, &[u16]),
) {
    let sums = &multiplier.sums[first..];
    for (sum, &at) in regs.values_mut(sum).iter_mut().zip(places) {
        *sum = sums[usize::from(at)];
    }
    if regs.is_dirty(sum) || !multiplier.taint.is_empty() {
        for (poison, &at) in regs.poison_mut(sum).iter_mut().zip(places) {
            let taint = multiplier.taint.get(first + usize::from(at)).copied().unwrap_or(0.0);
            *poison = if *poison != 0 || taint != 0.0 { !0 } else { 0 };
        }
    }
}

/// On RDNA 3, the upper half of a wave must repeat the operands of the lower.
fn check_halves_agree(regs: &Registers, args: &[Reg]) -> Outcome {
    for &reg in args {
        let (values, poison) = (regs.values(reg), regs.poison(reg));
        let differs =
            |&at: &usize| (values[at] ^ values[at + 16]) & !(poison[at] & poison[at + 16]) != 0;
        if let Some(lane) = (0..16).find(differs) {
            trap!(Misuse, lane + 16, "an operand differs from that of lane {lane}");
        }
    }
    Ok(())
}

/// The transpose of 8 x 8 halves, held as a row in each 128 bits.
fn transpose(rows: [Datum; 8]) -> [Datum; 8] {
    let column = |index: usize, part: fn(&Datum) -> u128| {
        rows.iter()
            .rev()
            .fold(0, |all, row| all << 16 | u128::from((part(row) >> (16 * index)) as u16))
    };
    let is_dirty = rows.iter().any(|row| row.poison != 0);
    std::array::from_fn(|index| Datum {
        bits: column(index, |row| row.bits),
        poison: if is_dirty { column(index, |row| row.poison) } else { 0 },
    })
}

/// Four lanes in turn hold each row of a matrix of `LoadMatrix` or `StoreMatrix`.
fn set_rows(lanes: &mut [u32], rows: [u128; 8]) {
    for (four, row) in lanes.chunks_exact_mut(4).zip(rows) {
        four.copy_from_slice(&[
            row as u32,
            (row >> 32) as u32,
            (row >> 64) as u32,
            (row >> 96) as u32,
        ]);
    }
}

fn row(lanes: &[u32], index: usize) -> u128 {
    lanes[4 * index..][..4].iter().rev().fold(0, |all, &word| all << 32 | u128::from(word))
}

impl Machine<'_> {
    pub(super) fn mma(&mut self, subgroup: &mut Subgroup, call: &Call, mma: Mma) -> Outcome {
        let maps = call.lane_maps.as_ref().expect("decoding gives every Mma its maps");
        subgroup.require_whole(maps.lanes)?;
        let (regs, mut args) = (&mut subgroup.regs, &call.args[..]);
        for ((packed, places), side) in self.operands.iter_mut().zip(&maps.operands).zip(mma.shape)
        {
            let (operand, rest) = args.split_at(places.len() / maps.lanes);
            packed.reset(side.into(), maps.words_deep);
            if places.len() > packed.words.len() {
                check_halves_agree(regs, operand)?;
            }
            pack(regs, operand, places, packed);
            args = rest;
        }
        let (scales, args) = args.split_at(args.len() - call.results.len());
        self.multiplier.sums.resize(maps.sums.len(), 0);
        for (&sum, places) in args.iter().zip(maps.sums.chunks(maps.lanes)) {
            give_sums(regs, sum, &mut self.multiplier, (0, places));
        }
        if let MatrixUnit::BlockScaled { scale, group } = mma.unit {
            let scales = [0, 1].map(|at| {
                let side = usize::from(mma.shape[at]);
                let of_lines =
                    |lanes: &[u32]| (0..side).map(|line| lanes[scale_lane(line)]).collect();
                Packed {
                    words: of_lines(regs.values(scales[at])),
                    poison: of_lines(regs.poison(scales[at])),
                    side,
                }
            });
            self.multiplier.multiply_scaled(
                (&self.operands, [mma.a, mma.b]),
                &scales,
                (scale, group.into()),
            );
        } else {
            self.multiplier.multiply(self.operands.each_ref(), [mma.a, mma.b]);
        }
        for ((&result, &sum), places) in
            call.results.iter().zip(args).zip(maps.sums.chunks(maps.lanes))
        {
            regs.blend(result, sum, Mask::MAX);
            take_sums(regs, result, &self.multiplier, (0, places));
        }
        Ok(())
    }

    pub(super) fn load_matrix(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        transposed: bool,
    ) -> Outcome {
        subgroup.require_whole(ROW_LANES)?;
        let event = self.shared.plain(subgroup);
        let mut port = self.shared.port(subgroup.rank, &subgroup.agent, event, call);
        for (matrix, &result) in call.results.iter().enumerate() {
            let mut rows = [Datum::default(); 8];
            for (lane, row) in (8 * matrix..).zip(&mut rows) {
                let offset = subgroup.regs.defined(call.args[0], lane)?.into();
                port.check_alignment(offset, 16, lane)?;
                *row = port.read(offset, 16, WHOLE_SUBGROUP)?;
            }
            let rows = if transposed { transpose(rows) } else { rows };
            set_rows(subgroup.regs.values_mut(result), rows.map(|row| row.bits));
            if rows.iter().any(|row| row.poison != 0) {
                set_rows(subgroup.regs.poison_mut(result), rows.map(|row| row.poison));
            } else {
                subgroup.regs.clean(result);
            }
        }
        Ok(())
    }

    pub(super) fn store_matrix(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        transposed: bool,
    ) -> Outcome {
        subgroup.require_whole(ROW_LANES)?;
        let (event, regs) = (self.shared.plain(subgroup), &subgroup.regs);
        let mut port = self.shared.port(subgroup.rank, &subgroup.agent, event, call);
        for (matrix, &reg) in call.args[1..].iter().enumerate() {
            let (bits, poison) = (regs.values(reg), regs.poison(reg));
            let rows =
                std::array::from_fn(|at| Datum { bits: row(bits, at), poison: row(poison, at) });
            for (lane, row) in (8 * matrix..).zip(if transposed { transpose(rows) } else { rows }) {
                let offset = regs.defined(call.args[0], lane)?.into();
                port.check_alignment(offset, 16, lane)?;
                port.write(offset, 16, WHOLE_SUBGROUP, row)?;
            }
        }
        Ok(())
    }
}
