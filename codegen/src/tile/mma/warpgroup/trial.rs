//! Counts what decoding a k-tile takes, by lowering it on trial.

use gemmc_ir::{Access, Alu, Op, Space, Stmt};

use super::multiply::{Round, WarpgroupMma};
use super::stages::StageLayout;
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::source::Source;
use crate::lower::trial::Trials;
use crate::tile::pipeline::{STAGE_ALIGN, Stage};
use crate::tile::scheduler::work::TileGrid;
use crate::tile::thread::block_index;

/// The instructions, loads included, that a lane takes for each weight of a packed A.
pub fn decoding_instructions(layout: &StageLayout) -> f32 {
    static COUNTS: Trials<f32> = Trials::empty();
    COUNTS
        .run(&StageLayout { problem: layout.problem.on_trial(), ..layout.clone() }, lower_on_trial)
}

fn lower_on_trial(layout: &StageLayout) -> f32 {
    let launch = Launch::new(&layout.problem, layout.shape.threads());
    let b = &launch.b;
    let bind = |source: &Source| {
        let mut matrix =
            Matrix::bind(&launch, &Source { ids: None, ..source.clone() }, &Point::default());
        matrix.stage_codebooks();
        matrix
    };
    let matrices: Vec<Matrix> = layout.operands.a_operands.iter().map(bind).collect();
    let grid = TileGrid::clustered(&layout.problem, layout.shape.tile(), 1, None);
    let (mma, work) =
        (WarpgroupMma::new(&launch, layout, &matrices), grid.locate(&launch, block_index(b), None));
    let decoded = mma.begin(&work);
    b.for_range(0, launch.blocks(), 1, |step| {
        let stage = Stage { data: b.mul(step, STAGE_ALIGN), sixteenths: step, full: step };
        let mut rows =
            mma.rows(&decoded, &work, (&(Index::of(step) * layout.depth), None), Some(stage));
        for along in (0..layout.depth).step_by(layout.round_k as usize) {
            let round = Round {
                along,
                depth: layout.round_k,
                within: b.word(along % layout.stage_k),
                ends_stage: false,
            };
            for decoded in mma.decode_all(&round, &mut rows).iter().flatten() {
                let factors = decoded
                    .factors
                    .iter()
                    .flat_map(|&(scale, offset)| offset.into_iter().chain([scale]));
                for word in
                    decoded.words.concat().into_iter().chain(factors.map(|it| b.bitcast(it)))
                {
                    b.store(Access::aligned(Space::Shared, 4), step, &[word]);
                }
            }
        }
    });
    let mut count = 0;
    if let Some(Stmt::Loop { body, .. }) = launch.b.finish().body.last() {
        gemmc_ir::for_each_inst(body, &mut |inst| {
            let is_free = matches!(inst.op, Op::Alu(Alu::Bitcast) | Op::Store(_) | Op::Const(_));
            count += u32::from(!is_free);
        });
    }
    let rows = layout.shape.mma_rows * layout.operands.a_operands.len() as u32;
    count as f32 / (rows * layout.depth / 2) as f32
}
