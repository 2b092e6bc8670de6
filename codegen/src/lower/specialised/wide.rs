//! A left panel of `f32`, which threads round to 16 bits on its way to the unit.

use super::design::{Left, SLAB};
use super::fragment::Fragment;
use super::panel::{LINE_BYTES, Panel};
use super::product::Product;
use super::ring::run;
use super::strip::BAND;
use crate::lower::epilogue::pack;
use gemmc_element::Elem;
use gemmc_ir::{Access, Builder, HopperOp, Space, Special, Value};

/// The depth of one line, which is read at once.
pub const LINE_DEPTH: u32 = LINE_BYTES / 4;
/// What the four lanes that share a row read of it together.
const QUAD_BYTES: u32 = 32;

/// Multiplies one stage, a line at a time. `later` is whether the tile had one before.
///
/// A product from registers holds its warpgroup up until it starts. So each line is loaded while
/// the one before is multiplied, and the stage before is left as soon as one product has started.
pub fn step(product: &Product, later: Value) {
    let (b, design) = (&product.launch.b, product.design);
    let (slot, mut early) = (product.panels.take_full(), b.mark());
    for along in (0..design.depth).step_by(LINE_DEPTH as usize) {
        let (start, within) = (b.mark(), b.word(along));
        let of_left = |left: &Left| {
            let Left::Wide(panel, offset) = left else { return Vec::new() };
            let (elem, start) = (design.operands.elems[0], b.add(slot.data, *offset));
            let reader = Reader { b, panel, elem, start, lane: product.lane };
            let read = |slab| reader.fragment(b.add(product.first_slab(), slab), within);
            (0..design.shape.slabs).map(read).collect()
        };
        let fragments: Vec<_> = design.lefts.iter().map(of_left).collect();
        b.hoist_loads(start, early, &[]);
        early = b.mark();
        run(b, HopperOp::WgmmaFence, &[]);
        product.start_slice(within, &fragments, slot, 0);
        if along == 0 {
            run(b, HopperOp::WgmmaCommit, &[]);
            run(b, HopperOp::WgmmaWait(1), &[]);
            product.leave_panels(2, later);
        }
        product.start_slice(within, &fragments, slot, 1);
        run(b, HopperOp::WgmmaCommit, &[]);
        if along > 0 {
            run(b, HopperOp::WgmmaWait(1), &[]);
        }
    }
}

/// Where a thread reads a panel.
struct Reader<'a> {
    b: &'a Builder,
    panel: &'a Panel,
    /// The unit's type.
    elem: Elem,
    /// Of the panel, in shared memory.
    start: Value,
    lane: Value,
}

impl Reader<'_> {
    /// A thread's part of one line of a slab, `within` elements into the panel's depth.
    fn fragment(&self, slab: Value, within: Value) -> Fragment {
        let (b, lane) = (self.b, self.lane);
        let (row, warp) = (b.div(lane, 4), b.rem(b.special(Special::SubgroupIndex), 4));
        let line = b.sum(row, [b.mul(slab, SLAB), b.mul(warp, BAND)]);
        // The swizzle gives two neighbouring rows the same banks, so odd ones start halfway along.
        let odd = b.and(row, 1);
        let first = b.add(b.mul(odd, LINE_BYTES / 2), b.mul(b.rem(lane, 4), 8));
        let own = b.add(b.mul(line, LINE_BYTES), b.xor(first, b.mul(row, 16)));
        let start = b.add(self.start, self.panel.offset_of(b, b.mul(within, 4)));
        let [upper, lower] = [0, 8].map(|down| {
            let read = [0, 1, 2, 3].map(|turn| {
                let access = Access::aligned(Space::Shared, 8).at(down * LINE_BYTES);
                let pair = b.load(access, b.add(start, b.xor(own, turn * QUAD_BYTES)));
                pack(b, self.elem, &[b.bitcast(pair[0]), b.bitcast(pair[1])])[0]
            });
            [0, 1, 2, 3].map(|place| b.select(b.eq(odd, 0), read[place], read[place ^ 2]))
        });
        let slice = |at: usize| [upper[at], lower[at], upper[at + 1], lower[at + 1]];
        Fragment { words: vec![slice(0), slice(2)], factors: [(b.float(1.0), None); 2] }
    }
}
