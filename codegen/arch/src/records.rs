//! Every architecture but AMD's. To add one, write its record and put it in [`Arch::ALL`].

use crate::amd::*;
use crate::{
    Arch, Atom, AtomKind, Capabilities, Card, MatrixUnit, Rates, Rounding, Target, Tuning,
};
use gemmc_element::Elem::{self, BF16, E2M1, E4M3, E8M0, F16, F32, TF32};

impl Arch {
    pub const ALL: [&'static Arch; 20] = [
        &SM_75, &SM_80, &SM_86, &SM_89, &SM_90A, &SM_100, &SM_120, &GFX1030, &GFX1100, &GFX1101,
        &GFX1102, &GFX1150, &GFX1151, &GFX1200, &GFX1201, &GFX90A, &GFX942, &GFX950, &VULKAN,
        &METAL,
    ];

    /// The one that the simulator runs, given the choice.
    pub const SIMULATED: &'static Arch = &SM_80;

    pub fn named(name: &str) -> Option<&'static Arch> {
        Arch::ALL.into_iter().find(|arch| arch.name == name)
    }

    /// Those that a card of this compute capability, times ten, can run: its own first, then the
    /// older ones, then the newer.
    pub fn for_card(capability: u32) -> Vec<&'static Arch> {
        let runs = |arch: &&Arch| arch.target == Target::Ptx && arch.cards.contains(&capability);
        let mut archs = Vec::from_iter(Arch::ALL.into_iter().filter(runs));
        archs.sort_by_key(|arch| {
            (arch.capability > capability, arch.capability.abs_diff(capability))
        });
        archs
    }

    /// The architectures of the cards that can run its code, oldest first.
    pub fn runs_on(&self) -> impl Iterator<Item = &'static Arch> {
        let all = Arch::ALL.into_iter().filter(|arch| arch.target == Target::Ptx);
        all.filter(|arch| arch.target == self.target && self.cards.contains(&arch.capability))
    }

    /// Whether a rule that is `on` this name applies.
    pub fn is_covered_by(&self, name: &str) -> bool {
        self.extends == Some(name) || Arch::matching(name).contains(&self)
    }

    /// The architectures that `name` stands for: itself, or all of a target's.
    pub fn matching(name: &str) -> Vec<&'static Arch> {
        let matches = |arch: &&Arch| arch.name == name || arch.target.name() == name;
        Arch::ALL.into_iter().filter(matches).collect()
    }
}

pub(crate) const I8: Elem = Elem::Int(8);

const fn mma_sync(elem: Elem, shape: [u32; 3]) -> Atom {
    Atom::new(AtomKind::Mma(MatrixUnit::Nvidia), elem, shape, 32)
}

const fn block_scaled(elem: Elem, k: u32, scale: Elem, group: u8) -> Atom {
    Atom::new(AtomKind::Mma(MatrixUnit::BlockScaled { scale, group }), elem, [16, 8, k], 32)
}

const fn wgmma(elem: Elem, k: u32) -> Atom {
    Atom::new(AtomKind::Wgmma, elem, [64, 8, k], 128)
}

const fn cooperative(elem: Elem, shape: [u32; 3], lanes: u32) -> Atom {
    Atom::new(AtomKind::Cooperative, elem, shape, lanes)
}

pub(crate) const fn card(name: &'static str, sms: u32) -> Card {
    Card { name, sms, peak_tflops: &[] }
}

pub const SM_75: Arch = Arch {
    name: "sm_75",
    target: Target::Ptx,
    capability: 75,
    extends: None,
    amd: None,
    cards: 75..=u32::MAX,
    subgroup_size: Some(32),
    max_threads: 1024,
    guaranteed_threads: 1024,
    guaranteed_buffers: None,
    max_shared_bytes: 64 * 1024,
    guaranteed_shared_bytes: 32 * 1024,
    narrow_addresses: false,
    has: Capabilities {
        async_copy: false,
        bulk_copy: false,
        clusters: false,
        register_trading: false,
        dependent_launch: false,
        device_fence: true,
        bf16: false,
        bf16_add: false,
        fp8_conversion: false,
        byte_permute: true,
        funnel_shift: true,
        short_loads: true,
        exact_division: true,
        dot4: true,
        dot2: false,
        optional_bf16: false,
        optional_features: false,
    },
    atoms: &[mma_sync(I8, [8, 8, 16]), mma_sync(F16, [16, 8, 8])],
    rounding: Rounding::Ampere,
    tuning: Tuning {
        prices: &[],
        step_prices: &[],
        caps_shared_memory: false,
        gemv_shared_bytes: None,
        sm_shared_bytes: 96 * 1024,
        stages: [1, 2],
        deep_groups: false,
        large_tiles: true,
        large_fma_bytes: Some(32),
        stages_records: true,
        direct_gemv: false,
        few_rows_in_tiles: false,
        small_tiles: false,
        quantizes_in_teams: false,
        copies_constants: true,
        checks_bounds: false,
        serial_constants: false,
        serial_steps: false,
    },
    card: card("T4", 40),
    rates: Rates { memory_bytes: 300, lane_instructions: 100, matrix_fmas: 600 },
};

/// NVIDIA's since Ampere. The first is only for streams that `cp.async` fills, which hides less than bulk copies do.
const PRICES: &[(&str, [u32; 4])] = &[
    ("stream", [1000, 1000, 580, 1000]),
    ("gemv", [1000, 780, 260, 930]),
    ("tiled", [1120, 880, 190, 870]),
];

/// The A100. Later cards run it too, so only what needs more takes over 99 KB of shared memory.
pub const SM_80: Arch = Arch {
    name: "sm_80",
    capability: 80,
    cards: 80..=u32::MAX,
    max_shared_bytes: 163 * 1024,
    has: Capabilities { async_copy: true, bf16: true, ..SM_75.has },
    atoms: MMA_SYNC.split_at(1).1,
    tuning: Tuning { prices: PRICES, sm_shared_bytes: 99 * 1024, stages: [3, 4], ..SM_75.tuning },
    card: card("A100", 108),
    rates: Rates { memory_bytes: 1500, lane_instructions: 180, matrix_fmas: 1300 },
    ..SM_75
};

/// GeForce 30.
pub const SM_86: Arch = Arch {
    name: "sm_86",
    capability: 86,
    extends: Some(SM_80.name),
    card: card("RTX 3090", 82),
    max_shared_bytes: 99 * 1024,
    rates: Rates { memory_bytes: 850, lane_instructions: 215, matrix_fmas: 430 },
    ..SM_80
};

/// GeForce 40.
pub const SM_89: Arch = Arch {
    name: "sm_89",
    capability: 89,
    cards: 89..=u32::MAX,
    has: Capabilities { fp8_conversion: true, ..SM_80.has },
    atoms: MMA_SYNC,
    card: card("RTX 4090", 128),
    rates: Rates { memory_bytes: 950, lane_instructions: 320, matrix_fmas: 640 },
    ..SM_86
};

const MMA_SYNC: &[Atom] = &[
    mma_sync(E4M3, [16, 8, 32]),
    mma_sync(I8, [16, 8, 32]),
    mma_sync(I8, [16, 8, 16]),
    mma_sync(F16, [16, 8, 16]),
    mma_sync(BF16, [16, 8, 16]),
    mma_sync(TF32, [16, 8, 8]),
];

pub const SM_90A: Arch = Arch {
    name: "sm_90a",
    capability: 90,
    cards: 90..=90,
    max_shared_bytes: 227 * 1024,
    has: Capabilities {
        bulk_copy: true,
        clusters: true,
        register_trading: true,
        dependent_launch: true,
        bf16_add: true,
        fp8_conversion: true,
        ..SM_80.has
    },
    // Its `mma.sync` of fp8 is left out: that widens to `f16` in every warp, and staging does so once.
    atoms: &[
        wgmma(E4M3, 32),
        wgmma(I8, 32),
        wgmma(F16, 16),
        wgmma(BF16, 16),
        wgmma(TF32, 8),
        MMA_SYNC[1],
        MMA_SYNC[2],
        MMA_SYNC[3],
        MMA_SYNC[4],
        MMA_SYNC[5],
    ],
    rounding: Rounding::Hopper,
    tuning: Tuning { prices: PRICES.split_at(1).1, sm_shared_bytes: 227 * 1024, ..SM_80.tuning },
    card: Card {
        peak_tflops: &[(AtomKind::Wgmma, 790), (AtomKind::Mma(MatrixUnit::Nvidia), 490)],
        ..card("H100", 132)
    },
    rates: Rates { memory_bytes: 3200, lane_instructions: 225, matrix_fmas: 2200 },
    ..SM_80
};

/// B200. It keeps to `mma.sync`, which there widens fp8 as Hopper's does.
pub const SM_100: Arch = Arch {
    name: "sm_100",
    capability: 100,
    extends: Some(SM_80.name),
    card: card("B200", 148),
    cards: 90..=u32::MAX,
    has: Capabilities { clusters: false, register_trading: false, ..SM_90A.has },
    atoms: SM_80.atoms,
    rates: Rates { memory_bytes: 7000, lane_instructions: 240, matrix_fmas: 1900 },
    ..SM_90A
};

/// GeForce 50 and GB10.
pub const SM_120: Arch = Arch {
    name: "sm_120",
    capability: 120,
    card: card("RTX 5090", 170),
    max_shared_bytes: SM_86.max_shared_bytes,
    atoms: &[
        block_scaled(E2M1, 64, E8M0, 32),
        block_scaled(E2M1, 64, E4M3, 16),
        block_scaled(E4M3, 32, E8M0, 32),
        MMA_SYNC[0],
        MMA_SYNC[1],
        MMA_SYNC[2],
        MMA_SYNC[3],
        MMA_SYNC[4],
        MMA_SYNC[5],
    ],
    tuning: Tuning { prices: SM_90A.tuning.prices, ..SM_86.tuning },
    rates: Rates { memory_bytes: 1650, lane_instructions: 310, matrix_fmas: 620 },
    ..SM_100
};

pub const VULKAN: Arch = Arch {
    name: "vulkan1_2",
    target: Target::Spirv,
    subgroup_size: None,
    guaranteed_threads: 128,
    guaranteed_buffers: Some(4),
    max_shared_bytes: 48 * 1024,
    guaranteed_shared_bytes: 16 * 1024,
    narrow_addresses: true,
    has: Capabilities {
        device_fence: false,
        byte_permute: false,
        funnel_shift: false,
        short_loads: false,
        exact_division: false,
        optional_features: true,
        ..SM_75.has
    },
    // The cooperative matrices are those of NVIDIA and AMD, of Intel, and of lavapipe.
    atoms: &[
        cooperative(F16, [16; 3], 32),
        cooperative(F16, [8, 16, 16], 16),
        cooperative(F16, [8; 3], 8),
        cooperative(BF16, [16; 3], 32),
        Atom::new(AtomKind::Probed, F16, [16, 8, 16], 32),
        Atom::new(AtomKind::Workgroup, F16, [32, 32, 32], 256),
    ],
    tuning: Tuning {
        prices: &[("gemv", [1000, 1000, 170, 1490]), ("tiled", [1200, 920, 60, 1490])],
        step_prices: &[(AtomKind::Cooperative, [1, 4, 4]), (AtomKind::Simt, [2, 2, 5])],
        caps_shared_memory: true,
        gemv_shared_bytes: Some(96 * 1024),
        large_fma_bytes: None,
        quantizes_in_teams: true,
        copies_constants: false,
        checks_bounds: true,
        serial_constants: true,
        serial_steps: true,
        ..SM_75.tuning
    },
    card: card("H100", 132),
    rates: Rates { memory_bytes: 3000, lane_instructions: 200, matrix_fmas: 1300 },
    ..SM_75
};

pub const METAL: Arch = Arch {
    name: "metal3",
    target: Target::Msl,
    max_shared_bytes: 32 * 1024,
    has: Capabilities {
        device_fence: false,
        byte_permute: false,
        dot4: false,
        optional_bf16: true,
        ..SM_75.has
    },
    atoms: &[
        cooperative(F16, [8; 3], 32),
        cooperative(BF16, [8; 3], 32),
        cooperative(F32, [8; 3], 32),
    ],
    rounding: Rounding::Nearest,
    tuning: Tuning {
        large_tiles: false,
        large_fma_bytes: None,
        stages_records: false,
        direct_gemv: true,
        small_tiles: true,
        copies_constants: false,
        ..SM_75.tuning
    },
    card: card("M3 Max", 30),
    rates: Rates { memory_bytes: 300, lane_instructions: 170, matrix_fmas: 170 },
    ..SM_75
};

#[test]
fn a_card_takes_the_nearest_architecture_that_it_can_run() {
    let best = [75, 80, 87, 89, 90, 103, 121, 130].map(|card| Arch::for_card(card)[0].name);
    assert_eq!(best, ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120", "sm_120"]);
    assert!(Arch::for_card(70).is_empty() && !Arch::for_card(100).contains(&&SM_90A));
}
