//! What a case's times are set beside.

use super::cublas::{Cublas, Gemm};
use super::probe::Probe;
use super::survey::{Case, Floor};
use super::{Clock, Measurement, Method, Options, Timer};
use crate::subject::{NamedDevice, is_emulated};
use crate::{Error, Result};
use gemmc_build::Observer;
use gemmc_runtime::Stream;

pub(super) struct Baselines<'b> {
    options: &'b Options,
    observer: &'b dyn Observer,
    probe: Option<Probe>,
    floor: Option<Floor>,
    /// What stands for another library's kernel, and its microseconds in a chain of its own.
    other: Option<(Probe, f64)>,
    /// `None` until it is first wanted, and then `Some(None)` if it does not open.
    cublas: Option<Option<Cublas>>,
}

impl<'b> Baselines<'b> {
    pub fn new(
        named: &NamedDevice,
        method: Method,
        clock: &Clock,
        options: &'b Options,
        observer: &'b dyn Observer,
    ) -> Result<Self> {
        let (device, mut probe, mut other) = (&named.device, None, None);
        let is_gpu = !is_emulated(device);
        if is_gpu && options.baselines {
            probe.insert(Probe::new(named, &method)?).bytes_per_us(clock)?;
        }
        let floor = options.is_survey.then(|| Floor::of(named, clock)).transpose()?;
        if is_gpu && options.after_other && named.arch()?.has.dependent_launch {
            let plain = Probe::plain(named)?;
            let launch = |stream: &Stream, _| plain.launch(stream);
            let us = method.time(device, 1, method.estimate(device, &launch)?, &launch)?;
            other = Some((plain, us));
        }
        Ok(Baselines { options, observer, probe, floor, other, cublas: None })
    }

    /// `measurements` come fastest first.
    pub fn add_to(&mut self, timer: &Timer, measurements: &mut [Measurement]) -> Result<()> {
        let Some(fastest) = measurements.first_mut() else { return Ok(()) };
        self.without_overlap(timer, fastest)?;
        let Timer { subject, workload, .. } = timer;
        if let Some(probe) = &mut self.probe {
            let probe_us = probe.time(&timer.method, timer.clock, workload.bytes)?;
            let cublas = timer.rested(fastest.us, || self.cublas(timer));
            for measurement in &mut *measurements {
                measurement.probe_us = Some(probe_us);
                measurement.cublas_us = cublas.filter(|time| time.1).map(|time| time.0);
                measurement.cublas_f16_us = cublas.filter(|time| !time.1).map(|time| time.0);
            }
        }
        let Some(floor) = &self.floor else { return Ok(()) };
        let case = Case::all_for(&subject.model).find(|case| {
            case.product.dims_for(&subject.model).as_ref() == Some(&timer.staged.dims)
        });
        for measurement in measurements {
            measurement.floor_us = Some(floor.us(workload.bytes, workload.flops));
            measurement.layer = case.map(|case| case.layer.clone());
            measurement.llama_cpp_us = case.and_then(|case| case.llama_cpp_us(&measurement.device));
        }
        Ok(())
    }

    /// Adds the times of a launch that cannot start early.
    fn without_overlap(&self, timer: &Timer, measurement: &mut Measurement) -> Result<()> {
        let Measurement { index, us, .. } = *measurement;
        let overlaps = timer.subject.variant(index).steps.iter().any(|step| step.overlaps);
        let launch = |stream: &Stream, turn| {
            let kernel = &timer.subject.kernel;
            timer.staged.with_args(turn, |args| kernel.launch_variant(index, stream, args))
        };
        if self.probe.is_some() {
            let isolated = |stream: &Stream, turn| launch(&stream.without_overlap(), turn);
            measurement.isolated_us = Some(if overlaps { timer.time(us, &isolated)? } else { us });
        }
        if let Some((other, other_us)) = &self.other {
            let pair =
                |stream: &Stream, turn| other.launch(stream).and_then(|()| launch(stream, turn));
            let added = timer.time(us + other_us, &pair)? - other_us;
            measurement.after_other_us = Some(added.max(1e-3));
        }
        Ok(())
    }

    /// Its time, and whether it did the kernel's own product.
    fn cublas(&mut self, timer: &Timer) -> Option<(f64, bool)> {
        let (gemm, is_own) = Gemm::like(&timer.subject.model, &timer.staged.dims)?;
        if timer.device().info().kind != "cuda" || !(is_own || self.options.dense_stand_in) {
            return None;
        }
        let warn = |error: Error| self.observer.warning(&format!("cuBLASLt is not timed: {error}"));
        let cublas =
            self.cublas.get_or_insert_with(|| Cublas::open(timer.device()).map_err(warn).ok());
        Some((cublas.as_mut()?.time(&timer.method, gemm).map_err(warn).ok()?, is_own))
    }
}
