//! The tiles that are offered unasked.

use gemmc_ir::MatrixUnit;

use super::plan::Plan;
use crate::Arch;
use crate::arch::AtomKind;
use crate::plan::Space;
use crate::tile::feed::Feed;
use crate::tile::mma::warpgroup::scales::Scales;
use crate::tile::mma::warpgroup::stages::StageLayout;
use crate::tile::mma::warpgroup::tiling::{WGMMA_M, WarpgroupTiling};
use crate::tile::operand::packed::COPY_BYTES;

/// Each entry gives one variant: the best of its shapes.
pub fn menu(arch: &Arch, space: Space) -> Vec<Vec<WarpgroupTiling>> {
    match arch.has_atom(AtomKind::Wgmma) {
        true => {
            [wgmma(space), [16, 32].map(|columns| vec![in_warps(2, 1, columns)]).into()].concat()
        }
        false if arch.has.async_copy => mma_sync(space),
        false => Vec::new(),
    }
}

/// The one tile for operands that are copied first. It stores directly, since the result's rows are
/// likely to be no better aligned than theirs.
pub fn for_copies(arch: &Arch) -> Option<WarpgroupTiling> {
    let direct = WarpgroupTiling { stores_directly: true, ..WarpgroupTiling::new(true, 2, 1, 192) };
    arch.has_atom(AtomKind::Wgmma)
        .then_some(direct)
        .or(arch.has.async_copy.then(|| in_warps(2, 2, 64)))
}

/// Leaves out tiles that are mostly empty at any size, and numbers of warpgroups that do not pay:
/// one alone cannot hide decoding, and a third helps with nothing else. The flattest tile is only
/// for rows that take twice the bytes of its columns.
pub fn is_of_use(plan: &Plan) -> bool {
    let StageLayout { problem, shape, operands, .. } = &plan.layout;
    let decodes = operands.a_operands.iter().any(|a_operand| a_operand.dense_elem().is_none());
    let is_matrix =
        !problem.rows.is_empty() && (!problem.columns.is_empty() || shape.columns <= 16);
    let is_flat = shape.columns >= 4 * shape.rows();
    // Beside `wgmma`, all that `mma.sync` has to offer is its free order of K.
    let is_outdone =
        !shape.is_async() && problem.arch.has_atom(AtomKind::Wgmma) && plan.run_saving < 0.25;
    // Each width that decodes is much more code, but 160 is the widest with room for fp8's own sums.
    let is_spare = decodes && operands.feed != Feed::Fp8 && [160, 224].contains(&shape.columns);
    // Codes with scales fit few tiles, and are promoted in half the time where the columns share one.
    let is_shared = |scales: &Scales| scales.rows().is_multiple_of(128);
    let suits_scales = match operands.loads_scales() {
        true if shape.ping_pong || shape.align < COPY_BYTES => false,
        true if shape.routed || !shape.is_narrow() || shape.columns < WGMMA_M => true,
        true => !operands.scales[0].iter().flatten().all(is_shared),
        false => true,
    };
    is_matrix
        && !is_spare
        && (shape.slices == 1 || !problem.kernel.schedule.batch_invariant)
        && !is_outdone
        && suits_scales
        && (shape.align == COPY_BYTES || !plan.layout.decodes())
        && (!is_flat || plan.layout.has_wide_a_operands())
        && (shape.routed || !shape.is_async() || shape.groups != if decodes { 1 } else { 3 })
}

fn aligned(align: u32, shape: WarpgroupTiling) -> WarpgroupTiling {
    WarpgroupTiling { align, ..shape }
}

fn sliced(shape: WarpgroupTiling) -> WarpgroupTiling {
    WarpgroupTiling { slices: 2, ..shape }
}

fn in_warps(groups: u32, mma_rows: u32, columns: u32) -> WarpgroupTiling {
    let atom = AtomKind::Mma(MatrixUnit::Nvidia);
    WarpgroupTiling { atom, ..WarpgroupTiling::new(true, groups, mma_rows, columns) }
}

fn wgmma(space: Space) -> Vec<Vec<WarpgroupTiling>> {
    let plain = |groups, mma_rows, columns| WarpgroupTiling::new(false, groups, mma_rows, columns);
    let swapped = |groups, mma_rows, columns| WarpgroupTiling::new(true, groups, mma_rows, columns);
    let paired = |shape: WarpgroupTiling| WarpgroupTiling { cluster: 2, ..shape };
    let direct = |shape| WarpgroupTiling { stores_directly: true, ..shape };
    let half = |shape| WarpgroupTiling { blocks_per_sm: 2, ..shape };
    let routed = |(groups, mma_rows, columns)| WarpgroupTiling {
        routed: true,
        ..swapped(groups, mma_rows, columns)
    };
    let mut menu = vec![
        [plain(2, 1, 256), swapped(2, 1, 256), plain(2, 2, 128), swapped(2, 2, 128)]
            .map(paired)
            .into(),
        vec![plain(2, 1, 128), swapped(2, 1, 128)],
        // For short sums, where storing would otherwise hold up the tensor core.
        vec![WarpgroupTiling { ping_pong: true, ..paired(plain(2, 2, 128)) }],
        // For sizes that the tiles above would divide badly among the SMs.
        vec![swapped(2, 1, 256), plain(2, 2, 128)],
        vec![swapped(2, 1, 176)],
        vec![paired(swapped(2, 1, 192))],
        vec![swapped(2, 1, 96)],
        vec![swapped(2, 1, 160)],
        vec![swapped(2, 1, 224)],
        vec![plain(1, 1, 128), swapped(1, 1, 128)],
        vec![paired(plain(1, 1, 128))],
        vec![paired(plain(1, 1, 64))],
        vec![plain(1, 1, 256)],
        vec![WarpgroupTiling { cluster: 4, ..plain(1, 1, 256) }],
        vec![swapped(2, 1, 64)],
        vec![swapped(2, 1, 32)],
        vec![half(swapped(2, 1, 16)), swapped(2, 1, 16)],
        vec![swapped(3, 1, 16)],
        vec![half(swapped(1, 1, 16))],
        // For weights of a few megabytes.
        [half(swapped(2, 1, 16)), swapped(2, 1, 16)].map(sliced).into(),
        vec![sliced(half(swapped(2, 1, 32)))],
        vec![sliced(swapped(2, 1, 32))],
        vec![sliced(swapped(2, 1, 64))],
        [(4, 1, 32), (3, 1, 32), (2, 1, 32)].map(routed).into(),
        [(3, 1, 64), (2, 1, 64)].map(routed).into(),
        [(2, 2, 144), (3, 1, 144), (2, 1, 144), (2, 1, 96)].map(routed).into(),
        // For rows that TMA cannot store, or cannot load.
        [swapped(2, 1, 128), plain(2, 1, 128), swapped(2, 1, 96)].map(direct).into(),
        vec![aligned(4, swapped(2, 1, 32))],
        vec![aligned(8, plain(2, 1, 256))],
        vec![aligned(8, plain(2, 1, 128))],
    ];
    if space == Space::Wide {
        let sides = [plain, swapped].into_iter();
        let shapes = sides
            .flat_map(|side| [side(2, 1, 128), side(2, 1, 192), side(2, 1, 256), side(2, 2, 128)]);
        let shapes = shapes.chain([swapped(2, 1, 96), swapped(2, 1, 64)]);
        let shapes = shapes.flat_map(|shape| [shape, paired(shape)]);
        let shapes = shapes.chain([swapped(2, 1, 16)]);
        let shapes = shapes.chain([32, 64, 96, 144].map(|columns| routed((2, 1, columns))));
        menu.extend(shapes.map(|shape| vec![shape]));
    }
    menu
}

/// A warp with 32 rows loads half as much of B for each MMA. Without producers, it has the registers
/// for twice as many columns, and so decodes half as much.
fn mma_sync(space: Space) -> Vec<Vec<WarpgroupTiling>> {
    let routed = |columns| WarpgroupTiling { routed: true, ..in_warps(2, 1, columns) };
    let unified = |columns| WarpgroupTiling { has_producers: false, ..in_warps(2, 2, columns) };
    let mut menu = vec![
        vec![in_warps(2, 1, 16)],
        vec![in_warps(2, 1, 32)],
        vec![in_warps(1, 1, 32)],
        vec![sliced(in_warps(2, 1, 16))],
        vec![in_warps(2, 1, 96)],
        vec![in_warps(2, 2, 32)],
        vec![in_warps(2, 1, 64), in_warps(2, 1, 48)],
        vec![in_warps(2, 2, 64), unified(64)],
        vec![unified(128)],
        vec![WarpgroupTiling { mma_rows: 2, ..routed(32) }, routed(32)],
        vec![routed(64), routed(48)],
        vec![aligned(4, in_warps(2, 1, 32))],
        [128, 64].map(|columns| aligned(8, in_warps(2, 1, columns))).into(),
    ];
    if space == Space::Wide {
        menu.extend(
            [in_warps(3, 1, 32), in_warps(2, 2, 48), in_warps(2, 1, 128)].map(|shape| vec![shape]),
        );
    }
    menu
}
