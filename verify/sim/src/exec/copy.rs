//! Asynchronous copies: a thread's own, bulk ones, tiles of tensors, and stores to another block.

use super::Machine;
use super::mbarrier::Target;
use super::subgroup::Subgroup;
use crate::fault::Outcome;
use crate::order::{Kind, Rules, WHOLE_SUBGROUP};
use crate::port::{Port, WritablePort};
use crate::program::Call;
use crate::registers::{Datum, Reg, lanes};
use crate::{Argument, Launch, TensorMap};
use gemmc_ir::swizzled;

/// Bulk and tensor copies move pieces of this many bytes.
const PIECE: usize = 16;

impl Machine<'_> {
    pub(super) fn async_copy(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        buffer: u32,
        bytes: usize,
    ) -> Outcome {
        let read = self.global.plain(subgroup, buffer)?;
        let Subgroup { regs, agent, copies, mask, .. } = subgroup;
        let written = copies.begin(&mut self.shared.history, agent, *mask, Kind::Copy);
        let mut source = self.global.port(buffer, agent, read, call);
        let mut target = self.shared.port(subgroup.rank, agent, written, call);
        for lane in lanes(*mask) {
            let to = regs.defined(call.args[0], lane)?.into();
            let valid = regs.defined(call.args[3], lane)? as usize;
            let mut datum = Datum::default();
            if valid > bytes {
                trap!(Misuse, lane, "{valid} of {bytes} bytes cannot be valid");
            } else if valid > 0 {
                let from = regs.defined_wide(call.args[1], call.args[2], lane)?;
                source.check_alignment(from, bytes, lane)?;
                datum = source.read(from, valid, lane)?;
            }
            target.check_alignment(to, bytes, lane)?;
            target.write(to, bytes, lane, datum)?;
        }
        Ok(())
    }

    pub(super) fn bulk_copy(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        buffer: u32,
    ) -> Outcome {
        let read = self.global.plain(subgroup, buffer)?;
        for lane in lanes(subgroup.mask) {
            let word = |index: usize| subgroup.regs.defined(call.args[index], lane);
            let (to, bytes, offset) = (u64::from(word(0)?), u64::from(word(3)?), word(4)?);
            let from = subgroup.regs.defined_wide(call.args[1], call.args[2], lane)?;
            if !bytes.is_multiple_of(PIECE as u64) {
                trap!(Misaligned, lane, "{bytes} bytes are not a multiple of {PIECE}");
            }
            let barrier = Target { rank: subgroup.rank, offset, lane };
            let written = self.deliver(subgroup, call, barrier, Kind::AsyncProxy, bytes)?;
            let mut source = self.global.port(buffer, &subgroup.agent, read, call);
            let mut target = self.shared.port(subgroup.rank, &subgroup.agent, written, call);
            source.check_alignment(from, PIECE, lane)?;
            target.check_alignment(to, PIECE, lane)?;
            for at in (0..bytes).step_by(PIECE) {
                target.write(to + at, PIECE, lane, source.read(from + at, PIECE, lane)?)?;
            }
        }
        Ok(())
    }

    pub(super) fn tensor_load(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        map: u32,
        multicast: bool,
    ) -> Outcome {
        let read = self.global.plain(subgroup, map)?;
        let (coordinates, ranks) =
            call.args[2..].split_at(call.args.len() - 2 - usize::from(multicast));
        for lane in lanes(subgroup.mask) {
            let tile = Tile::new(self.launch, map, subgroup, (call.args[0], coordinates), lane)?;
            let offset = subgroup.regs.defined(call.args[1], lane)?;
            let ranks = ranks
                .first()
                .map_or(Ok(1 << subgroup.rank), |&reg| subgroup.regs.defined(reg, lane))?;
            for rank in lanes(ranks.into()) {
                let barrier = Target { rank, offset, lane };
                let written =
                    self.deliver(subgroup, call, barrier, Kind::AsyncProxy, tile.bytes())?;
                let mut source = self.global.port(map, &subgroup.agent, read, call);
                let mut target = self.shared.port(rank, &subgroup.agent, written, call);
                tile.for_each_piece(|shared, global, valid| {
                    let datum = if valid > 0 {
                        source.read(global, valid, lane)?
                    } else {
                        Datum::default()
                    };
                    target.write(shared, PIECE, lane, datum)
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn tensor_store(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        map: u32,
    ) -> Outcome {
        self.global.plain(subgroup, map)?;
        // Nothing in the launch can wait for its writes.
        let written = self.global.history.add(subgroup.agent.pending(Kind::AsyncProxy));
        let Subgroup { agent, bulk_stores, mask, .. } = subgroup;
        let read = bulk_stores.begin(&mut self.shared.history, agent, *mask, Kind::AsyncProxy);
        let mut source = self.shared.port(subgroup.rank, &subgroup.agent, read, call);
        let mut target = self.global.port(map, &subgroup.agent, written, call);
        source.visit.set_rules(Rules::AsyncProxy);
        for lane in lanes(subgroup.mask) {
            let corner = &call.args[1..call.args.len() - 1];
            let tile = Tile::new(self.launch, map, subgroup, (call.args[0], corner), lane)?;
            if tile.corner.iter().any(|&coordinate| coordinate < 0) {
                trap!(Misuse, lane, "a store cannot start at {:?}", tile.corner);
            }
            tile.for_each_piece(|shared, global, valid| match valid {
                0 => source.check_bounds(shared, PIECE, WHOLE_SUBGROUP),
                1..PIECE => trap!(Misaligned, lane, "a store would write past the end of a line"),
                _ => target.write(global, valid, lane, source.read(shared, valid, lane)?),
            })?;
        }
        Ok(())
    }
}

/// One tile of a tensor map, and its place in shared memory.
struct Tile<'m> {
    map: &'m TensorMap,
    start: u32,
    corner: Vec<i64>,
}

impl<'m> Tile<'m> {
    fn new(
        launch: &'m Launch,
        map: u32,
        subgroup: &Subgroup,
        (start, coordinates): (Reg, &[Reg]),
        lane: usize,
    ) -> Outcome<Tile<'m>> {
        let map = match &launch.args[map as usize] {
            Argument::TensorMap(map) if map.extents.len() == coordinates.len() => map,
            _ => {
                trap!(Misuse, lane, "the tensor map does not have {} dimensions", coordinates.len())
            }
        };
        let signed = |&reg: &Reg| subgroup.regs.defined(reg, lane).map(|bits| (bits as i32).into());
        let corner = coordinates.iter().map(signed).collect::<Outcome<Vec<i64>>>()?;
        let start = subgroup.regs.defined(start, lane)?;
        if !start.is_multiple_of(128) {
            trap!(Misaligned, lane, "the tile's shared offset {start} is not a multiple of 128");
        }
        if corner[0] * i64::from(map.elem_bytes) % PIECE as i64 != 0 {
            trap!(Misaligned, lane, "element {} is not at a multiple of {PIECE} bytes", corner[0]);
        }
        Ok(Tile { map, start, corner })
    }

    fn bytes(&self) -> u64 {
        self.map.tile.iter().map(|&side| u64::from(side)).product::<u64>()
            * u64::from(self.map.elem_bytes)
    }

    /// Calls `visit` with each piece's shared offset, its global one, and how many of its bytes
    /// are within the extents.
    fn for_each_piece(&self, mut visit: impl FnMut(u64, u64, usize) -> Outcome) -> Outcome {
        let TensorMap { extents, strides, tile, .. } = self.map;
        let elem_bytes = i64::from(self.map.elem_bytes);
        let (line_bytes, mut shared) = (i64::from(tile[0]) * elem_bytes, self.start);
        for line in 0..self.bytes() / line_bytes as u64 {
            let (mut rest, mut origin, mut is_inside) = (line, 0u64, true);
            for dim in 1..tile.len() {
                let index = (self.corner[dim] + (rest % u64::from(tile[dim])) as i64) as u64;
                rest /= u64::from(tile[dim]);
                is_inside &= index < extents[dim];
                origin = origin.saturating_add(index.saturating_mul(strides[dim - 1]));
            }
            for along in (0..line_bytes).step_by(PIECE).map(|at| at + self.corner[0] * elem_bytes) {
                let left = if is_inside && along >= 0 {
                    extents[0] as i64 * elem_bytes - along
                } else {
                    0
                };
                let place = swizzled(shared, self.map.swizzle_bytes).into();
                visit(
                    place,
                    origin.saturating_add_signed(along),
                    left.clamp(0, PIECE as i64) as usize,
                )?;
                shared += PIECE as u32;
            }
        }
        Ok(())
    }
}
