//! Architectures, each as one record of its limits, capabilities, MMA atoms and rates.

mod amd;
mod atom;
mod records;

pub use amd::*;
pub use atom::{Atom, AtomKind, MatrixUnit, Rounding};
pub use records::*;

use std::ops::RangeInclusive;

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
    /// For PTX: the compute capability, times ten, that it is meant for, and all that can run its code.
    pub capability: u32,
    pub cards: RangeInclusive<u32>,
    /// The architecture whose rules and tuning entries apply to it too.
    pub extends: Option<&'static str>,
    pub amd: Option<Amd>,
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
    /// Of its tensor cores. Where devices differ, it is the coarsest that all are held to.
    pub rounding: Rounding,
    pub tuning: Tuning,
    pub card: Card,
    /// What that card does in a nanosecond, for the cost model.
    pub rates: Rates,
}

/// A typical device of an architecture, which stands in where there is none to ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub name: &'static str,
    /// As its driver counts them, which for RDNA is in pairs.
    pub sms: u32,
    /// The most that was measured in 16 bits with each kind of atom, fastest first.
    pub peak_tflops: &'static [(AtomKind, u32)],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// `cp.async`, and `mbarrier`s.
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
    /// Loads of 8 and 16 bits. Without them, the word around is loaded and shifted.
    pub short_loads: bool,
    pub exact_division: bool,
    /// A dot product of four bytes that is faster than `fma`.
    pub dot4: bool,
    /// One of two pairs of `f16` into `f32`, which keeps their subnormals.
    pub dot2: bool,
    /// Only some of its devices have its atom of `bf16`.
    pub optional_bf16: bool,
    /// Devices differ in what they have, so some variants ask for nothing optional.
    pub optional_features: bool,
}

/// What suits an architecture's compiler and memory, where its capabilities do not decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The cost model's prices, where `gemmc refit` has found others than its own.
    pub prices: &'static [(&'static str, [u32; 4])],
    /// What a multistage tile's step pays, in halves, for the tensor core, for arithmetic and for
    /// staging, on the atoms where that was measured to be other than two.
    pub step_prices: &'static [(AtomKind, [u32; 3])],
    /// The driver gives all the tiles on an SM no more shared memory than one may have.
    pub caps_shared_memory: bool,
    /// What a GEMV's blocks on an SM have together, where that was measured to be more than one may have.
    pub gemv_shared_bytes: Option<u32>,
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
    /// A GEMV of one row loads both operands straight into registers, and many warps hide the wait.
    /// One of more rows always fetches its activations ahead.
    pub direct_gemv: bool,
    /// Beyond four rows, tiles on a tensor core serve in place of a GEMV.
    pub few_rows_in_tiles: bool,
    /// Tiles keep to 8 KB of shared memory, since many must share an SM.
    pub small_tiles: bool,
    /// Lanes share the runs that a GEMV quantizes, which shortens a launch that overlaps no other.
    pub quantizes_in_teams: bool,
    /// A permutation takes one constant operand, and the assembler copies any other for each use.
    pub copies_constants: bool,
    /// Every load is checked against its bounds, which takes instructions and registers.
    pub checks_bounds: bool,
    /// Lanes that read different entries of a constant table take turns.
    pub serial_constants: bool,
    /// A GEMV's blocks also wait for most of the time that one warp takes alone, so long steps gain nothing.
    pub serial_steps: bool,
}

/// What NVIDIA's driver keeps of an SM's shared memory for each block.
pub const DRIVER_SHARED_BYTES: u32 = 1024;
/// From the end of one launch until the blocks of the next but one have their places.
pub const PLACING_NANOSECONDS: u32 = 3000;

impl Arch {
    pub fn atoms_of(&self, kind: AtomKind) -> impl Iterator<Item = &Atom> {
        self.atoms.iter().filter(move |atom| atom.kind == kind)
    }

    pub fn has_atom(&self, kind: AtomKind) -> bool {
        self.atoms_of(kind).next().is_some()
    }

    /// The tensor core whose lane layouts are known, if any.
    pub fn matrix_unit(&self) -> Option<MatrixUnit> {
        self.atoms.iter().find_map(|atom| match atom.kind {
            AtomKind::Mma(unit) if !unit.takes_scales() => Some(unit),
            _ => None,
        })
    }

    /// The first architecture on which formats are decoded by the same instructions.
    pub fn first_to_decode_alike(&self) -> &Arch {
        let decoding = |it: &Arch| {
            let Capabilities { bf16, short_loads, .. } = it.has;
            (bf16, short_loads, it.tuning.copies_constants, it.subgroup_size, it.narrow_addresses)
        };
        Arch::ALL.into_iter().find(|it| decoding(it) == decoding(self)).unwrap_or(self)
    }

    /// The shared memory that each of so many `blocks` on one SM may use: on every card that
    /// commonly runs this code, and on the architecture's own.
    pub fn shared_bytes_among(&self, blocks: u32) -> [u32; 2] {
        // The runtime may give the other block a whole half, to keep two of those off one SM.
        let spare = if self.has_room_for_next() && blocks > 1 { 0 } else { DRIVER_SHARED_BYTES };
        let share = |bytes: u32| (bytes + spare) / blocks - DRIVER_SHARED_BYTES;
        [self.tuning.sm_shared_bytes.min(self.max_shared_bytes), self.max_shared_bytes].map(share)
    }

    /// Whether an SM has the room for a block of the next launch beside a whole pipeline.
    pub fn has_room_for_next(&self) -> bool {
        self.has.dependent_launch && self.max_shared_bytes > 200 * 1024
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rates {
    /// Bytes read from memory, by the whole device.
    pub memory_bytes: u32,
    /// Instructions of one lane, by one SM.
    pub lane_instructions: u32,
    /// 16-bit multiply-adds on the tensor core, by one SM.
    pub matrix_fmas: u32,
}
