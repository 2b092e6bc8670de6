//! The epilogue's inputs that are as large as the result, such as a residual. A tile's part of them
//! follows its last k-tile through the pipeline of TMA tiles, in the chunks that results are staged in.

use std::ops::Range;

use gemmc_bundle::Check;
use gemmc_dsl::model::ParamId;
use gemmc_element::Elem;
use gemmc_ir::{Builder, HopperOp, Op, Special, Value};

use super::staging::Staging;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::tile::epilogue::evaluate::Evaluator;
use crate::tile::mma::warpgroup::tiling::{WARP_ROWS, WGMMA_M, WarpgroupTiling};
use crate::tile::operand::tensor_map::TensorView;
use crate::tile::pipeline::{Pipeline, PipelineState, Stage};
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::issue;

#[derive(Clone)]
pub struct Inputs {
    tensors: Vec<(ParamId, Elem, TensorView)>,
    staging: Staging,
    shape: WarpgroupTiling,
    /// Chunks of each warp that a stage holds.
    per_stage: u32,
}

/// The stages that hold one tile's part.
pub struct Arrived<'a> {
    pub inputs: &'a Inputs,
    slots: Vec<Stage>,
}

impl Inputs {
    /// Takes those that fit the pipeline together. The epilogue loads the others for itself, as it does
    /// all where warpgroups take turns, since one then works while the other waits.
    pub fn new(
        problem: &Problem,
        shape: &WarpgroupTiling,
        staging: Option<&Staging>,
        pipeline: &Pipeline,
    ) -> Option<Inputs> {
        let staging = staging.filter(|_| shape.partners() == shape.groups)?;
        let mut inputs =
            Inputs { tensors: Vec::new(), staging: staging.clone(), shape: *shape, per_stage: 0 };
        inputs.per_stage = pipeline.stage_bytes / inputs.row_of_chunks();
        let launch = Launch::new(problem, shape.threads());
        let epilogue = Evaluator::new(&launch);
        let tensors = epilogue.whole_inputs().filter_map(|(param, source)| {
            let suits = |elem: &Elem| elem.is_float() && elem.bytes() == staging.elem_bytes;
            Some((param, source.dense_elem().filter(suits)?, staging.view_of(problem, source)?))
        });
        let most = pipeline.stages * inputs.per_stage / inputs.staging.chunks();
        inputs.tensors = tensors.take(most as usize).collect();
        (!inputs.tensors.is_empty()).then_some(inputs)
    }

    pub fn needs(&self) -> impl Iterator<Item = Check> {
        self.tensors.iter().flat_map(|(.., view)| view.needs.clone())
    }

    pub fn count(&self) -> u32 {
        self.tensors.len() as u32
    }

    pub fn holds(&self, param: ParamId) -> bool {
        self.tensors.iter().any(|(held, ..)| *held == param)
    }

    fn chunk_bytes(&self) -> u32 {
        WARP_ROWS * self.staging.columns * self.staging.elem_bytes
    }

    /// Bytes of one chunk for each warp.
    fn row_of_chunks(&self) -> u32 {
        4 * self.shape.groups * self.chunk_bytes()
    }

    /// For each stage, the chunks that it holds, counted through all the tensors.
    fn stages(&self) -> impl Iterator<Item = Range<u32>> {
        let all = self.count() * self.staging.chunks();
        (0..all)
            .step_by(self.per_stage as usize)
            .map(move |first| first..all.min(first + self.per_stage))
    }

    /// Starts the copies of one tile's part.
    pub fn load(&self, launch: &Launch, state: &PipelineState, place: &WorkTile) {
        let (b, WarpgroupTiling { groups, mma_rows, .. }) = (&launch.b, self.shape);
        for chunks in self.stages() {
            let (stage, bytes) = (state.acquire(), chunks.len() as u32 * self.row_of_chunks());
            b.for_range(0, 4 * groups, 1, |warp| {
                let down =
                    [b.mul(b.div(warp, 4), mma_rows * WGMMA_M), b.mul(b.rem(warp, 4), WARP_ROWS)];
                let row = b.sum(place.origin[0].value(b), down);
                let own = b.add(stage.data, b.mul(warp, self.chunk_bytes()));
                for (number, position) in chunks.clone().zip(0..) {
                    let (.., view) = &self.tensors[(number / self.staging.chunks()) as usize];
                    let along = number % self.staging.chunks() * self.staging.columns;
                    let (mma_row, beside) =
                        (along / self.shape.columns, along % self.shape.columns);
                    let corner =
                        [b.add(row, mma_row * WGMMA_M), b.add(place.origin[1].value(b), beside)];
                    let mut args = vec![b.add(own, position * self.row_of_chunks()), stage.full];
                    args.extend(view.coordinates(
                        launch,
                        self.staging.corner(corner),
                        &place.batch,
                    ));
                    let map = view.bind(launch);
                    issue(
                        b,
                        HopperOp::TensorLoad { map, multicast: false, streamed: false },
                        &args,
                    );
                }
            });
            // Coming last, it also orders these reads before the stores of a result in their place.
            stage.expect(b, b.word(bytes));
        }
    }

    /// Takes a second producer past the stages that the first fills alone.
    pub fn pass(&self, b: &Builder, state: &PipelineState) {
        self.stages().for_each(|_| issue(b, HopperOp::BarrierArrive, &[state.acquire().full]));
    }

    pub fn arrive(&self, state: &PipelineState) -> Arrived<'_> {
        Arrived { inputs: self, slots: self.stages().map(|_| state.wait()).collect() }
    }
}

impl Arrived<'_> {
    /// A thread's elements of some chunks of each tensor, in the order of its accumulators.
    pub fn read(&self, b: &Builder, chunks: Range<u32>) -> Vec<(ParamId, Vec<Value>)> {
        let inputs = self.inputs;
        let own = b.no_hoist(b.mul(b.special(Special::SubgroupIndex), inputs.chunk_bytes()));
        let lane = b.no_hoist(b.special(Special::LaneIndex));
        let of_tensor = |(&(param, elem, _), position): (&(ParamId, Elem, TensorView), u32)| {
            let elements = chunks.clone().flat_map(|chunk| {
                let number = position * inputs.staging.chunks() + chunk;
                let stage = self.slots[(number / inputs.per_stage) as usize].data;
                let past = number % inputs.per_stage * inputs.row_of_chunks();
                inputs.staging.read(b, elem, (b.add(stage, own), past), lane)
            });
            (param, elements.collect())
        };
        inputs.tensors.iter().zip(0..).map(of_tensor).collect()
    }

    pub fn release(&self, b: &Builder, state: &PipelineState) {
        b.effect(Op::SubgroupBarrier, &[]);
        (1..=self.slots.len() as u32).rev().for_each(|age| state.release(age, b.bool(true)));
    }
}
