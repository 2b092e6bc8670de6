//! AMD's architectures. Rates are those of the card's data sheet, and none was measured.

use crate::{
    Arch, Atom, AtomKind, Capabilities, MatrixUnit, Rates, Rounding, SM_75, Target, Tuning,
    records::{I8, card},
};
use gemmc_element::Elem::{self, BF16, E4M3, F16, F32};

/// What only an AMD architecture has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amd {
    /// What LLVM compiles for. The code of a generic one is right on every chip of its family:
    /// <https://llvm.org/docs/AMDGPUUsage.html#amdgpu-generic-processor-table>.
    pub processor: &'static str,
    /// Each chip that the record serves, as HIP names it, with its `EF_AMDGPU_MACH`.
    pub chips: &'static [(&'static str, u8)],
    /// Those that a SIMD has for each lane, among all its waves.
    pub vector_registers: u32,
}

const fn amd(
    processor: &'static str,
    vector_registers: u32,
    chips: &'static [(&'static str, u8)],
) -> Option<Amd> {
    Some(Amd { processor, chips, vector_registers })
}

/// From GB/s, of which nine tenths can be read, the boost clock, and an SM's lanes and 16-bit
/// multiply-adds in one clock.
const fn published(bandwidth: u32, mhz: u32, [lanes, fmas]: [u32; 2]) -> Rates {
    Rates {
        memory_bytes: bandwidth * 9 / 10,
        lane_instructions: lanes * mhz / 1000,
        matrix_fmas: fmas * mhz / 1000,
    }
}

const RDNA3_CLOCK: [u32; 2] = [128, 512];
const RDNA4_CLOCK: [u32; 2] = [128, 1024];

const fn wmma(unit: MatrixUnit, elem: Elem) -> Atom {
    Atom::new(AtomKind::Mma(unit), elem, [16; 3], 32)
}

const fn mfma(elem: Elem, k: u32) -> Atom {
    Atom::new(AtomKind::Mma(MatrixUnit::Cdna3), elem, [16, 16, k], 64)
}

/// RDNA 2, which has no matrix unit.
pub const GFX1030: Arch = Arch {
    name: "gfx1030",
    target: Target::Amdgpu,
    amd: amd(
        "gfx10-3-generic",
        1024,
        &[
            ("gfx1030", 0x36),
            ("gfx1031", 0x37),
            ("gfx1032", 0x38),
            ("gfx1033", 0x39),
            ("gfx1034", 0x3e),
            ("gfx1035", 0x3d),
            ("gfx1036", 0x45),
        ],
    ),
    has: Capabilities { dot2: true, ..SM_75.has },
    atoms: &[],
    rounding: Rounding::Nearest,
    tuning: Tuning {
        sm_shared_bytes: 128 * 1024,
        stages: [2, 2],
        deep_groups: true,
        large_fma_bytes: None,
        direct_gemv: true,
        few_rows_in_tiles: true,
        copies_constants: false,
        ..SM_75.tuning
    },
    card: card("RX 6900 XT", 40),
    rates: published(512, 2250, [128, 256]),
    ..SM_75
};

pub const GFX1100: Arch = Arch {
    name: "gfx1100",
    amd: amd("gfx11-generic", 1536, &[("gfx1100", 0x41)]),
    atoms: &[
        wmma(MatrixUnit::Rdna3, I8),
        wmma(MatrixUnit::Rdna3, F16),
        wmma(MatrixUnit::Rdna3, BF16),
    ],
    rounding: Rounding::Rdna3,
    card: card("RX 7900 XTX", 48),
    rates: published(960, 2500, RDNA3_CLOCK),
    ..GFX1030
};

pub const GFX1101: Arch = Arch {
    name: "gfx1101",
    extends: Some(GFX1100.name),
    amd: amd("gfx11-generic", 1536, &[("gfx1101", 0x46)]),
    card: card("RX 7800 XT", 30),
    rates: published(624, 2430, RDNA3_CLOCK),
    ..GFX1100
};

pub const GFX1102: Arch = Arch {
    name: "gfx1102",
    amd: amd("gfx11-generic", 1024, &[("gfx1102", 0x47)]),
    card: card("RX 7600", 16),
    rates: published(288, 2655, RDNA3_CLOCK),
    ..GFX1101
};

/// The integrated GPUs that have two channels of memory.
pub const GFX1150: Arch = Arch {
    name: "gfx1150",
    amd: amd(
        "gfx11-generic",
        1024,
        &[("gfx1150", 0x43), ("gfx1103", 0x44), ("gfx1152", 0x55), ("gfx1153", 0x58)],
    ),
    card: card("Radeon 890M", 8),
    rates: published(128, 2900, RDNA3_CLOCK),
    ..GFX1101
};

pub const GFX1151: Arch = Arch {
    name: "gfx1151",
    amd: amd("gfx11-generic", 1536, &[("gfx1151", 0x4a)]),
    card: card("Radeon 8060S", 20),
    rates: published(256, 2900, RDNA3_CLOCK),
    ..GFX1101
};

pub const GFX1201: Arch = Arch {
    name: "gfx1201",
    amd: amd("gfx12-generic", 1536, &[("gfx1201", 0x4e)]),
    has: Capabilities { fp8_conversion: true, ..GFX1030.has },
    atoms: &[
        wmma(MatrixUnit::Rdna4, E4M3),
        wmma(MatrixUnit::Rdna4, I8),
        wmma(MatrixUnit::Rdna4, F16),
        wmma(MatrixUnit::Rdna4, BF16),
    ],
    card: card("RX 9070 XT", 32),
    rates: published(640, 2970, RDNA4_CLOCK),
    ..GFX1030
};

pub const GFX1200: Arch = Arch {
    name: "gfx1200",
    extends: Some(GFX1201.name),
    amd: amd("gfx12-generic", 1536, &[("gfx1200", 0x48)]),
    card: card("RX 9060 XT", 16),
    rates: published(320, 3130, RDNA4_CLOCK),
    ..GFX1201
};

/// Its fp8 is another kind, with a different bias and NaN.
pub const GFX942: Arch = Arch {
    name: "gfx942",
    amd: amd("gfx942", 512, &[("gfx942", 0x4c)]),
    subgroup_size: Some(64),
    atoms: &[mfma(I8, 32), mfma(F16, 16), mfma(BF16, 16), mfma(F32, 4)],
    tuning: Tuning { sm_shared_bytes: 64 * 1024, ..GFX1030.tuning },
    card: card("MI300X", 304),
    rates: published(5300, 2100, [64, 1024]),
    ..GFX1030
};

/// Its `f16` MFMA and `v_dot2` flush subnormals, among which small weights lie, so both are left out:
/// <https://pytorch.org/docs/stable/notes/numerical_accuracy.html#fp16-on-mi200>.
pub const GFX90A: Arch = Arch {
    name: "gfx90a",
    amd: amd("gfx90a", 512, &[("gfx90a", 0x3f)]),
    has: Capabilities { dot2: false, ..GFX942.has },
    atoms: &[mfma(I8, 16), mfma(BF16, 16), mfma(F32, 4)],
    card: card("MI210", 104),
    rates: published(1638, 1700, [64, 512]),
    ..GFX942
};

/// Its fp8 is OCP's, as the language's is. The shallow `f16` atom serves groups of 16 codes.
pub const GFX950: Arch = Arch {
    name: "gfx950",
    amd: amd("gfx950", 512, &[("gfx950", 0x4f)]),
    max_shared_bytes: 160 * 1024,
    has: Capabilities { fp8_conversion: true, ..GFX942.has },
    atoms: &[
        mfma(E4M3, 32),
        mfma(I8, 32),
        mfma(F16, 32),
        mfma(F16, 16),
        mfma(BF16, 32),
        mfma(F32, 4),
    ],
    tuning: Tuning { sm_shared_bytes: 160 * 1024, ..GFX942.tuning },
    card: card("MI355X", 256),
    rates: published(8000, 2400, [64, 2048]),
    ..GFX942
};

impl Arch {
    /// What its code is compiled for. Architectures that have the same one get the same programs.
    pub fn processor(&self) -> &'static str {
        self.amd.map_or(self.name, |amd| amd.processor)
    }

    /// Whether it has the programs of the architecture that it extends, and only its own costs.
    pub fn shares_code(&self) -> bool {
        self.extends.and_then(Arch::named).is_some_and(|it| it.processor() == self.processor())
    }

    /// The `EF_AMDGPU_MACH` of one of AMD's chips, and the architectures that it can run, its own first.
    pub fn for_chip(name: &str) -> Option<(u8, Vec<&'static Arch>)> {
        let (own, machine) = Arch::ALL.into_iter().find_map(|arch| {
            Some((arch, arch.amd?.chips.iter().find(|(chip, _)| *chip == name)?.1))
        })?;
        let is_kin = |arch: &&Arch| *arch != own && arch.processor() == own.processor();
        Some((machine, [own].into_iter().chain(Arch::ALL.into_iter().filter(is_kin)).collect()))
    }
}

#[test]
fn a_chip_takes_its_own_record_and_then_those_with_the_same_code() {
    let names = |chip| Vec::from_iter(Arch::for_chip(chip).unwrap().1.iter().map(|it| it.name));
    assert_eq!(names("gfx1103"), ["gfx1150", "gfx1100", "gfx1101", "gfx1102", "gfx1151"]);
    assert_eq!(names("gfx1200"), ["gfx1200", "gfx1201"]);
    assert_eq!(names("gfx950"), ["gfx950"]);
    assert!(Arch::for_chip("gfx906").is_none());
}

/// Programs are emitted and tested once for each processor.
#[test]
fn records_of_one_processor_differ_in_nothing_that_shapes_code() {
    for arch in Arch::ALL.into_iter().filter(|arch| arch.shares_code()) {
        let first = Arch::named(arch.extends.unwrap()).unwrap();
        let Arch { name, extends, amd, card, rates, .. } = *first;
        let cards = arch.cards.clone();
        assert_eq!(*first, Arch { name, extends, amd, card, rates, cards, ..*arch });
    }
    let own = Arch::ALL.into_iter().filter(|arch| !arch.shares_code());
    let processors = Vec::from_iter(own.map(Arch::processor));
    assert_eq!(std::collections::BTreeSet::from_iter(&processors).len(), processors.len());
}
