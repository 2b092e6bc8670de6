//! The epilogue's inputs that are as large as the result, such as a residual. A tile's part of them
//! follows its last step through the ring of panels, in the chunks that results are staged in.

use std::ops::Range;

use gemmc_bundle::Check;
use gemmc_dsl::model::ParamId;
use gemmc_element::Elem;
use gemmc_ir::{Builder, HopperOp, Op, Special, Value};

use super::staging::Staging;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::tile::epilogue::evaluate::Evaluator;
use crate::tile::mma::warpgroup::tiling::{BAND, SLAB, WarpgroupTiling};
use crate::tile::operand::tensor_map::TensorView;
use crate::tile::pipeline::{Pipeline, PipelineState, Stage};
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::issue;

#[derive(Clone)]
pub struct Inputs {
    tensors: Vec<(ParamId, Elem, TensorView)>,
    staging: Staging,
    shape: WarpgroupTiling,
    /// Chunks of each subgroup that a stage holds.
    per_stage: u32,
}

/// The stages that hold one tile's part.
pub struct Arrived<'a> {
    pub inputs: &'a Inputs,
    slots: Vec<Stage>,
}

impl Inputs {
    /// Takes those that fit the ring together. The epilogue loads the others for itself, as it does
    /// all where warpgroups take turns, since one then works while the other waits.
    pub fn new(
        problem: &Problem,
        shape: &WarpgroupTiling,
        staging: Option<&Staging>,
        ring: &Pipeline,
    ) -> Option<Inputs> {
        let staging = staging.filter(|_| !shape.alternating)?;
        let mut inputs =
            Inputs { tensors: Vec::new(), staging: staging.clone(), shape: *shape, per_stage: 0 };
        inputs.per_stage = ring.stage_bytes / inputs.row_of_chunks();
        let launch = Launch::new(problem, shape.threads());
        let epilogue = Evaluator::new(&launch);
        let tensors = epilogue.whole_inputs().filter_map(|(param, source)| {
            let suits = |elem: &Elem| elem.is_float() && elem.bytes() == staging.elem_bytes;
            Some((param, source.dense_elem().filter(suits)?, staging.view_of(problem, source)?))
        });
        let most = ring.stages * inputs.per_stage / inputs.staging.chunks();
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
        BAND * self.staging.columns * self.staging.elem_bytes
    }

    /// Bytes of one chunk for each subgroup.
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
    pub fn load(&self, launch: &Launch, cursor: &PipelineState, place: &WorkTile) {
        let (b, WarpgroupTiling { groups, slabs, .. }) = (&launch.b, self.shape);
        for chunks in self.stages() {
            let (slot, bytes) = (cursor.acquire(), chunks.len() as u32 * self.row_of_chunks());
            b.for_range(0, 4 * groups, 1, |warp| {
                let down = [b.mul(b.div(warp, 4), slabs * SLAB), b.mul(b.rem(warp, 4), BAND)];
                let row = b.sum(place.origin[0].value(b), down);
                let own = b.add(slot.data, b.mul(warp, self.chunk_bytes()));
                for (number, position) in chunks.clone().zip(0..) {
                    let (.., view) = &self.tensors[(number / self.staging.chunks()) as usize];
                    let along = number % self.staging.chunks() * self.staging.columns;
                    let (slab, across) = (along / self.shape.columns, along % self.shape.columns);
                    let corner = [b.add(row, slab * SLAB), b.add(place.origin[1].value(b), across)];
                    let mut args = vec![b.add(own, position * self.row_of_chunks()), slot.full];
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
            slot.expect(b, b.word(bytes));
        }
    }

    /// Takes a second producer past the stages that the first fills alone.
    pub fn pass(&self, b: &Builder, cursor: &PipelineState) {
        self.stages().for_each(|_| issue(b, HopperOp::BarrierArrive, &[cursor.acquire().full]));
    }

    pub fn arrive(&self, cursor: &PipelineState) -> Arrived<'_> {
        Arrived { inputs: self, slots: self.stages().map(|_| cursor.wait()).collect() }
    }
}

impl Arrived<'_> {
    /// A thread's elements of some chunks of each tensor, in the order of its sums.
    pub fn read(&self, b: &Builder, chunks: Range<u32>) -> Vec<(ParamId, Vec<Value>)> {
        let inputs = self.inputs;
        let own = b.pinned(b.mul(b.special(Special::SubgroupIndex), inputs.chunk_bytes()));
        let lane = b.pinned(b.special(Special::LaneIndex));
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

    pub fn release(&self, b: &Builder, cursor: &PipelineState) {
        b.effect(Op::SubgroupBarrier, &[]);
        (1..=self.slots.len() as u32).rev().for_each(|age| cursor.release(age, b.bool(true)));
    }
}
