//! The thorough cases at the edges of a variant's tiles, thresholds and splits.

use super::{Aim, Case, LONG, MANY_PROCESSORS, Planner, Style, aim, is_affordable, solve};
use crate::data::Data;
use gemmc_bundle::Step;
use gemmc_dsl::model::{AXIS_K, Conversion, Precision};

/// Enough for a sum over the parts that is unrolled by four to go round twice.
const MOST_GRIDS: usize = 9;
/// Unrolled code has about this many positions along a side of its tile, at most.
const ENDS_IN_TILE: u64 = 32;
/// Rows or columns enough for more than one band of tiles.
const BANDS: u64 = 2048;
/// The multiplications that a case at a tile's end may take.
const END_WORK: u64 = 1 << 20;

impl Planner<'_> {
    /// Unrolled code has a bound for each position, which only one remainder meets.
    fn remainders(&self) -> impl Iterator<Item = Aim> {
        let [rows, columns, depth] = self.tile;
        (1..=16).map(move |count: u64| {
            let spread = |tile: u64, turn: u64| turn % 16 * (tile / 16) + turn % 16 + 1;
            let sizes =
                [count.min(2 * rows), spread(columns, 3 * count), count * (depth / 8).max(1)];
            let sizes = match count % 2 {
                0 => [sizes[0], sizes[1].next_multiple_of(4), sizes[2]],
                _ => [sizes[0] + rows / 32 * 16, sizes[1], sizes[2] + count / 2],
            };
            aim(format!("remainder{count}"), sizes, Data::Exact, Style::Tight)
        })
    }

    /// A tile that is whole on two sides and ends anywhere on the third, alone or after others.
    /// A load that is one too far leaves its tensor only there, and every sum is seen.
    fn ends(&self) -> impl Iterator<Item = Aim> {
        let [rows, columns, depth] = self.tile;
        // Loads that run ahead of a long loop have bounds of their own.
        let long = self.long("", 1).sizes[2].min(END_WORK / (rows * columns));
        let along = move |(side, letter): (usize, &'static str)| {
            let tile = self.tile[side];
            // Steps along K have code of their own once the ring of stages is full.
            let before =
                tile * if side == 2 { self.variant.geometry.stages.clamp(1, 4).into() } else { 1 };
            let stride = (tile / ENDS_IN_TILE).max(1);
            let ends = (stride..=tile).step_by(stride as usize).zip(0..);
            // Each multiple suits wide accesses, and an odd size or a loose placement does not.
            let ends = ends.flat_map(move |(end, turn): (u64, u64)| match stride {
                1 => [(end, turn, Style::Tight), (end, turn + 1, Style::Loose)],
                _ => [
                    (end, turn, Style::Tight),
                    (end - turn * 2 % stride - 1, turn + 1, Style::Tight),
                ],
            });
            ends.flat_map(move |(end, turn, style)| {
                let mut sizes = [rows, columns, depth.min(16)];
                sizes[side] = end + before * u64::from(turn % 4 == 3);
                let data = [Data::Ranged, Data::Random][(side < 2 && turn % 3 == 1) as usize];
                let loosely = if style == Style::Loose { "-loose" } else { "" };
                let name = format!("end-{letter}{}{loosely}", sizes[side]);
                let short = Aim { processors: Some(1), ..aim(&name, sizes, data, style) };
                sizes[2] = long;
                let long = Aim { name: name + "-long", sizes, ..short.clone() };
                [short, long].into_iter().take(if side < 2 && sizes[2] > 2 * depth { 2 } else { 1 })
            })
        };
        ["m", "n", "k"].into_iter().enumerate().flat_map(along)
    }

    pub(super) fn edges(&self) -> Vec<Case> {
        let [rows, columns, depth] = self.tile;
        let small = [rows.min(8) / 2 + 1, 7, depth.min(64) + 1];
        let mut aims = Vec::new();
        for (side, letter) in ["m", "n", "k"].into_iter().enumerate() {
            let tile = self.tile[side];
            for size in [0, 1, tile - 1, tile, tile + 1, 2 * tile + 1] {
                let mut sizes = small;
                sizes[side] = size;
                aims.push(aim(format!("{letter}{size}"), sizes, Data::Exact, Style::Tight));
            }
        }
        let stages = u64::from(self.variant.geometry.stages);
        for steps in
            3..=(2 * stages + 1).max(self.variant.geometry.split_k.into()).min(2 * LONG / depth)
        {
            aims.push(aim(
                format!("steps{steps}"),
                [small[0], 7, steps * depth],
                Data::Exact,
                Style::Tight,
            ));
        }
        // A pass that converts an operand has short runs of its own, whatever the tile's depth.
        for size in 33..64 {
            aims.push(aim(format!("run{size}"), [small[0], 7, size], Data::Exact, Style::Tight));
        }
        for shift in 2..16 {
            aims.push(Aim {
                shift,
                ..aim(format!("offset{shift}"), small, Data::Exact, Style::Loose)
            });
        }
        let large = [2 * rows + 1, 3 * columns + 1, (2 * depth).max(self.period(AXIS_K)) + 1];
        for (name, data) in
            [("exact", Data::Exact), ("read-out", Data::ReadOut), ("random", Data::Random)]
        {
            aims.push(Aim {
                batch: 2,
                processors: Some(3),
                ..aim(format!("large-{name}"), large, data, Style::Loose)
            });
        }
        aims.extend(self.remainders().chain(self.ends()));
        aims.push(self.long("long-unsplit", 1));
        aims.push(Aim { data: Data::Random, ..self.long("long-random", MANY_PROCESSORS) });
        aims.push(Aim { data: Data::Outliers, ..self.long("long-outliers", MANY_PROCESSORS) });
        aims.push(Aim { data: Data::Ranged, ..self.long("long-ranged", MANY_PROCESSORS) });
        // One processor takes very many tiles in turn.
        let many = [rows.min(16), (9 * columns).max(1200) + 3, depth.min(256)];
        aims.push(Aim { processors: Some(1), ..aim("many", many, Data::Exact, Style::Tight) });
        // However they are batched, one column is likely to be left for a batch of its own.
        let over =
            aim("one-over", [many[0], 240 * columns + 1, many[2]], Data::Exact, Style::Tight);
        aims.extend((columns <= 32).then_some(Aim { processors: Some(1), ..over }));
        // Blocks take their tiles in bands, of which these have more than one.
        for (side, name) in ["tall", "broad"].into_iter().enumerate() {
            let mut sizes = [rows + 1, columns + 1, depth.min(16)];
            sizes[side] = (BANDS / self.tile[side] + 2).clamp(10, 33) * self.tile[side] + 1;
            aims.push(aim(name, sizes, Data::Exact, Style::Tight));
        }
        let mut operands = self.dots().iter().flat_map(|dot| &dot.operands);
        if operands.any(|it| matches!(it.conversion, Some(Conversion::Quantize { .. }))) {
            let sizes = [rows.max(64), columns.min(8), depth.max(1024)];
            aims.push(aim("ties", sizes, Data::Ties, Style::Tight));
            aims.push(aim("ties-loose", sizes, Data::Ties, Style::Loose));
        }
        // One number rounded the wrong way shows only in a short sum.
        if self.dots().iter().any(|dot| matches!(dot.precision, Precision::Cast(_))) {
            for (steps, style) in
                [(1, Style::Tight), (2, Style::Tight), (3, Style::Loose), (5, Style::Tight)]
            {
                let sizes = [rows.max(32), columns.max(32), steps * depth];
                aims.push(aim(format!("cast{steps}"), sizes, Data::Ties, style));
            }
        }
        aims.push(Aim { batch: 2, ..aim("broadcast", small, Data::Exact, Style::Broadcast) });
        // A stride of 0 may take a path of its own, whose bounds are unrolled too.
        for eighths in 1..=8 {
            let [rows, columns] = [rows, columns].map(|tile| (tile * eighths / 8).max(3) - 2);
            let sizes = [rows, columns, small[2]];
            aims.push(aim(format!("broadcast{eighths}"), sizes, Data::Exact, Style::Broadcast));
        }
        let sizes = [rows, 2 * columns.max(64), depth.max(64)];
        aims.push(aim("not-numbers", sizes, Data::Ties, Style::Tight));
        // Past the end of K, a zero on one side hides anything on the other but an infinity.
        for (tail, style) in [
            (1, Style::Loose),
            (2, Style::Tight),
            (4, Style::Tight),
            (8, Style::Tight),
            (16, Style::Tight),
        ] {
            let sizes = [rows.max(24), columns.max(24), depth + tail];
            aims.push(aim(format!("infinite-tail{tail}"), sizes, Data::Ties, style));
        }
        aims.iter().filter_map(|aim| self.solve(aim, &self.needs)).collect()
    }

    /// A variant that splits K to fill the device launches more blocks as K grows. This has a
    /// case for each of its first few grids, and one whose parts are rows of many tiles.
    pub(super) fn splits(&self) -> Vec<Case> {
        let [rows, columns, depth] = self.tile;
        let (mut cases, mut grids) = (Vec::new(), Vec::new());
        for steps in 1..=(4 * LONG / depth).min(160) {
            let (data, style) =
                [(Data::Random, Style::Tight), (Data::Exact, Style::Loose)][cases.len() % 2];
            let sizes = [rows.min(3), 13, steps * depth];
            let aim = aim(format!("split{steps}"), sizes, data, style);
            let aim = Aim { processors: Some(MANY_PROCESSORS), ..aim };
            let Some(case) = self.solve(&aim, &self.needs) else { continue };
            let blocks = |step: &Step| case.placement.eval(self.kernel, &step.blocks);
            let grid: Vec<i64> = self.variant.steps.iter().map(blocks).collect();
            if grids.contains(&grid) {
                continue;
            }
            grids.push(grid);
            match grids.len() {
                1 => {}
                2 => {
                    let sizes = [rows.min(2), (2 * columns).max(1100) + 6, sizes[2]];
                    let wide = Aim { name: "split-wide".into(), sizes, ..aim };
                    let wide = Aim { processors: Some(16 * MANY_PROCESSORS), ..wide };
                    cases
                        .extend([Some(case), self.solve(&wide, &self.needs)].into_iter().flatten());
                }
                ..=MOST_GRIDS => cases.push(case),
                _ => break,
            }
        }
        // Every sum of a whole tile passes through the last of those splits that is not too long.
        let depths = cases
            .iter()
            .map(|case| self.kernel.all_dims.elements(&self.summed(), &case.placement.dims));
        let depth = depths.reduce(|short, long| if long <= LONG { long } else { short });
        for (name, data) in [("split-ranged", Data::Ranged), ("split-random", Data::Random)] {
            let whole = depth.map(|depth| aim(name, [rows, columns, depth], data, Style::Tight));
            let whole = whole.map(|aim| Aim { processors: Some(MANY_PROCESSORS), ..aim });
            cases.extend(whole.and_then(|aim| self.solve(&aim, &self.needs)));
        }
        cases
    }

    /// Both sides of each size at which the variant starts or stops being a candidate.
    pub(super) fn thresholds(&self) -> Vec<Case> {
        let small =
            self.dims(&aim("", [3, 7, self.tile[2].min(64) + 1], Data::Exact, Style::Tight));
        let conditions = self.meant_for();
        let mut cases = Vec::new();
        for (dim, name) in self.kernel.dims.iter().enumerate() {
            let limits = solve::constants_near(&conditions, dim);
            for size in limits.into_iter().flat_map(|limit| [limit, limit + 1]) {
                let mut dims = small.clone();
                dims[dim] = size;
                let placement =
                    solve::nearest(self.kernel, &dims, &self.needs).filter(is_affordable);
                let name = format!("{name}-at-{size}");
                cases.extend(placement.map(|placement| Case {
                    name,
                    data: Data::Exact,
                    placement,
                }));
            }
        }
        cases
    }
}
