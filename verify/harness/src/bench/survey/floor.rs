//! The least time that a card could take for a product.

use crate::Result;
use crate::bench::probe::Probe;
use crate::bench::{Clock, Method};
use crate::subject::{NamedDevice, is_emulated};
use gemmc_codegen::Arch;

/// What a launch costs beside its bytes and its arithmetic.
const LAUNCH_US: f64 = 1.0;

pub(in crate::bench) struct Floor {
    bytes_per_us: f64,
    flops_per_us: f64,
}

impl Floor {
    /// The probe gives the rate of memory, and the record of the card's own architecture that of the
    /// best tensor core instruction that the device's code has.
    pub fn of(named: &NamedDevice, clock: &Clock) -> Result<Floor> {
        let card = named.card()?;
        let bytes_per_us = match is_emulated(&card.device) {
            true => 1e3 * f64::from(card.arch()?.rates.memory_bytes),
            false => Probe::new(&card, &Method::STANDARD)?.bytes_per_us(clock)?,
        };
        let sms = card.device.info().processors;
        Ok(Floor { bytes_per_us, flops_per_us: flops_per_us(card.arch()?, named.arch()?, sms) })
    }

    pub fn us(&self, bytes: u64, flops: f64) -> f64 {
        LAUNCH_US + f64::max(bytes as f64 / self.bytes_per_us, flops / self.flops_per_us)
    }
}

/// Of `sms` SMs of the architecture `own`, in the instructions of `code`.
fn flops_per_us(own: &Arch, code: &Arch, sms: u32) -> f64 {
    let per_sm = match own.card.peak_tflops.iter().find(|(kind, _)| code.has_atom(*kind)) {
        Some(&(_, tflops)) => 1e6 * f64::from(tflops) / f64::from(own.card.sms),
        None => 2e3 * f64::from(own.rates.matrix_fmas),
    };
    per_sm * f64::from(sms)
}

#[test]
fn older_code_has_the_cards_rate_for_its_own_instructions() {
    use gemmc_codegen::arch::{SM_80, SM_90A};
    let us = |code, bytes, flops| {
        let flops_per_us = flops_per_us(&SM_90A, code, 132);
        Floor { bytes_per_us: 3.21e6, flops_per_us }.us(bytes, flops).round()
    };
    assert_eq!(us(&SM_90A, 321_000_000, 79e9 / 2.0), 101.0);
    assert_eq!(us(&SM_90A, 1000, 79e9), 101.0);
    assert_eq!(us(&SM_80, 1000, 49e9), 101.0);
}
