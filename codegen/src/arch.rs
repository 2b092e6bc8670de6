//! Architectures, each as one record of its limits, capabilities, MMA atoms and rates.

use gemmc_element::Elem::{self, BF16, E4M3, F16, F32, TF32};
use gemmc_ir::MatrixUnit;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Ptx,
    Amdgpu,
    Spirv,
    Msl,
}

impl Target {
    pub const ALL: [Target; 4] = [Target::Ptx, Target::Amdgpu, Target::Spirv, Target::Msl];

    pub fn name(self) -> &'static str {
        match self {
            Target::Ptx => "ptx",
            Target::Amdgpu => "amdgpu",
            Target::Spirv => "spirv",
            Target::Msl => "msl",
        }
    }

    /// The file extension of its programs.
    pub fn extension(self) -> &'static str {
        match self {
            Target::Ptx => "ptx",
            Target::Amdgpu => "hsaco",
            Target::Spirv => "spv",
            Target::Msl => "metal",
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Arch {
    pub name: &'static str,
    pub target: Target,
    /// `None` where the device decides.
    pub subgroup_size: Option<u32>,
    pub max_threads: u32,
    /// The threads of a block on the least device. A launch that has no alternative keeps to it.
    pub guaranteed_threads: u32,
    /// The buffers that a launch may bind on the least device, where devices differ in that.
    pub guaranteed_buffers: Option<usize>,
    /// The most that one block may use. On Vulkan a device may offer less.
    pub max_shared_bytes: u32,
    /// What a block may use on the least device.
    pub guaranteed_shared_bytes: u32,
    /// Offsets into a buffer are 32 bits.
    pub narrow_addresses: bool,
    pub has: Capabilities,
    /// Fastest first.
    pub atoms: &'static [Atom],
    pub tuning: Tuning,
    /// What a typical device does in a nanosecond, for the cost model.
    pub rates: Rates,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// `cp.async`.
    pub async_copy: bool,
    /// Bulk copies and TMA, with the `mbarrier`s that count their bytes.
    pub bulk_copy: bool,
    /// Clusters of blocks, and copies that are multicast to them.
    pub clusters: bool,
    /// `setmaxnreg`.
    pub register_trading: bool,
    /// Programmatic dependent launch (PDL): a launch may start before the previous one has ended.
    pub dependent_launch: bool,
    /// One block can hand results to another within a launch.
    pub device_fence: bool,
    /// Conversions to pairs of `bf16`, and their `fma`.
    pub bf16: bool,
    /// Their sums and products too.
    pub bf16_add: bool,
    pub fp8_conversion: bool,
    /// A permutation of bytes whose selector is a register.
    pub byte_permute: bool,
    pub funnel_shift: bool,
    pub exact_division: bool,
    /// A dot product of four bytes that is faster than `fma`.
    pub dot4: bool,
    /// Devices differ in what they have, so some variants ask for nothing optional.
    pub optional_features: bool,
}

/// One matrix instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atom {
    pub kind: AtomKind,
    /// An 8-bit float stands for either of them, and so does an 8-bit integer.
    pub elem: Elem,
    /// M, N and K. Where an instruction takes many sizes, they are multiples of these.
    pub shape: [u32; 3],
    pub lanes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomKind {
    /// Each lane's own `fma` or `dot4`, which every architecture has.
    Simt,
    /// A warp's instruction, whose lane layout is known.
    Mma(MatrixUnit),
    /// A warpgroup's, which reads B from shared memory.
    Wgmma,
    /// A cooperative matrix, whose lane layout only the driver knows.
    Cooperative,
    /// One that a device may be found to lay out as `mma.sync` does.
    Probed,
    /// A whole block's, of NVIDIA's second cooperative matrix extension.
    Workgroup,
}

impl Atom {
    const fn new(kind: AtomKind, elem: Elem, shape: [u32; 3], lanes: u32) -> Atom {
        Atom { kind, elem, shape, lanes }
    }

    /// The bits that it keeps of a sum, if it truncates that.
    pub fn sum_bits(&self) -> Option<u32> {
        match (self.kind, self.elem) {
            (AtomKind::Simt, _) | (_, F32 | Elem::Int(_)) => None,
            (AtomKind::Wgmma | AtomKind::Mma(MatrixUnit::Nvidia), E4M3) => Some(13),
            _ => Some(23),
        }
    }
}

const I8: Elem = Elem::Int(8);

const fn mma_sync(elem: Elem, shape: [u32; 3]) -> Atom {
    Atom::new(AtomKind::Mma(MatrixUnit::Nvidia), elem, shape, 32)
}

const fn wgmma(elem: Elem, k: u32) -> Atom {
    Atom::new(AtomKind::Wgmma, elem, [64, 8, k], 128)
}

const fn wmma(unit: MatrixUnit, elem: Elem) -> Atom {
    Atom::new(AtomKind::Mma(unit), elem, [16; 3], 32)
}

const fn mfma(elem: Elem, k: u32) -> Atom {
    Atom::new(AtomKind::Mma(MatrixUnit::Cdna3), elem, [16, 16, k], 64)
}

const fn cooperative(elem: Elem, shape: [u32; 3], lanes: u32) -> Atom {
    Atom::new(AtomKind::Cooperative, elem, shape, lanes)
}

/// What suits an architecture's compiler and memory, where its capabilities do not decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The shared memory that all the blocks of an SM have together.
    pub sm_shared_bytes: u32,
    /// The least and the most stages of a pipelined loop along K.
    pub stages: [u32; 2],
    /// A k-tile may hold many groups of codes without spilling registers.
    pub deep_groups: bool,
    /// Tiles of 128 by 128 pay.
    pub large_tiles: bool,
    /// The bytes along K of such a tile of `fma`s, where that has been measured.
    pub large_fma_bytes: Option<u32>,
    /// A GEMV gains by staging records in shared memory. Otherwise a whole warp lies along K.
    pub stages_records: bool,
    /// Lanes share the runs that a GEMV quantizes, which shortens a launch that overlaps no other.
    pub quantizes_in_teams: bool,
    /// A permutation takes one constant operand, and the assembler copies any other for each use.
    pub copies_constants: bool,
    /// Every load is checked against its bounds.
    pub checks_bounds: bool,
}

/// What NVIDIA's driver keeps of a processor's shared memory for each block.
pub(crate) const DRIVER_SHARED_BYTES: u32 = 1024;

impl Arch {
    pub fn atoms_of(&self, kind: AtomKind) -> impl Iterator<Item = &Atom> {
        self.atoms.iter().filter(move |atom| atom.kind == kind)
    }

    pub fn has_atom(&self, kind: AtomKind) -> bool {
        self.atoms_of(kind).next().is_some()
    }

    /// The shared memory that each of `resident` blocks on one processor may use.
    pub(crate) fn shared_bytes_among(&self, resident: u32) -> u32 {
        (self.max_shared_bytes + DRIVER_SHARED_BYTES) / resident - DRIVER_SHARED_BYTES
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Rates {
    /// Bytes read from memory, by the whole device.
    pub memory_bytes: u32,
    /// Instructions of one lane, by one processor.
    pub lane_instructions: u32,
    /// 16-bit multiply-adds on the matrix unit, by one processor.
    pub matrix_fmas: u32,
}

pub const SM_75: Arch = Arch {
    name: "sm_75",
    target: Target::Ptx,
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
        exact_division: true,
        dot4: true,
        optional_features: false,
    },
    atoms: &[mma_sync(I8, [8, 8, 16]), mma_sync(F16, [16, 8, 8])],
    tuning: Tuning {
        sm_shared_bytes: 96 * 1024,
        stages: [1, 2],
        deep_groups: false,
        large_tiles: true,
        large_fma_bytes: Some(32),
        stages_records: true,
        quantizes_in_teams: false,
        copies_constants: true,
        checks_bounds: false,
    },
    rates: Rates { memory_bytes: 300, lane_instructions: 100, matrix_fmas: 600 },
};

/// It also serves later cards, some of which have only 99 KB of shared memory.
pub const SM_80: Arch = Arch {
    name: "sm_80",
    max_shared_bytes: 99 * 1024,
    has: Capabilities { async_copy: true, bf16: true, ..SM_75.has },
    atoms: SM_90A_ATOMS.split_at(5).1,
    tuning: Tuning { sm_shared_bytes: 99 * 1024, stages: [3, 4], ..SM_75.tuning },
    rates: Rates { memory_bytes: 1500, lane_instructions: 180, matrix_fmas: 1300 },
    ..SM_75
};

/// Hopper's `mma.sync` of fp8 is left out: it widens to `f16` in every warp, where staging does
/// that once.
const SM_90A_ATOMS: &[Atom] = &[
    wgmma(E4M3, 32),
    wgmma(I8, 32),
    wgmma(F16, 16),
    wgmma(BF16, 16),
    wgmma(TF32, 8),
    mma_sync(I8, [16, 8, 32]),
    mma_sync(I8, [16, 8, 16]),
    mma_sync(F16, [16, 8, 16]),
    mma_sync(BF16, [16, 8, 16]),
    mma_sync(TF32, [16, 8, 8]),
];

pub const SM_90A: Arch = Arch {
    name: "sm_90a",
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
    atoms: SM_90A_ATOMS,
    tuning: Tuning { sm_shared_bytes: 227 * 1024, ..SM_80.tuning },
    rates: Rates { memory_bytes: 3200, lane_instructions: 225, matrix_fmas: 2200 },
    ..SM_80
};

pub const GFX1100: Arch = Arch {
    name: "gfx1100",
    target: Target::Amdgpu,
    atoms: &[
        wmma(MatrixUnit::Rdna3, I8),
        wmma(MatrixUnit::Rdna3, F16),
        wmma(MatrixUnit::Rdna3, BF16),
    ],
    tuning: Tuning {
        stages: [2, 2],
        deep_groups: true,
        large_fma_bytes: None,
        copies_constants: false,
        ..SM_75.tuning
    },
    rates: Rates { memory_bytes: 900, lane_instructions: 300, matrix_fmas: 1200 },
    ..SM_75
};

pub const GFX1201: Arch = Arch {
    name: "gfx1201",
    has: Capabilities { fp8_conversion: true, ..GFX1100.has },
    atoms: &[
        wmma(MatrixUnit::Rdna4, E4M3),
        wmma(MatrixUnit::Rdna4, I8),
        wmma(MatrixUnit::Rdna4, F16),
        wmma(MatrixUnit::Rdna4, BF16),
    ],
    rates: Rates { memory_bytes: 620, lane_instructions: 350, matrix_fmas: 2800 },
    ..GFX1100
};

/// Its fp8 is another kind, with a different bias and NaN.
pub const GFX942: Arch = Arch {
    name: "gfx942",
    subgroup_size: Some(64),
    atoms: &[mfma(I8, 32), mfma(F16, 16), mfma(BF16, 16), mfma(F32, 4)],
    rates: Rates { memory_bytes: 4500, lane_instructions: 130, matrix_fmas: 1500 },
    ..GFX1100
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
        exact_division: false,
        optional_features: true,
        ..SM_75.has
    },
    // The cooperative matrices are those of NVIDIA and AMD, of Intel, and of lavapipe.
    atoms: &[
        cooperative(F16, [16; 3], 32),
        cooperative(F16, [8, 16, 16], 16),
        cooperative(F16, [8; 3], 8),
        Atom::new(AtomKind::Probed, F16, [16, 8, 16], 32),
        Atom::new(AtomKind::Workgroup, F16, [32, 32, 32], 256),
    ],
    tuning: Tuning {
        large_fma_bytes: None,
        quantizes_in_teams: true,
        copies_constants: false,
        checks_bounds: true,
        ..SM_75.tuning
    },
    rates: Rates { memory_bytes: 1500, lane_instructions: 200, matrix_fmas: 1300 },
    ..SM_75
};

pub const METAL: Arch = Arch {
    name: "metal3",
    target: Target::Msl,
    max_shared_bytes: 32 * 1024,
    has: Capabilities { device_fence: false, byte_permute: false, dot4: false, ..SM_75.has },
    atoms: &[cooperative(F16, [8; 3], 32), cooperative(F32, [8; 3], 32)],
    tuning: Tuning {
        large_tiles: false,
        large_fma_bytes: None,
        stages_records: false,
        copies_constants: false,
        ..SM_75.tuning
    },
    rates: Rates { memory_bytes: 300, lane_instructions: 170, matrix_fmas: 170 },
    ..SM_75
};

impl Arch {
    pub const ALL: [&'static Arch; 8] =
        [&SM_75, &SM_80, &SM_90A, &GFX1100, &GFX1201, &GFX942, &VULKAN, &METAL];

    /// The architectures that `name` stands for: itself, or all of a target's.
    pub fn matching(name: &str) -> Vec<&'static Arch> {
        let matches = |arch: &&Arch| arch.name == name || arch.target.name() == name;
        Arch::ALL.into_iter().filter(matches).collect()
    }
}
