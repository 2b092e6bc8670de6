//! Why a family does not serve a kernel, and whether that leaves the kernel slow.

pub(crate) mod objections;

use crate::lower::problem::Problem;
use crate::plan::{FAMILIES, Space, candidates};
use crate::repack::Gather;
use crate::tile::mma::block::method::BlockFeed;
use crate::{Arch, Error, Options};
use gemmc_dsl::model::{Precision, Product, Unit};
use gemmc_element::Elem;
use std::ops::Range;

/// What a family is for.
pub(crate) struct Profile {
    /// As in its variants' geometry.
    pub name: &'static str,
    pub rows: Rows,
    /// The tensor core that it is built on, and whether an architecture has that.
    pub hardware: Option<(&'static str, HasHardware)>,
}

type HasHardware = fn(&Arch) -> bool;

impl Profile {
    fn lacking(&self, arch: &Arch) -> Option<&'static str> {
        self.hardware.filter(|(_, has)| !has(arch)).map(|(name, _)| name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rows {
    Few,
    Many,
    Any,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    pub why: String,
    /// What to change.
    pub help: Option<String>,
}

impl Reason {
    pub(crate) fn new(why: impl Into<String>) -> Reason {
        Reason { why: why.into(), help: None }
    }

    fn help(self, help: impl Into<String>) -> Reason {
        Reason { help: Some(help.into()), ..self }
    }
}

/// The families that offer `kernel` none of their own variants on `arch`, by name. Those that the
/// caller knows to be present are not asked.
pub fn absent_families(
    kernel: &Product,
    arch: &Arch,
    is_present: &dyn Fn(&str) -> bool,
) -> Result<Vec<(&'static str, Reason)>, Error> {
    let mut absent = Vec::new();
    for (number, family) in FAMILIES.iter().enumerate() {
        let name = family.profile().name;
        if !is_present(name) {
            absent.extend(absence(kernel, arch, number)?.map(|reason| (name, reason)));
        }
    }
    Ok(absent)
}

fn absence(kernel: &Product, arch: &Arch, number: usize) -> Result<Option<Reason>, Error> {
    let family = FAMILIES[number];
    if let Some(hardware) = family.profile().lacking(arch) {
        return Ok(Some(Reason::new(format!("it needs {hardware}, which {} lacks", arch.name))));
    }
    let problem = &problem(kernel, arch);
    if family.own(problem, Space::Default).is_empty() {
        let unfit = || Reason::new("none of its tiles fits these operands");
        return Ok(Some(family.objection(problem).unwrap_or_else(unfit)));
    }
    let is_left_out = kernel.schedule.batch_invariant
        && offered(kernel, arch, number..number + 1)? == offered(kernel, arch, 0..0)?;
    Ok(is_left_out.then(|| {
        Reason::new("`batch_invariant` fixes the order of its sums")
            .help("leave that out, unless a row's bits must not depend on the other rows")
    }))
}

fn problem<'k>(kernel: &'k Product, arch: &'k Arch) -> Problem<'k> {
    let mut problem = Problem::new(kernel, arch);
    Gather::prepare(&mut problem);
    problem
}

/// How many variants the schedule and these families give. None is lowered.
fn offered(kernel: &Product, arch: &Arch, families: Range<usize>) -> Result<usize, Error> {
    Ok(candidates(&problem(kernel, arch), &Options::default(), families)?.len())
}

/// What `kernel` gets on none of `archs`, such as `tensor core`, and why. It is nothing if the
/// schedule allows slowness, or chooses a unit for every launch.
pub fn missed(kernel: &Product, archs: &[&Arch]) -> Result<Vec<(&'static str, Reason)>, Error> {
    let is_chosen = kernel.schedule.rules.iter().any(|rule| {
        let names_units = rule.variants.iter().all(|knobs| knobs.unit.is_some());
        rule.on.is_none() && rule.when.is_none() && names_units
    });
    if kernel.schedule.allow_slow || is_chosen {
        return Ok(Vec::new());
    }
    if let Some(reason) = without_tensor_core(kernel, archs)? {
        let what = match on_tensor_cores(kernel, archs, Rows::Few)? {
            true => "tensor core for many rows",
            false => "tensor core",
        };
        return Ok(vec![(what, reason)]);
    }
    let [few, many] = [Rows::Few, Rows::Many].map(|rows| without_fastest(kernel, archs, rows));
    Ok(match (few?, many?) {
        (Some(few), Some(many)) if few == many => vec![("fast variant", few)],
        (few, many) => {
            let few = few.map(|reason| ("fast variant for few rows", reason));
            few.into_iter().chain(many.map(|it| ("fast variant for many rows", it))).collect()
        }
    })
}

/// Whether a family for such rows that is built on a tensor core serves on any of `archs`.
fn on_tensor_cores(kernel: &Product, archs: &[&Arch], rows: Rows) -> Result<bool, Error> {
    for (number, family) in FAMILIES.iter().enumerate() {
        let profile = family.profile();
        for arch in archs.iter().filter(|_| profile.rows == rows && profile.hardware.is_some()) {
            if absence(kernel, arch, number)?.is_none() {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn without_tensor_core(kernel: &Product, archs: &[&Arch]) -> Result<Option<Reason>, Error> {
    let mut reason = None;
    // An atom of `f32` takes every kernel, and is little faster than `fma`.
    let counts =
        |arch: &&&Arch| !arch.atoms.is_empty() && arch.atoms.iter().all(|it| it.elem != Elem::F32);
    for arch in archs.iter().filter(counts) {
        let problem = &problem(kernel, arch);
        if has_vector(problem)
            || BlockFeed::all(problem).iter().any(|it| it.atom.unit() == Unit::Matrix)
        {
            return Ok(None);
        }
        if on_tensor_cores(kernel, &[arch], Rows::Many)? {
            return Ok(None);
        }
        reason = reason.or_else(|| objections::true_f32(problem)).or_else(|| {
            Some(match problem.common_precision() {
                Some(Precision::Cast(elem) | Precision::Half(elem)) => {
                    Reason::new(format!("none multiplies `{elem}`"))
                        .help("cast an operand `as f16`, if its values fit")
                }
                _ => Reason::new("none multiplies the codes of its operands exactly")
                    .help("cast an operand `as f16`, in place of any `quantize`"),
            })
        });
    }
    Ok(reason)
}

/// Why the first family for such rows that any of `archs` could run serves on none of them.
fn without_fastest(kernel: &Product, archs: &[&Arch], rows: Rows) -> Result<Option<Reason>, Error> {
    let matters = |arch: &Arch| {
        let problem = Problem::new(kernel, arch);
        match rows {
            // Dense weights stream well enough through any family.
            Rows::Few => problem.dots.iter().flatten().any(|it| it.dense_elem().is_none()),
            // Where devices differ, such families serve only one vendor's.
            _ => !has_vector(&problem) && !arch.has.optional_features,
        }
    };
    for (number, family) in FAMILIES.iter().enumerate() {
        let (profile, mut reason) = (family.profile(), None);
        let is_able = |arch: &&&Arch| profile.rows == rows && profile.lacking(arch).is_none();
        for arch in archs.iter().filter(is_able).filter(|arch| matters(arch)) {
            let Some(found) = absence(kernel, arch, number)? else { return Ok(None) };
            reason = reason.or(Some(found));
        }
        if reason.is_some() {
            return Ok(reason);
        }
    }
    Ok(None)
}

/// Memory bounds such a product, whatever multiplies it.
fn has_vector(problem: &Problem) -> bool {
    let is_routed = problem.dots.iter().flatten().any(|source| source.ids.is_some());
    !is_routed && (problem.rows.is_empty() || problem.columns.is_empty())
}
