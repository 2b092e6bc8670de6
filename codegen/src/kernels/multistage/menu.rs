//! What the family offers unasked, and what it makes of a schedule's knobs.

use gemmc_dsl::model::{Knobs, Unit};
use gemmc_element::Elem;
use gemmc_ir::MatrixUnit;

use super::plan::Request;
use crate::arch::AtomKind;
use crate::lower::problem::Problem;
use crate::plan::Space;
use crate::tile::atom::MmaAtom;
use crate::tile::mma::block::method::BlockFeed;
use crate::{Arch, Error};

const LARGE: [u32; 2] = [128, 128];
const MEDIUM: [u32; 2] = [64, 64];
const SMALL: [u32; 2] = [16, 64];

/// Where tiles are small: the rows of the largest, and one stage's bytes along K.
const SMALL_TILE_ROWS: u32 = 32;
const SMALL_TILE_LINE: u32 = 64;

/// The shared memory that leaves room for a second block on an SM.
fn room(arch: &Arch) -> u32 {
    if arch.has.async_copy { arch.shared_bytes_among(1)[0].min(112 * 1024) } else { 32 * 1024 }
}

fn unit_of(knobs: &Knobs) -> Option<Unit> {
    knobs.unit.or((knobs.stages == Some(0)).then_some(Unit::Fma))
}

/// Under `batch_invariant`, the `unit` and `split_k` that every variant must share: those of the
/// first rule that gives them.
fn invariant_knobs(problem: &Problem) -> Option<(Option<Unit>, u32)> {
    let schedule = &problem.kernel.schedule;
    let rules = schedule
        .rules
        .iter()
        .filter(|rule| rule.on.as_ref().is_none_or(|(name, _)| problem.arch.is_covered_by(name)));
    let knobs = rules.flat_map(|rule| &rule.variants);
    let split_k = knobs.clone().find_map(|knobs| knobs.split_k).unwrap_or(1);
    schedule.batch_invariant.then(|| (knobs.clone().find_map(unit_of), split_k))
}

/// Whether it multiplies by an atom of `bf16` that only some devices have.
fn is_bfloat(problem: &Problem, method: &BlockFeed) -> bool {
    problem.arch.has.optional_bf16 && method.atom.elem == Elem::BF16
}

/// The fastest method on `unit`; without one, the fastest that every device of the architecture has.
fn method_for(problem: &Problem, unit: Option<Unit>) -> Option<BlockFeed> {
    // A rule for every target may ask for a tensor core, and must still build where there is none.
    let unit = unit.filter(|&unit| unit != Unit::Matrix || !problem.arch.atoms.is_empty());
    let unit = unit.or(problem.arch.has.optional_features.then_some(Unit::Fma));
    let is_emulated = |found: Unit| !problem.arch.has.dot4 && found == Unit::Dot4;
    BlockFeed::all(problem).into_iter().filter(|it| !is_bfloat(problem, it)).find(|method| {
        let found = method.atom.unit();
        unit.map_or(!is_emulated(found), |unit| unit == found)
    })
}

/// A request for about `tile`, which several `dot`s share.
fn request(problem: &Problem, method: &BlockFeed, mut tile: [u32; 2]) -> Request {
    for _ in 0..problem.dots.len().next_power_of_two().ilog2() {
        let side = usize::from(tile[1] >= tile[0]);
        tile[side] = (tile[side] / 2).max(16);
    }
    let is_baseline = problem.arch.has.optional_features && method.atom.unit() == Unit::Fma;
    Request {
        method: method.clone(),
        tile,
        depth: None,
        warps: None,
        stages: None,
        split_k: invariant_knobs(problem).map(|(_, split_k)| split_k),
        room: if is_baseline { problem.arch.guaranteed_shared_bytes } else { room(problem.arch) },
        is_general: false,
        is_grouped: false,
    }
}

/// A request for about `tile`, cut down where the architecture wants small tiles.
fn usual(problem: &Problem, method: &BlockFeed, [m, n]: [u32; 2]) -> Request {
    if !problem.arch.tuning.small_tiles {
        return request(problem, method, [m, n]);
    }
    Request {
        depth: Some(SMALL_TILE_LINE / method.atom.elem.bytes()),
        stages: Some(1),
        room: 8 * 1024,
        ..request(problem, method, [m.min(SMALL_TILE_ROWS), n])
    }
}

/// What sets a method's variants apart where a device may lack it.
fn label(atom: &MmaAtom) -> String {
    let [m, n, k] = atom.shape;
    match atom.kind {
        AtomKind::Simt => "dot4".into(),
        _ => format!("m{m}n{n}k{k}"),
    }
}

/// Turns a tile whose columns are the narrow side so that a format lies along that side. Each of
/// its weights is then decoded for more rows.
fn narrow_on_format(problem: &Problem, [wide, narrow]: [u32; 2]) -> Option<[u32; 2]> {
    let decodes = |side: usize| problem.dots.iter().any(|dot| dot[side].dense_elem().is_none());
    decodes(1).then_some([wide, narrow]).or(decodes(0).then_some([narrow, wide]))
}

/// For products that fill the device. The choices for NVIDIA's cards were measured.
fn large(problem: &Problem, method: &BlockFeed) -> Vec<(&'static str, Request)> {
    let (arch, atom) = (problem.arch, &method.atom);
    let sized = |tile, line_bytes: u32, warps| Request {
        depth: Some(line_bytes / atom.elem.bytes()),
        warps: Some(warps),
        ..request(problem, method, tile)
    };
    let mut sources = problem.dots.iter().flatten();
    let is_plain = sources.all(|source| source.holds(atom.elem));
    // `wgmma` has its own family for the largest products, and without `cp.async` registers run out.
    let has_room = arch.has.async_copy && !arch.has_atom(AtomKind::Wgmma);
    match (atom.kind, arch.tuning.large_fma_bytes) {
        _ if !arch.tuning.large_tiles => Vec::new(),
        (AtomKind::Cooperative, _) => {
            let tile = narrow_on_format(problem, [256, 64]).filter(|_| problem.dots.len() == 1);
            vec![("large", Request { stages: Some(1), ..sized(tile.unwrap_or(LARGE), 128, 8) })]
        }
        (_, Some(bytes)) if atom.unit() == Unit::Fma => {
            vec![("large", sized(LARGE, bytes, if is_plain { 4 } else { 8 }))]
        }
        (AtomKind::Mma(MatrixUnit::Nvidia), _) if method.group.is_none() => {
            let copies = is_plain && arch.has.async_copy;
            let large = if copies { sized(LARGE, 64, 4) } else { sized(LARGE, 128, 8) };
            // For the architectures with TMA, `ptxas` spills where so large a tile is decoded.
            let tile = narrow_on_format(problem, [256, 128])
                .filter(|_| !arch.has.bulk_copy)
                .or(is_plain.then_some([128, 256]));
            let is_routed = problem.dots.iter().flatten().any(|source| source.ids.is_some());
            let tile = tile.filter(|_| has_room && !is_routed && problem.dots.len() == 1);
            [("large", large)]
                .into_iter()
                .chain(tile.map(|tile| ("huge", sized(tile, 64, 8))))
                .collect()
        }
        (AtomKind::Mma(MatrixUnit::Nvidia), _) if !atom.elem.is_float() => {
            Vec::from_iter(has_room.then(|| ("large", sized([128, 64], 32, 4))))
        }
        // A group's sums are a second set of accumulators.
        (AtomKind::Simt, _) if arch.atoms.is_empty() && method.group.is_some() => Vec::new(),
        _ => vec![("large", request(problem, method, LARGE))],
    }
}

pub fn own(problem: &Problem, space: Space) -> Vec<(String, Request)> {
    let invariant = invariant_knobs(problem);
    let Some(base) = method_for(problem, invariant.and_then(|(unit, _)| unit)) else {
        return Vec::new();
    };
    let sized = |method: &BlockFeed, tile| usual(problem, method, tile);
    let mut variants = vec![
        ("tiled.general".into(), Request { is_general: true, ..sized(&base, MEDIUM) }),
        ("tiled.small".into(), sized(&base, SMALL)),
    ];
    let mut methods = BlockFeed::all(problem).into_iter();
    if let Some(method) = methods.find(|it| is_bfloat(problem, it) && invariant.is_none()) {
        for (size, tile) in [("medium", MEDIUM), ("small", SMALL)] {
            variants.push((format!("tiled.bfloat.{size}"), sized(&method, tile)));
        }
    }
    let optional = BlockFeed::all(problem).into_iter().filter(|method| {
        problem.arch.has.optional_features && invariant.is_none() && method.atom.unit() != Unit::Fma
    });
    let optional: Vec<BlockFeed> = optional.collect();
    let prefix = |method: &BlockFeed| format!("tiled.{}", label(&method.atom));
    for (rank, method) in optional.iter().enumerate() {
        let medium = Request { is_general: rank == 0, ..sized(method, MEDIUM) };
        variants.push((format!("{}.medium", prefix(method)), medium));
    }
    // Many devices have no matrices, but few lack `dot4`.
    let best = optional.first().unwrap_or(&base);
    let plain =
        (best.atom.unit() == Unit::Matrix || optional.is_empty()).then(|| ("tiled".into(), &base));
    for (prefix, method) in optional.first().map(|it| (prefix(it), it)).into_iter().chain(plain) {
        let sizes = large(problem, method).into_iter();
        variants.extend(sizes.map(|(size, request)| (format!("{prefix}.{size}"), request)));
    }
    if space == Space::Wide {
        variants.extend(wide(problem, best));
    }
    variants
}

/// Those that are worth measuring.
fn wide(problem: &Problem, method: &BlockFeed) -> Vec<(String, Request)> {
    let tiles = [([32, 64], 4), ([32, 128], 4), ([64, 128], 4), ([128, 64], 4), (LARGE, 8)];
    let variant = |(tile @ [m, n], warps): ([u32; 2], u32)| {
        let request = Request { warps: Some(warps), ..request(problem, method, tile) };
        (format!("tiled.{m}x{n}.w{warps}"), request)
    };
    tiles.into_iter().map(variant).collect()
}

pub fn scheduled(problem: &Problem, knobs: &Knobs, few_rows: bool) -> Result<Request, Error> {
    let arch = problem.arch.name;
    if knobs.cluster.is_some_and(|cluster| cluster > 1) {
        let message = format!("blocks of this kernel cannot share loads on {arch}");
        return Err(Error::unrealisable(message, "remove `cluster`, or put the rule `on sm_90a`"));
    }
    if knobs.stages == Some(0) && unit_of(knobs) != Some(Unit::Fma) {
        let help = "raise `stages`, or set `unit = fma`";
        return Err(Error::unrealisable(
            "only `fma` multiplies operands that are not staged",
            help,
        ));
    }
    let (unit, split_k) = match invariant_knobs(problem) {
        None => (unit_of(knobs), knobs.split_k),
        Some((unit, split_k)) => {
            let agrees = unit_of(knobs).is_none_or(|own| Some(own) == unit)
                && knobs.split_k.is_none_or(|own| own == split_k);
            if !agrees {
                let message = "under `batch_invariant` every variant must add in the same order";
                return Err(Error::unrealisable(
                    message,
                    "give all rules one `split_k` and one `unit`",
                ));
            }
            (unit, Some(split_k))
        }
    };
    let method = method_for(problem, unit).ok_or_else(|| {
        let message =
            format!("that unit of {arch} cannot multiply these operands at their precision");
        Error::unrealisable(
            message,
            "change `unit`, cast the operands, or put the rule `on` another target",
        )
    })?;
    let tile = match method.atom.unit() {
        _ if few_rows => SMALL,
        Unit::Matrix if problem.arch.tuning.large_tiles => LARGE,
        _ => MEDIUM,
    };
    let derived = request(problem, &method, tile);
    Ok(Request {
        tile: knobs.tile.map_or(derived.tile, |[m, n, _]| [m, n]),
        depth: knobs.tile.map(|[.., k]| k),
        warps: knobs.warps,
        stages: knobs.stages,
        split_k,
        is_general: true,
        ..derived
    })
}
