//! The card that `explain` reasons about: a GPU that is here, or a model of one that is not.

use gemmc_bundle::{Build, Feature};
use gemmc_codegen::Arch;
use gemmc_harness::{NamedDevice, Result, is_emulated};
use gemmc_runtime::{DeviceInfo, Limits};

pub struct Card {
    /// As `--device` takes it.
    pub name: String,
    pub arch: &'static Arch,
    pub is_model: bool,
    info: DeviceInfo,
}

impl Card {
    /// An architecture stands for its typical card, and so does whatever emulates it.
    pub fn open(name: &str) -> Result<Vec<Card>> {
        if let Some(arch) = Arch::named(name) {
            return Ok(vec![Card::model(name, &simulator(arch)?)?]);
        }
        match NamedDevice::open_each_arch(name) {
            Ok(devices) => devices.iter().map(Card::of).collect(),
            Err(error) => match arch_on_gpu(name) {
                Some(arch) => Ok(vec![Card::model(name, &simulator(arch)?)?]),
                None => Err(error),
            },
        }
    }

    fn of(named: &NamedDevice) -> Result<Card> {
        if is_emulated(&named.device) {
            return Card::model(&named.name, named);
        }
        let info = named.device.info().clone();
        Ok(Card { name: named.name.clone(), arch: named.arch()?, is_model: false, info })
    }

    fn model(name: &str, emulator: &NamedDevice) -> Result<Card> {
        let (arch, own) = (emulator.arch()?, emulator.device.info());
        let (threads, shared_bytes) = (arch.max_threads, arch.max_shared_bytes);
        let limits = Limits { threads, shared_bytes, ..own.limits };
        let info = DeviceInfo { processors: arch.card.sms, limits, ..own.clone() };
        Ok(Card { name: name.into(), arch, is_model: true, info })
    }

    /// A model has every feature that `build` uses, but only its fastest atom's subgroups.
    pub fn info_for(&self, build: &Build) -> DeviceInfo {
        let lanes = self.arch.atoms.first().map(|atom| atom.lanes);
        let has = |it: &&Feature| !matches!(it, Feature::SubgroupSize(n) if Some(*n) != lanes);
        let used = build.variants.iter().flat_map(|variant| &variant.features).filter(has);
        let features = self.info.features.clone().or_else(|| Some(used.cloned().collect()));
        DeviceInfo { features, ..self.info.clone() }
    }
}

fn simulator(arch: &Arch) -> Result<NamedDevice> {
    NamedDevice::open(&format!("sim:{}", arch.name))
}

/// The architecture in a name such as `cuda:sm_89`, if that kind of GPU can have it.
fn arch_on_gpu(name: &str) -> Option<&'static Arch> {
    let (kind, arch) = name.split_once(':')?;
    gemmc_build::architectures(&[kind]).ok()?.into_iter().find(|known| known.name == arch)
}
