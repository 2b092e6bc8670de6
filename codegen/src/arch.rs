//! Architectures, as records of limits and features.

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
    /// The unit whose lane layouts are known, if any.
    pub matrix_unit: Option<MatrixUnit>,
    /// Arithmetic and matrix products in `bf16`.
    pub has_bf16: bool,
    /// `cp.async`.
    pub has_async_copy: bool,
    /// Bulk and tensor copies, `mbarrier`, clusters, `wgmma` and overlapping launches.
    pub is_hopper: bool,
    /// One block can hand results to another within a launch.
    pub has_device_fence: bool,
    /// Offsets into a buffer are 32 bits.
    pub narrow_addresses: bool,
    /// What a typical device does in a nanosecond, for the cost model.
    pub rates: Rates,
}

/// What NVIDIA's driver keeps of a processor's shared memory for each block.
pub(crate) const DRIVER_SHARED_BYTES: u32 = 1024;

impl Arch {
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
    matrix_unit: Some(MatrixUnit::Nvidia),
    has_bf16: false,
    has_async_copy: false,
    is_hopper: false,
    has_device_fence: true,
    narrow_addresses: false,
    rates: Rates { memory_bytes: 300, lane_instructions: 100, matrix_fmas: 600 },
};

/// It also serves later cards, some of which have only 99 KB of shared memory.
pub const SM_80: Arch = Arch {
    name: "sm_80",
    max_shared_bytes: 99 * 1024,
    has_bf16: true,
    has_async_copy: true,
    rates: Rates { memory_bytes: 1500, lane_instructions: 180, matrix_fmas: 1300 },
    ..SM_75
};

pub const SM_90A: Arch = Arch {
    name: "sm_90a",
    max_shared_bytes: 227 * 1024,
    is_hopper: true,
    rates: Rates { memory_bytes: 3200, lane_instructions: 225, matrix_fmas: 2200 },
    ..SM_80
};

pub const GFX1100: Arch = Arch {
    name: "gfx1100",
    target: Target::Amdgpu,
    matrix_unit: Some(MatrixUnit::Rdna3),
    rates: Rates { memory_bytes: 900, lane_instructions: 300, matrix_fmas: 1200 },
    ..SM_75
};

pub const GFX1201: Arch = Arch {
    name: "gfx1201",
    matrix_unit: Some(MatrixUnit::Rdna4),
    rates: Rates { memory_bytes: 620, lane_instructions: 350, matrix_fmas: 2800 },
    ..GFX1100
};

pub const GFX942: Arch = Arch {
    name: "gfx942",
    subgroup_size: Some(64),
    matrix_unit: Some(MatrixUnit::Cdna3),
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
    matrix_unit: None,
    has_device_fence: false,
    narrow_addresses: true,
    rates: Rates { memory_bytes: 1500, lane_instructions: 200, matrix_fmas: 1300 },
    ..SM_75
};

pub const METAL: Arch = Arch {
    name: "metal3",
    target: Target::Msl,
    max_shared_bytes: 32 * 1024,
    matrix_unit: None,
    has_device_fence: false,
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
