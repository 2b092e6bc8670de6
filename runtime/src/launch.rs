//! From checked arguments to a backend's launches.

use crate::args::Facts;
use crate::backend::{Launch, Module, Region, TiledView, Value};
use crate::memo::Tape;
use crate::pace::Pace;
use crate::{Args, Error, Kernel, Operand, Problem, Result, Stream, View, validate};
use gemmc_arch::PLACING_NANOSECONDS;
use gemmc_bundle::{Arg, Step, Tensor, TensorMap, Variant};
use smallvec::SmallVec;
use std::ops::Range;

/// One of the variants that a launch runs in turn.
struct Chosen<'k> {
    variant: &'k Variant,
    modules: Option<&'k [Box<dyn Module>]>,
    /// It takes half of each SM, until the next launch has been placed.
    is_long: bool,
    /// Its first steps whose results the variant before has left in the workspace.
    done: usize,
}

impl Kernel {
    /// Checks `args`, chooses a variant and enqueues it.
    pub fn launch<'a>(
        &self,
        stream: &Stream,
        args: &Args<'a, impl AsRef<[View<'a>]>>,
    ) -> Result<()> {
        self.launch_as(None, stream, args.into(), args.workspace)
    }

    /// Launches the variant with this index in the build, whatever its rule and cost say. What it
    /// needs is still checked.
    #[cfg(feature = "internals")]
    pub fn launch_variant<'a>(
        &self,
        variant: usize,
        stream: &Stream,
        args: &Args<'a, impl AsRef<[View<'a>]>>,
    ) -> Result<()> {
        self.launch_as(Some(variant), stream, args.into(), args.workspace)
    }

    fn launch_as(
        &self,
        forced: Option<usize>,
        stream: &Stream,
        problem: Problem,
        workspace: Option<View>,
    ) -> Result<()> {
        let (device, chooser) = (self.device(), self.chooser());
        device.require_same(&stream.device, "the stream")?;
        let facts = chooser.facts(problem)?;
        let mut bound = validate::Bound::default();
        validate::tensors(device, self.build(), &facts, &mut bound)?;
        if facts.signature.written().all(|tensor| bound.region(tensor, 0).bytes == 0) {
            return Ok(());
        }
        self.memo.run(forced, problem, |tape| {
            self.launch_checked(forced, stream, workspace, &facts, &mut bound, tape)
        })
    }

    fn launch_checked(
        &self,
        forced: Option<usize>,
        stream: &Stream,
        workspace: Option<View>,
        facts: &Facts,
        bound: &mut validate::Bound,
        tape: &mut Tape,
    ) -> Result<()> {
        let (device, chooser) = (self.device(), self.chooser());
        let forced =
            forced.map(|index| Ok::<_, Error>((index, self.variant(index)?))).transpose()?;
        let mut indices = chooser.sequence(forced.map_or(0..0, |it| it.1.parts()), facts, tape)?;
        let is_busy =
            |it: &Variant| chooser.busy_parts(facts).any(|part| it.parts().contains(&part));
        if let Some((index, variant)) = forced.filter(|it| is_busy(it.1)) {
            tape.choice(|| match chooser.obstacle_for(variant, facts) {
                Some(obstacle) => Err(Error::Unsuitable {
                    variant: variant.name.clone(),
                    reason: format!("it {obstacle}"),
                }),
                None => Ok(index),
            })?;
            let is_earlier = |&other: &usize| self.build().variants[other].part < variant.part;
            indices.insert(indices.partition_point(is_earlier), index);
        }
        let (mut chosen, mut scratch) = (SmallVec::<[_; 32]>::new(), 0);
        let mut left = "";
        for index in indices {
            let variant = self.variant(index)?;
            let bytes = tape.size(facts, &variant.workspace);
            let leaves = variant.steps.first().map_or("", |step| &step.leaves);
            let done = usize::from(!leaves.is_empty() && leaves == left);
            (scratch, left) = (scratch.max(bytes), if bytes > 0 { leaves } else { left });
            let padded =
                variant.steps.first().and_then(|it| Pace::padded(&device.info().limits, it));
            let is_long =
                padded.is_some() && tape.eval(facts, &variant.cost) > PLACING_NANOSECONDS.into();
            let modules = self.loaded.variants[index].get().map(|it| &it[..]);
            chosen.push(Chosen { variant, modules, is_long, done });
        }
        let Some(Chosen { variant: last, .. }) = chosen.last() else { return Ok(()) };
        let (needed, temporaries) = chooser.with_temporaries(scratch, facts);
        bound.workspace = validate::workspace(device, bound, &last.name, needed, workspace)?;
        if let Some(Chosen { variant, .. }) = chosen.iter().find(|it| it.modules.is_none()) {
            return Err(Error::NotLoaded { variant: variant.name.clone() });
        }

        let settled = self.constants_are_settled(facts.problem);
        self.note_uses(stream, facts, workspace, bound.workspace);
        let workspace = [bound.workspace];
        let _turn = (needed > 0).then(|| device.turns().take(&workspace));
        let region = |arg: &Arg| match *arg {
            Arg::Buffer { tensor, buffer } => bound.region(tensor, buffer),
            Arg::Repacked { param, buffer } => bound.region(Tensor::Param(param), buffer),
            Arg::Temporary(part) => {
                let Range { start, end } = temporaries[part as usize];
                Region {
                    offset: bound.workspace.offset + start,
                    bytes: end - start,
                    ..bound.workspace
                }
            }
            _ => Region { bytes: scratch, ..bound.workspace },
        };
        let steps = chosen.iter().flat_map(|&Chosen { variant, modules, is_long, done }| {
            // A variant's later steps are paced by its first.
            let steps = variant.steps.iter().zip(modules.into_iter().flatten());
            steps.zip((0..).map(move |position| is_long && position == 0)).skip(done)
        });
        // SAFETY: every region has been checked against its view and the stream's device.
        unsafe { enqueue(stream, steps, facts, tape, &region, settled) }
    }

    fn constants_are_settled(&self, problem: Problem) -> bool {
        let params = self.signature().params.iter().zip(problem.params);
        let mut constants = params.filter(|(param, _)| param.is_const);
        constants.all(|(_, operand)| operand.views().all(|view| view.is_settled()))
    }

    fn note_uses(&self, stream: &Stream, facts: &Facts, workspace: Option<View>, used: Region) {
        let written = facts.signature.written().filter_map(|tensor| facts.view(tensor, 0));
        written.chain(workspace).for_each(|view| view.mark_as_writable());
        if stream.is_recording() {
            stream.retain(self);
            stream.note_workspace(used);
            let views = facts.problem.views().chain(workspace);
            views.filter_map(|view| view.owner).for_each(|owner| stream.retain(owner));
        }
    }
}

/// Launches `steps` in order, each with whether it is long. Unless `settled`, the first waits for all
/// earlier work, and by that keeps the later ones from fetching a `const` tensor that is still being
/// written.
///
/// # Safety
/// `region` gives live memory of the stream's device, of the size that each argument stands for.
pub(crate) unsafe fn enqueue<'s>(
    stream: &Stream,
    steps: impl Iterator<Item = ((&'s Step, &'s Box<dyn Module>), bool)>,
    facts: &Facts,
    tape: &mut Tape,
    region: &dyn Fn(&Arg) -> Region,
    settled: bool,
) -> Result<()> {
    let mut is_first = true;
    for ((step, module), is_long) in steps {
        let blocks = tape.size(facts, &step.blocks) as u32;
        if blocks == 0 {
            continue;
        }
        let mut views = SmallVec::<[TiledView; 8]>::new();
        for arg in &step.args {
            if let Arg::TensorMap(map) = arg {
                views.push(tiled_view(map, facts, tape, region(&map.base)));
            }
        }
        let mut views = views.iter();
        let mut values = SmallVec::<[Value; 64]>::new();
        for arg in &step.args {
            values.push(match arg {
                Arg::U32(formula) => Value::U32(tape.eval(facts, formula) as u32),
                Arg::Wide(formula) => Value::Wide(tape.eval(facts, formula) as u64),
                Arg::Scalar(param) => Value::F32(scalar(facts, *param)),
                Arg::TensorMap(_) => Value::TensorMap(views.next().expect("each map has a view")),
                _ => Value::Buffer(region(arg)),
            });
        }
        let overlap = step.overlaps && stream.overlap && (settled || !is_first);
        let shared_bytes =
            stream.device.pace().admit(stream.device.info(), (step, blocks), overlap, is_long);
        let (module, values, signature) = (&**module, &values[..], facts.signature);
        let launch =
            Launch { module, step, blocks, shared_bytes, values, overlap, is_first, signature };
        // SAFETY: the caller vouches for the regions, and the module is of the same device.
        unsafe { stream.queue.launch(&launch)? };
        is_first = false;
    }
    Ok(())
}

fn scalar(facts: &Facts, param: u32) -> f32 {
    match facts.problem.params.get(param as usize) {
        Some(&Operand::Scalar(value)) => value,
        _ => 0.0,
    }
}

fn tiled_view<'a>(
    map: &'a TensorMap,
    facts: &Facts,
    tape: &mut Tape,
    base: Region,
) -> TiledView<'a> {
    let skipped = tape.size(facts, &map.offset).min(base.bytes);
    let region = Region { offset: base.offset + skipped, bytes: base.bytes - skipped, ..base };
    let extents =
        std::array::from_fn(|i| map.extents.get(i).map_or(1, |size| tape.size(facts, size)));
    let strides =
        std::array::from_fn(|i| map.strides.get(i).map_or(0, |size| tape.size(facts, size)));
    let mut tile = std::array::from_fn(|i| map.tile.get(i).copied().unwrap_or(1));
    if let Some(lines) = &map.tile_lines {
        tile[1] = tape.size(facts, lines).min(tile[1].into()) as u32;
    }
    TiledView { map, region, extents, strides, tile }
}
