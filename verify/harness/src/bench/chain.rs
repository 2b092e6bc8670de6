//! All the weight products of one step of a model, chained in one recording.

use super::clock::Clock;
use super::method::Launch;
use super::method::Method;
use super::probe::Probe;
use super::{Job, prepare, require_memory};
use crate::subject::{NamedDevice, Subject, is_emulated};
use crate::{Error, Result, Sizes};
use gemmc_build::Observer;
use gemmc_runtime::Stream;
use serde::Serialize;
use std::fmt;

/// One launch of a chain: a kernel and its sizes.
pub type Link<'s> = (&'s Subject, Vec<u64>);

/// The time of a whole chain, in microseconds.
#[derive(Clone, Debug, Serialize)]
pub struct ChainTime {
    pub device: String,
    pub launches: usize,
    pub bytes: u64,
    pub us: f64,
    pub gbps: f64,
    pub isolated_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe_us: Option<f64>,
    pub parts: Vec<Part>,
}

/// The launches of a chain that have one kernel and one shape. Times are for one of them.
#[derive(Clone, Debug, Serialize)]
pub struct Part {
    pub kernel: String,
    pub dims: Sizes,
    pub variant: String,
    pub launches: u64,
    /// In a chain of nothing else.
    pub alone_us: f64,
    /// What the whole chain saves without it.
    pub added_us: f64,
}

/// Every launch has weights of its own, and reads its activations after the one before has ended.
pub fn time_chain(
    named: &NamedDevice,
    links: &[Link],
    observer: &dyn Observer,
) -> Result<ChainTime> {
    let (device, method) = (&named.device, Method::STANDARD.on(&named.device));
    // Like links share their activations, and take the copies of one weight in turn.
    let (mut jobs, mut counts) = (Vec::<Job>::new(), Vec::new());
    let mut order = Vec::new();
    for (subject, dims) in links {
        let known = jobs
            .iter()
            .position(|job| std::ptr::eq(job.subject, *subject) && job.cases[0] == *dims);
        let job = known.unwrap_or_else(|| {
            jobs.push(Job { subject, cases: vec![dims.clone()] });
            counts.push(0);
            jobs.len() - 1
        });
        order.push((job, counts[job]));
        counts[job] += 1;
    }
    let workloads: Vec<_> = prepare(&jobs)?.into_iter().flatten().collect();
    let bytes: u64 = order.iter().map(|&(job, _)| workloads[job].bytes).sum();
    let chains = method.copies(bytes).min(64);
    let each =
        || (0..jobs.len()).map(|job| (jobs[job].subject, &workloads[job], counts[job] * chains));
    require_memory(
        device,
        each().map(|(subject, workload, copies)| workload.memory(subject, copies)).sum(),
    )?;
    let staged = each().map(|(subject, workload, copies)| workload.stage(subject, copies, None));
    let staged = staged.collect::<Result<Vec<_>>>()?;

    let some = |stream: &Stream, turn: u64, takes: &dyn Fn(usize) -> bool| {
        order.iter().filter(|(job, _)| takes(*job)).try_for_each(|&(job, copy)| {
            staged[job].with_args(turn * counts[job] + copy, |args| {
                jobs[job].subject.kernel.launch(stream, args)
            })
        })
    };
    let chain = |stream: &Stream, turn| some(stream, turn, &|_| true);
    let estimate =
        crate::watchdog::watch(device, observer, "the chain", || method.estimate(device, &chain))?;
    let clock = Clock::new(named)?;
    let time =
        |estimate, launch: &Launch| clock.at_full(|| method.time(device, chains, estimate, launch));
    let us = time(estimate, &chain)?;
    let isolated_us = time(us, &|stream, turn| chain(&stream.without_overlap(), turn))?;
    let mut parts = Vec::new();
    for (job, ((subject, workload, _), staged)) in each().zip(&staged).enumerate() {
        let variant = subject.kernel.chooser().choose(&staged.dims[..])?;
        if let Some(mismatch) = workload.check(subject, variant, staged)? {
            return Err(Error::Input(format!(
                "`{}` gave a wrong result: {mismatch}",
                subject.model.name
            )));
        }
        let time = |is_alone| {
            let takes = |other| (other == job) == is_alone;
            time(us, &|stream, turn| some(stream, turn, &takes))
        };
        let without = if jobs.len() > 1 { time(false)? } else { 0.0 };
        parts.push(Part {
            kernel: subject.model.name.clone(),
            dims: Sizes::new(&subject.model.dims, &staged.dims),
            variant: subject.variant(variant).name.clone(),
            launches: counts[job],
            alone_us: time(true)? / counts[job] as f64,
            added_us: (us - without) / counts[job] as f64,
        });
    }
    drop(staged);
    let probe =
        (!is_emulated(device)).then(|| Probe::new(named, &method)?.time(&method, &clock, bytes));
    let (device, launches, gbps) =
        (device.info().name.clone(), links.len(), bytes as f64 / us / 1e3);
    let probe_us = probe.transpose()?;
    Ok(ChainTime { device, launches, bytes, us, gbps, isolated_us, probe_us, parts })
}

impl fmt::Display for ChainTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Part { kernel, dims, variant, launches, alone_us, added_us } in &self.parts {
            let times = format!("adds {added_us:7.2} us, alone {alone_us:7.2}");
            writeln!(f, "{launches:3} x {kernel} {dims:22} {times}  {variant}")?;
        }
        let ChainTime { launches, us, gbps, isolated_us, .. } = self;
        write!(
            f,
            "{launches} products, {:.0} MB: {us:.1} us, {gbps:.0} GB/s",
            self.bytes as f64 / 1e6
        )?;
        if let Some(probe) = self.probe_us {
            write!(f, ", {:.1}% of probe", 100.0 * probe / us)?;
        }
        write!(f, ", isolated {isolated_us:.1} us")
    }
}
