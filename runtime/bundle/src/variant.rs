//! One way to run a kernel: when it applies, what it costs, and the launches that make it up.

use crate::{Check, Formula, Tensor};
use gemmc_element::Elem;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// A workspace starts with this many bytes of counters. They are zero when it is made, and every
/// launch leaves them zero. What follows them is scratch, and may hold anything.
pub const COUNTER_BYTES: u32 = 64 * 1024;

/// The `rule` of the compiler's own variants, which serve what no schedule rule does.
pub const NO_RULE: u32 = u32::MAX;

/// One way to run a kernel. The compiler has its own type of program, `P`, until it is done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variant<P = Program> {
    /// Unique in its build, and made of letters, digits, `_`, `-` and `.`.
    pub name: String,
    /// The position of the schedule rule that it came from, or [`NO_RULE`].
    pub rule: u32,
    /// Where it is a candidate. Forcing a variant overrides this, but not `needs`.
    pub when: Formula,
    /// What its correctness rests on.
    pub needs: Vec<Check>,
    /// Optional device features that it uses.
    pub features: Vec<Feature>,
    /// Estimated nanoseconds.
    pub cost: Formula,
    /// Bytes of workspace, counters included; 0 if it uses none.
    pub workspace: Formula,
    /// Launched in order. Nothing is launched when what the kernel writes has no elements.
    pub steps: Vec<Step<P>>,
    /// How it cuts up the work.
    pub geometry: Geometry,
    /// How it rounds.
    pub numerics: Numerics,
    /// An index into [`crate::Build::parts`], if that has any.
    #[serde(default)]
    pub part: u32,
    /// How many of the parts after that one it does too.
    #[serde(default)]
    pub later_parts: u32,
}

/// Takes the `p2.` or `p2-4.` that names a layer's part from the front of a variant's name.
pub fn split_part(name: &str) -> (&str, &str) {
    let number = name.strip_prefix('p').and_then(|rest| rest.split_once('.'));
    let are_numbers = |text: &str| text.split('-').all(|it| it.parse::<u32>().is_ok());
    name.split_at(number.filter(|it| are_numbers(it.0)).map_or(0, |it| it.0.len() + 2))
}

impl<P> Variant<P> {
    /// The same variant with each program converted.
    pub fn map<Q>(self, convert: impl Fn(P) -> Q) -> Variant<Q> {
        let Variant {
            name,
            rule,
            when,
            needs,
            features,
            cost,
            workspace,
            steps,
            geometry,
            numerics,
            part,
            later_parts,
        } = self;
        let steps = steps.into_iter().map(|step| step.map(&convert)).collect();
        Variant {
            name,
            rule,
            when,
            needs,
            features,
            cost,
            workspace,
            steps,
            geometry,
            numerics,
            part,
            later_parts,
        }
    }

    /// The parts that it does.
    pub fn parts(&self) -> Range<u32> {
        self.part..self.part + self.later_parts + 1
    }

    /// Replaces each of its formulas.
    pub fn rewrite(&mut self, replace: impl Fn(&Formula) -> Formula) {
        let mut all = vec![&mut self.when, &mut self.cost, &mut self.workspace];
        all.extend(self.needs.iter_mut().map(|need| &mut need.holds));
        for step in &mut self.steps {
            all.push(&mut step.blocks);
            for arg in &mut step.args {
                match arg {
                    Arg::U32(formula) | Arg::Wide(formula) => all.push(formula),
                    Arg::TensorMap(map) => {
                        all.extend(map.extents.iter_mut().chain(&mut map.strides));
                        all.extend([&mut map.offset].into_iter().chain(&mut map.tile_lines));
                    }
                    _ => {}
                }
            }
        }
        all.into_iter().for_each(|formula| *formula = replace(formula));
    }
}

/// Something that only some devices of an architecture have.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Feature {
    /// Arithmetic on pairs of `f16`, which keeps subnormals and rounds to nearest even.
    HalfArithmetic,
    /// Shuffles and sums within a subgroup, at any size.
    SubgroupArithmetic,
    /// Full subgroups of exactly this size.
    SubgroupSize(u32),
    /// Accelerated dot products of four bytes.
    IntegerDot,
    /// A subgroup-wide cooperative matrix product of this shape and input type.
    CooperativeMatrix {
        /// m, n and k.
        shape: [u32; 3],
        /// The type of both operands.
        input: Elem,
    },
    /// Workgroup-wide cooperative matrices with tensor addressing and decode callbacks.
    CooperativeMatrix2,
    /// The lanes of `f16` cooperative matrices of 16 x 8 x 16 hold the elements that they do in
    /// NVIDIA's `mma.sync`, numbered by rows.
    NvidiaLanes,
    /// A CUDA driver that compiles this version of PTX, such as 84 for 8.4. Each has up to 8.0.
    Ptx(u32),
    /// An NVIDIA card whose compute capability has this major number.
    Family(u32),
}

/// One launch of one program over a one-dimensional grid.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step<P = Program> {
    /// What each block runs.
    pub program: P,
    /// At most 2^31 - 1. A step with none is skipped.
    pub blocks: Formula,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks in a cluster; 1 for none.
    pub cluster: u32,
    /// Shared memory of a block.
    pub shared_bytes: u32,
    /// It waits for its predecessor by itself, so it may be started before that has ended.
    pub overlaps: bool,
    /// One for each parameter of the program. The first is always `U32(blocks)`.
    pub args: Vec<Arg>,
    /// If not empty, it names all that the step writes, which its variant then only reads. As a first
    /// step, it is left out where the part that used the workspace last began with the same.
    #[serde(default)]
    pub leaves: String,
}

impl<P> Step<P> {
    /// The same step with its program converted.
    pub fn map<Q>(self, convert: impl FnOnce(P) -> Q) -> Step<Q> {
        let Step { program, blocks, threads, cluster, shared_bytes, overlaps, args, leaves } = self;
        Step {
            program: convert(program),
            blocks,
            threads,
            cluster,
            shared_bytes,
            overlaps,
            args,
            leaves,
        }
    }

    /// How many of its arguments are addresses, each of which takes a binding.
    pub fn buffers(&self) -> usize {
        let is_address = |arg: &&Arg| {
            matches!(
                arg,
                Arg::Buffer { .. } | Arg::Repacked { .. } | Arg::Workspace | Arg::Temporary(_)
            )
        };
        self.args.iter().filter(is_address).count()
    }
}

/// AMD's grids hold under 2^32 threads along an axis, so they are folded into rows of this many
/// blocks.
pub const AMDGPU_GRID_WIDTH: u32 = 1 << 20;

/// The entry point of every program.
pub const ENTRY_POINT: &str = "gemmc_main";

/// The code of one step.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Program {
    /// PTX or MSL text, a SPIR-V module, or an AMDGPU code object.
    #[serde(with = "serde_bytes")]
    pub code: Vec<u8>,
    /// A form that is loaded instead where it suits the device; empty if there is none. It is a cubin
    /// or metallib made from `code`, or SPIR-V for devices with [`Feature::HalfArithmetic`].
    #[serde(with = "serde_bytes")]
    pub native: Vec<u8>,
    /// The serialised IR that `code` was printed from, for the simulator.
    #[serde(with = "serde_bytes")]
    pub ir: Vec<u8>,
}

/// Where an argument of a program comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Arg {
    /// A tensor's address. A dense tensor has only buffer 0.
    Buffer {
        /// Whose it is.
        tensor: Tensor,
        /// Which of its format's buffers.
        buffer: u32,
    },
    /// The address of one buffer of a parameter's [`crate::Layout`].
    Repacked {
        /// An index into [`crate::Signature::params`].
        param: u32,
        /// Which of the layout's buffers.
        buffer: u32,
    },
    /// The workspace's address, which is a multiple of 256.
    Workspace,
    /// 32 bits wide; a greater value is refused.
    U32(Formula),
    /// 64 bits wide, except on Vulkan, where it is 32 and a greater value is refused.
    Wide(Formula),
    /// A scalar parameter's value, converted to `f32`.
    Scalar(u32),
    /// A descriptor, passed by value.
    TensorMap(Box<TensorMap>),
    /// The address of what the [`crate::Part`] with this index leaves for later ones. It lies in the
    /// caller's workspace, past what any variant uses, at a multiple of 256.
    Temporary(u32),
}

/// A tiled view for Hopper's tensor copies. Dimensions go from innermost to outermost, and what
/// lies outside them reads as zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorMap {
    /// `Buffer`, `Repacked`, `Workspace` or `Temporary`.
    pub base: Arg,
    /// Bytes from that address to the first element.
    pub offset: Formula,
    /// 1, 2 or 4.
    pub elem_bytes: u32,
    /// In elements.
    pub extents: Vec<Formula>,
    /// In bytes, for every dimension but the first.
    pub strides: Vec<Formula>,
    /// Elements that one copy moves along each dimension.
    pub tile: Vec<u32>,
    /// Where given, it replaces the second of those.
    #[serde(default)]
    pub tile_lines: Option<Formula>,
    /// 0 for none, or 32, 64 or 128.
    pub swizzle_bytes: u32,
}

/// How a variant cuts up the work, for the tester to aim at and for people to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Geometry {
    /// The kernel family that lowered it.
    pub family: String,
    /// The dimensions that flatten into the product's rows.
    pub row_dims: Vec<u32>,
    /// The dimensions that flatten into its columns.
    pub column_dims: Vec<u32>,
    /// Rows, columns and depth of one step.
    pub tile: [u32; 3],
    /// Partial sums along K.
    pub split_k: u32,
    /// Subgroups in a block.
    pub warps: u32,
    /// Staging depth; 0 for none.
    pub stages: u32,
    /// `fma`, `dot4` or `matrix`.
    pub unit: String,
}

/// The roundings that a variant makes beyond those that the language prescribes, from which the
/// tester derives a bound for each element.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Numerics {
    /// The type to which operands, and the scales and offsets in them, are rounded.
    pub operand_type: Option<Elem>,
    /// How many such roundings, each of half a unit of its own size, one term may pass through.
    pub operand_roundings: u32,
    /// Bits that the multiplying unit keeps in its sums, which it truncates; `None` where they are
    /// exact or rounded `f32`.
    pub truncated_sum_bits: Option<u32>,
    /// Depth after which those sums are promoted to a rounded `f32`; `None` for never.
    pub promotion_depth: Option<u32>,
}
