//! Variants that do several neighbouring parts of a layer in one launch.
//!
//! Parts that do not depend on each other take a range of the blocks each. A family may also take
//! in the general part that makes a product's activations, and the one that reads its result.

use crate::Error;
use crate::kernels::general;
use crate::layer::{Placement, elements};
use crate::lower::general::GeneralPart;
use crate::lower::problem::{Problem, distinct, sm_count};
use crate::lower::{Step, Variant};
use crate::plan::{Candidate, FAMILIES, FAMILY_COUNT};
use gemmc_bundle::{Arg, COUNTER_BYTES, Check, Formula, Input, Operator};
use gemmc_dsl::model::{General, Kernel, ParamId, Part, Work};
use gemmc_ir::Param;
use std::ops::Range;

/// Each adds its whole code to every variant.
const MOST_MEMBERS: usize = 4;
/// The fewest rows of weights that an SM multiplies at once.
const UNIT_ROWS: u32 = 8;
/// Stands for the scratch of the members before, until they have been lowered.
const EARLIER_SCRATCH: Input = Input::Dim(u32::MAX);

pub(crate) struct Fusion<'k> {
    kernel: &'k Kernel,
    pub parts: Range<usize>,
    members: Vec<Member<'k>>,
}

/// One of the parts that lie side by side.
#[derive(Clone)]
struct Member<'k> {
    part: usize,
    problem: Problem<'k>,
    /// The part whose target it writes: its own, or the one that it takes in after.
    writer: usize,
}

impl<'k> Fusion<'k> {
    /// `problems` has one for each part, or `None` where other launches surround a part's own.
    pub fn all(kernel: &'k Kernel, problems: &[Option<&Problem<'k>>]) -> Vec<Fusion<'k>> {
        let (mut all, mut start) = (Vec::new(), 0);
        // Rules and invariance speak of each product by itself.
        let is_scheduled = !kernel.schedule.rules.is_empty() || kernel.schedule.batch_invariant;
        while start < problems.len() && !is_scheduled {
            let members = neighbours(kernel, problems, start);
            let parts = start..start + members.len();
            start = parts.end.max(start + 1);
            let plain = Fusion { kernel, parts, members };
            let after = plain.with_parts_after();
            all.extend(after.as_ref().unwrap_or(&plain).with_part_before());
            all.extend(after);
            all.extend((plain.members.len() > 1).then_some(plain));
        }
        all.retain(Fusion::keeps_aliases_apart);
        all
    }

    fn general(&self, part: usize) -> Option<GeneralPart<'k>> {
        let Part { work: Work::General(general), target, .. } = self.kernel.parts.get(part)? else {
            return None;
        };
        Some(GeneralPart { kernel: self.kernel, general, target: *target })
    }

    /// The temporary that a part writes, if only `readers` read it.
    fn private(&self, part: usize, readers: Range<usize>) -> Option<ParamId> {
        let id = self.kernel.parts[part].target.param()?;
        let mut parts = self.kernel.parts.iter().enumerate();
        let is_private = parts.all(|(at, it)| it.reads().contains(&id) == readers.contains(&at));
        (is_private && id >= self.kernel.params.len()).then_some(id)
    }

    fn is_of_products(&self) -> bool {
        self.members.first().is_some_and(|it| self.general(it.part).is_none())
    }

    /// The same with the general parts that follow, while each is the one reader of another product.
    fn with_parts_after(&self) -> Option<Fusion<'k>> {
        let (mut members, mut end) = (self.members.clone(), self.parts.end);
        while let Some(fused) = self.general(end).filter(|_| self.is_of_products()) {
            let feeds = |part: usize| self.kernel.parts[end].depends_on(&self.kernel.parts[part]);
            let feeders = Vec::from_iter((self.parts.start..end).filter(|&part| feeds(part)));
            let member = members.iter_mut().find(|it| feeders == [it.part]);
            let is_private = |it: &&mut Member| self.private(it.part, end..end + 1).is_some();
            let Some(member) = member.filter(is_private) else { break };
            if fused.neighbourhood(member.problem.kernel).is_none() {
                break;
            }
            (member.problem.after, member.writer) = (Some(fused), end);
            end += 1;
        }
        (end > self.parts.end).then_some(Fusion { parts: self.parts.start..end, members, ..*self })
    }

    /// The same with the general part before, if that makes the rows of an operand of each product.
    fn with_part_before(&self) -> Option<Fusion<'k>> {
        let first = self.parts.start.checked_sub(1).filter(|_| self.is_of_products())?;
        let fused = self.general(first)?;
        let id = self.private(first, first + 1..first + 1 + self.members.len())?;
        let (all, General { index, rows, .. }) = (&self.kernel.all_dims, fused.general);
        let outer = all.set_of(self.kernel.tensor(id).dims.split_last()?.1);
        let take_in = |member: &Member<'k>| Member {
            problem: Problem { before: Some(fused), ..member.problem.clone() },
            ..*member
        };
        let members = self.members.iter().map(take_in).collect();
        (index.is_none() && rows.is_none_or(|rows| rows == outer)).then_some(Fusion {
            parts: first..self.parts.end,
            members,
            ..*self
        })
    }

    /// Only the last part may read what can be the result's own buffer while that is written.
    fn keeps_aliases_apart(&self) -> bool {
        let (kernel, Range { start, end }) = (self.kernel, self.parts.clone());
        let mut reads = kernel.parts[start..end - 1].iter().flat_map(Part::reads);
        end < kernel.parts.len() || !reads.any(|id| kernel.may_alias_result(id))
    }

    /// One for each name that a family of these numbers offers to every member.
    pub fn candidates(&'k self, offering: Range<usize>) -> Vec<Candidate<'k>> {
        let offers = |member: &'k Member<'k>| match self.general(member.part) {
            Some(_) if !offering.contains(&(FAMILY_COUNT - 1)) => Vec::new(),
            Some(fused) => general::fused(&member.problem, fused),
            None => {
                let families = FAMILIES[offering.clone()].iter();
                families.flat_map(|family| family.fused(&member.problem)).collect()
            }
        };
        let mut others = Vec::from_iter(self.members.iter().map(offers));
        let firsts = others.remove(0);
        let candidate = |first: Candidate<'k>| {
            let Range { start, end } = self.parts;
            let name = format!("p{}-{end}.{}", start + 1, first.name);
            let twins = others.iter_mut().map(|own| {
                own.iter().position(|it| it.name == first.name).map(|at| own.remove(at))
            });
            let twins = twins.collect::<Option<Vec<_>>>()?;
            Some(Candidate::new(name, move || {
                let variants = [first].into_iter().chain(twins).map(|it| (it.lower)());
                let variants: Vec<Variant> = variants.collect::<Result<_, _>>()?;
                let block = |it: &Variant| {
                    Vec::from_iter(it.steps.iter().map(|it| (it.threads, it.cluster)))
                };
                match variants.iter().all(|it| block(it) == [(variants[0].steps[0].threads, 1)]) {
                    true => Ok(self.join(variants)),
                    false => Err(Error::Internal("unlike blocks would share a launch".into())),
                }
            }))
        };
        firsts.into_iter().filter_map(candidate).collect()
    }

    /// Each member's SMs, in proportion to its work. General parts do not size their grids by them.
    fn shares(&self, variants: &[Variant]) -> Vec<Formula> {
        if !self.is_of_products() {
            return vec![sm_count(); variants.len()];
        }
        // Its units of weights, and the work of one. A row of activations takes about as long as
        // reading an eighth of a bit.
        let measure = |(member, variant): (&Member, &Variant)| {
            let (problem, rows) = (member.problem.with_weights_second(), variant.geometry.tile[0]);
            let per_weight = problem.dots.iter().map(|[_, it]| it.eighths_of_bits() + rows);
            (problem.n().ceil_div(UNIT_ROWS), problem.k() * per_weight.sum::<u32>())
        };
        let all = Vec::from_iter(self.members.iter().zip(variants).map(measure));
        let total = all.iter().fold(Formula::Const(0), |sum, (units, work)| sum + units * work);
        // An SM of the first member takes whole units, and the others' take no longer.
        let longest = total.ceil_div(sm_count() * &all[0].1) * &all[0].1;
        let share = |(units, work): &(Formula, Formula)| {
            let fair = (sm_count() * units * work / &total).max(1);
            units.ceil_div((&longest / work).max(1)).min(&fair + &fair / 8).max(1)
        };
        let later = Vec::from_iter(all[1..].iter().map(share));
        let first = later.iter().fold(sm_count(), |left, share| left - share);
        [first.max(1)].into_iter().chain(later).collect()
    }

    fn join(&self, variants: Vec<Variant>) -> Variant {
        let (kernel, shares) = (self.kernel, self.shares(&variants));
        let mut workspace = Formula::Const(0);
        let place = |((member, mut variant), share): ((&Member, Variant), Formula)| {
            let earlier = (&workspace - COUNTER_BYTES).max(0);
            variant.rewrite(|formula| {
                let is_of_device = |input| matches!(input, Input::Processors | Input::Bandwidth);
                let is_shared = self.members.len() > 1 && formula.reads(&is_of_device);
                let own =
                    if is_shared { share.apply(Operator::Share, formula) } else { formula.clone() };
                own.substitute(&|input| (input == EARLIER_SCRATCH).then(|| earlier.clone()))
            });
            workspace = variant.workspace.clone();
            Placement { kernel, part: member.writer }.variant(variant)
        };
        let placed = Vec::from_iter(self.members.iter().zip(variants).zip(shares).map(place));
        let is_busy = kernel.parts[self.parts.clone()].iter().map(|part| {
            let output = kernel.output(part.target);
            let holds = elements(&kernel.all_dims, &output.dims).at_least(1);
            Check { holds, text: format!("{} has elements", output.name) }
        });
        let each = || placed.iter();
        Variant {
            when: each().fold(Formula::TRUE, |all, it| all * &it.when),
            needs: distinct(is_busy.chain(each().flat_map(|it| it.needs.clone()))),
            features: each().flat_map(|it| it.features.clone()).collect(),
            cost: each().fold(Formula::Const(0), |most, it| most.max(&it.cost)),
            workspace: placed[placed.len() - 1].workspace.clone(),
            steps: vec![side_by_side(&Vec::from_iter(each().map(|it| &it.steps[0])))],
            part: self.parts.start as u32,
            later_parts: self.parts.len() as u32 - 1,
            ..placed[0].clone()
        }
    }
}

/// The parts from `start` on that are of one kind, and do not depend on each other.
fn neighbours<'k>(
    kernel: &Kernel,
    problems: &[Option<&Problem<'k>>],
    start: usize,
) -> Vec<Member<'k>> {
    let member = |part: usize| {
        let (own, problem) = (&kernel.parts[part], problems[part]?);
        let is_alike = own.product().is_some() == kernel.parts[start].product().is_some();
        let is_free = kernel.parts[start..part].iter().all(|earlier| !own.depends_on(earlier));
        let is_single = own.product().is_none() || problem.batches.is_empty();
        let (position, bytes) = ((part - start) as u32, COUNTER_BYTES / MOST_MEMBERS as u32);
        let counters = position * bytes..(position + 1) * bytes;
        let reserved = (position > 0).then_some(EARLIER_SCRATCH.into());
        let problem = Problem { counters, reserved, ..problem.clone() };
        (is_alike && is_free && is_single).then_some(Member { part, problem, writer: part })
    };
    (start..problems.len()).take(MOST_MEMBERS).map_while(member).collect()
}

fn side_by_side(steps: &[&Step]) -> Step {
    if let [only] = steps {
        return (*only).clone();
    }
    let blocks = steps.iter().fold(Formula::Const(0), |sum, step| sum + &step.blocks);
    let (mut args, mut params) = (vec![Arg::U32(blocks.clone())], vec![steps[0].program.params[0]]);
    let mut position = |(arg, &param): (&Arg, &Param)| {
        let at = args.iter().position(|known| known == arg).unwrap_or(args.len());
        if at == args.len() {
            args.push(arg.clone());
            params.push(param);
        } else if param == (Param::Buffer { writable: true }) {
            params[at] = param;
        }
        at as u32
    };
    let members = Vec::from_iter(steps.iter().map(|step| {
        (&step.program, step.args.iter().zip(&step.program.params).map(&mut position).collect())
    }));
    let program = gemmc_ir::side_by_side(params, &members);
    let (shared_bytes, overlaps) = (program.shared_bytes, steps.iter().all(|step| step.overlaps));
    Step { program, blocks, shared_bytes, overlaps, args, leaves: String::new(), ..*steps[0] }
}
