//! Checks that a function is well formed, so that its readers can index without checking.
//!
//! It checks the limits below, that every index is in range, that each value is defined once and
//! used only where it is visible, and the number and types of arguments and results. Whatever
//! depends on a launch (bounds, alignment, uniformity, races) is left to the simulator.

use crate::Type::{Bool, F32, Wide, Word};
use crate::{
    Access, Alu, Fragment, FragmentOp, FragmentRole, FragmentType, Function, HopperOp, Inst,
    MatrixUnit, Mma, Op, Param, Space, Stmt, TileOp, Type, Value, Var, Wgmma,
};
use gemmc_element::Elem;

/// How deep blocks may nest.
pub const MAX_NESTING: usize = 64;
const MAX_THREADS: u32 = 1024;
const MAX_CLUSTER: u32 = 8;
const MAX_SHARED_BYTES: u32 = 1 << 20;
const MAX_FRAGMENT_SIDE: u32 = 1024;

/// What is wrong with a function.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid IR: {0}")]
pub struct Invalid(String);

type Checked<T = ()> = Result<T, String>;
type Types = Vec<Type>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err(format!($($message)+)),
        }
    };
}

pub fn verify(function: &Function) -> Result<(), Invalid> {
    let states = vec![State::Undefined; function.values.len()];
    let mut verifier = Verifier { function, states, visible: Vec::new() };
    attributes(function).and_then(|()| verifier.block(&function.body, 0)).map_err(Invalid)
}

fn attributes(function: &Function) -> Checked {
    let Function { threads, cluster, shared_bytes, .. } = *function;
    let first = function.params.first();
    require!(first == Some(&Param::Scalar(Word)), "the first parameter is not a Word");
    require!(!function.params.contains(&Param::Scalar(Bool)), "a parameter is a Bool");
    require!((1..=MAX_THREADS).contains(&threads), "{threads} threads is not 1 to {MAX_THREADS}");
    require!((1..=MAX_CLUSTER).contains(&cluster), "cluster {cluster} is not 1 to {MAX_CLUSTER}");
    require!(shared_bytes <= MAX_SHARED_BYTES, "more than {MAX_SHARED_BYTES} shared bytes");
    if let Some(size) = function.subgroup_size {
        require!(size.is_power_of_two() && (4..=128).contains(&size), "subgroup size {size}");
    }
    for ty in &function.fragments {
        let sides = [ty.rows, ty.columns].map(|side| (1..=MAX_FRAGMENT_SIDE).contains(&side));
        require!(sides == [true; 2], "a fragment's side is not 1 to {MAX_FRAGMENT_SIDE}");
        let whole_bytes = matches!(ty.elem.bits(), 8 | 16 | 32);
        require!(whole_bytes, "a fragment cannot hold {}", ty.elem);
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Undefined,
    Visible,
    OutOfScope,
}

struct Verifier<'f> {
    function: &'f Function,
    states: Vec<State>,
    visible: Vec<Value>,
}

impl Verifier<'_> {
    fn block(&mut self, block: &[Stmt], depth: usize) -> Checked {
        require!(depth <= MAX_NESTING, "blocks nest more than {MAX_NESTING} deep");
        for stmt in block {
            let outer = self.visible.len();
            match stmt {
                Stmt::Inst(inst) => {
                    self.inst(inst).map_err(|why| format!("`{inst}`: {why}"))?;
                    continue;
                }
                Stmt::If { condition, then, otherwise } => {
                    self.condition(*condition)?;
                    self.block(then, depth + 1)?;
                    self.close(outer);
                    self.block(otherwise, depth + 1)?;
                }
                Stmt::Loop { header, condition, body } => {
                    self.block(header, depth + 1)?;
                    self.condition(*condition)?;
                    self.block(body, depth + 1)?;
                }
            }
            self.close(outer);
        }
        Ok(())
    }

    fn close(&mut self, keep: usize) {
        for value in self.visible.drain(keep..) {
            self.states[value.0 as usize] = State::OutOfScope;
        }
    }

    fn used(&self, value: Value) -> Checked<Type> {
        match self.states.get(value.0 as usize) {
            Some(State::Visible) => Ok(self.function.type_of(value)),
            Some(State::OutOfScope) => Err(format!("{value} is used outside its block")),
            _ => Err(format!("{value} is used before it is defined")),
        }
    }

    fn define(&mut self, value: Value) -> Checked<Type> {
        let state = self.states.get_mut(value.0 as usize).ok_or("a result has no type")?;
        require!(*state == State::Undefined, "{value} is defined twice");
        *state = State::Visible;
        self.visible.push(value);
        Ok(self.function.type_of(value))
    }

    fn condition(&self, value: Value) -> Checked {
        require!(self.used(value)? == Bool, "the condition {value} is not a Bool");
        Ok(())
    }

    fn inst(&mut self, inst: &Inst) -> Checked {
        let args = inst.args.iter().map(|&arg| self.used(arg)).collect::<Checked<Types>>()?;
        let results = inst.results.iter().map(|&v| self.define(v)).collect::<Checked<Types>>()?;
        let (takes, gives) = self.signature(&inst.op, &args, &results)?;
        require!(args == takes, "it takes {takes:?}, not {args:?}");
        require!(results == gives, "it gives {gives:?}, not {results:?}");
        Ok(())
    }

    /// What `op` takes and gives. `args` and `results` only choose among its forms.
    fn signature(&self, op: &Op, args: &[Type], results: &[Type]) -> Checked<(Types, Types)> {
        let plain = |takes: &[Type], gives: &[Type]| Ok((takes.into(), gives.into()));
        match *op {
            Op::Const(bits) => {
                let ty = *results.first().ok_or("it has no result")?;
                let fits = ty == Wide || bits <= if ty == Bool { 1 } else { u32::MAX.into() };
                require!(fits, "it does not fit a {ty:?}");
                plain(&[], &[ty])
            }
            Op::Param(index) => match self.function.params.get(index as usize) {
                Some(&Param::Scalar(ty)) => plain(&[], &[ty]),
                _ => Err(format!("parameter {index} is not a scalar")),
            },
            Op::Special(_) => plain(&[], &[Word]),
            Op::Alu(alu) => {
                let takes = alu_arguments(alu, args)?;
                plain(&takes, &[alu.result_type(takes[0], takes[takes.len() - 1])])
            }
            Op::Get(var) => plain(&[], &[self.var(var)?]),
            Op::Set(var) => plain(&[self.var(var)?], &[]),
            Op::Load(access) => plain(&[self.offset(access.space, false)?], &words(access)?),
            Op::Store(access) => {
                plain(&[&[self.offset(access.space, true)?], &words(access)?[..]].concat(), &[])
            }
            Op::AtomicAdd(space) | Op::AcquiringAdd(space) => {
                plain(&[self.offset(space, true)?, Word], &[Word])
            }
            Op::Shuffle(_) => {
                let ty = one_of(args.first(), &[Word, F32]);
                plain(&[ty, Word], &[ty])
            }
            Op::SubgroupSum => plain(&[F32], &[F32]),
            Op::Mma(mma) => self.mma(mma),
            Op::LoadMatrix { .. } => {
                self.subgroup(32)?;
                require!(matches!(results.len(), 1 | 2 | 4), "it gives 1, 2 or 4 words");
                plain(&[Word], &[Word; 4][..results.len()])
            }
            Op::AsyncCopy { buffer, bytes } => {
                require!(matches!(bytes, 4 | 8 | 16), "it copies 4, 8 or 16 bytes");
                plain(&[Word, self.offset(Space::Buffer(buffer), false)?, Word], &[])
            }
            Op::Barrier { .. }
            | Op::SubgroupBarrier
            | Op::DeviceFence
            | Op::AsyncCommit
            | Op::AsyncWait(_)
            | Op::WaitForPrevious
            | Op::ReleaseNext => plain(&[], &[]),
            Op::Fragment(FragmentOp::Tile(fragment, TileOp::Next)) => {
                self.fragment(fragment).and(plain(&[], &[Type::Bool, Word, Word, F32]))
            }
            Op::Fragment(FragmentOp::Tile(fragment, TileOp::NextWith(other))) => {
                let ty = self.fragment(fragment)?;
                require!(
                    ty == self.fragment(other)? && ty.role == FragmentRole::Sum,
                    "its tiles are not sums of one shape"
                );
                plain(&[], &[Type::Bool, Word, Word, F32, F32])
            }
            Op::Fragment(ref op) => plain(&self.fragment_arguments(op)?, &[]),
            Op::Hopper(ref op) => plain(&self.hopper_arguments(op, args.len())?, &[]),
        }
    }

    fn var(&self, var: Var) -> Checked<Type> {
        self.function.vars.get(var.0 as usize).copied().ok_or_else(|| "no such variable".into())
    }

    fn subgroup(&self, size: u32) -> Checked {
        require!(self.function.subgroup_size == Some(size), "it needs subgroups of {size}");
        Ok(())
    }

    /// The type of an offset into `space`.
    fn offset(&self, space: Space, writes: bool) -> Checked<Type> {
        let (writable, ty) = match space {
            Space::Shared => (true, Word),
            Space::Constant => (false, Word),
            Space::Buffer(index) => match self.function.params.get(index as usize) {
                Some(&Param::Buffer { writable }) => (writable, Wide),
                _ => return Err(format!("parameter {index} is not a buffer")),
            },
        };
        require!(writable || !writes, "{space} is read-only");
        Ok(ty)
    }

    fn mma(&self, mma: Mma) -> Checked<(Types, Types)> {
        let lanes = if mma.unit == MatrixUnit::Cdna3 { 64 } else { 32 };
        self.subgroup(lanes)?;
        require!(mma_exists(mma), "the unit has no such instruction");
        let [m, n, k] = mma.shape.map(u32::from);
        let copies = if mma.unit == MatrixUnit::Rdna3 { 2 } else { 1 };
        let inputs = copies * (m + n) * k * mma.a.bits() / 32 / lanes;
        let inputs = inputs + 2 * u32::from(mma.unit.takes_scales());
        let sum = if mma.a.is_float() { F32 } else { Word };
        let sums: Types = vec![sum; (m * n / lanes) as usize];
        Ok(((0..inputs).map(|_| Word).chain(sums.clone()).collect(), sums))
    }

    fn fragment(&self, fragment: Fragment) -> Checked<FragmentType> {
        let found = self.function.fragments.get(fragment.0 as usize);
        found.copied().ok_or_else(|| "no such fragment".into())
    }

    fn fragment_arguments(&self, op: &FragmentOp) -> Checked<Types> {
        match *op {
            FragmentOp::Zero(fragment) => self.fragment(fragment).map(|_| vec![]),
            FragmentOp::Load(fragment, matrix) | FragmentOp::Store(fragment, matrix) => {
                require!(matrix.pitch.is_multiple_of(16), "the pitch is not a multiple of 16");
                self.fragment(fragment).map(|_| vec![Word])
            }
            FragmentOp::Tile(fragment, op) => {
                let ty = self.fragment(fragment)?;
                let expected = if ty.role == FragmentRole::Sum { Elem::F32 } else { Elem::F16 };
                require!(ty.elem == expected, "such a tile holds {expected}");
                let matrix = |buffer, writes| self.offset(Space::Buffer(buffer), writes);
                Ok(match op {
                    TileOp::Next | TileOp::NextWith(_) => vec![],
                    TileOp::Put => vec![F32],
                    TileOp::Read { buffer } => vec![matrix(buffer, false)?, Word],
                    TileOp::Write { buffer, .. } => {
                        vec![matrix(buffer, true)?, Word, Word, Word]
                    }
                })
            }
            FragmentOp::MultiplyAdd { a, b, sum } => {
                let (a, b, sum) = (self.fragment(a)?, self.fragment(b)?, self.fragment(sum)?);
                let roles = [FragmentRole::A, FragmentRole::B, FragmentRole::Sum];
                require!([a.role, b.role, sum.role] == roles, "its fragments are not {roles:?}");
                let agree = [a.rows, a.columns, b.columns] == [sum.rows, b.rows, sum.columns];
                require!(agree, "the shapes of its fragments do not agree");
                let floats = [a, b, sum].map(|ty| ty.elem.is_float());
                require!(floats == [floats[0]; 3], "it mixes integers and floats");
                Ok(vec![])
            }
        }
    }

    fn hopper_arguments(&self, op: &HopperOp, given: usize) -> Checked<Types> {
        use HopperOp::*;
        self.subgroup(32)?;
        let with_words = |others: usize| {
            require!(matches!(given.wrapping_sub(others), 1 | 2 | 4), "it stores 1, 2 or 4 words");
            Ok(given)
        };
        let words = match *op {
            FenceBarrierInit | ClusterArrive | ClusterWait | BulkCommit | BulkWait(_) => 0,
            FenceProxy | WgmmaFence | WgmmaCommit | WgmmaWait(_) => 0,
            BarrierArrive | AsyncCopyArrive => 1,
            BarrierInit | BarrierArriveExpect | BarrierWait | BarrierArriveRemote => 2,
            NamedBarrier | NamedArrive => 2,
            Sleep => 1,
            StoreMatrix { .. } => with_words(1)?,
            PrefetchMap { map } => self.tensor_map(map, 1).map(|()| 0)?,
            TensorLoad { map, multicast, .. } => {
                self.tensor_map(map, given.wrapping_sub(2 + usize::from(multicast)))?;
                given
            }
            TensorPrefetch { map } => self.tensor_map(map, given).map(|()| given)?,
            TensorStore { map } => self.tensor_map(map, given.wrapping_sub(2)).map(|()| given)?,
            SetRegisters { count, .. } => {
                let legal = (24..=256).contains(&count) && count.is_multiple_of(8);
                require!(legal, "the count is not a multiple of 8 from 24 to 256");
                0
            }
            Prefetch { buffer } => {
                return Ok(vec![self.offset(Space::Buffer(buffer), false)?]);
            }
            BulkCopy { buffer, .. } => {
                return Ok(vec![Word, self.offset(Space::Buffer(buffer), false)?, Word, Word]);
            }
            Wgmma(ref product) => return self.wgmma_arguments(product),
        };
        Ok(vec![Word; words])
    }

    fn tensor_map(&self, index: u32, coordinates: usize) -> Checked {
        let param = self.function.params.get(index as usize);
        require!(param == Some(&Param::TensorMap), "parameter {index} is not a tensor map");
        require!((1..=5).contains(&coordinates), "it takes 1 to 5 coordinates");
        Ok(())
    }

    fn wgmma_arguments(&self, product: &Wgmma) -> Checked<Types> {
        let Wgmma { a, b, a_shared, b_shared, ref sums } = *product;
        let whole = self.function.threads.is_multiple_of(128);
        require!(whole, "it needs whole warpgroups");
        let depth = match a.bits() {
            8 => 32,
            16 => 16,
            _ => 8,
        };
        let like = Mma { unit: MatrixUnit::Nvidia, shape: [16, 8, depth], a, b };
        require!(mma_exists(like), "it cannot multiply {a} by {b}");
        let n = 2 * sums.len();
        let step = if a.is_float() || n <= 24 { 8 } else { 16 };
        require!((8..=256).contains(&n) && n.is_multiple_of(step), "n cannot be {n}");
        for &var in sums {
            require!(self.var(var)? == if a.is_float() { F32 } else { Word }, "a sum's type");
        }
        for operand in a_shared.into_iter().chain([b_shared]) {
            let distances = [operand.stride_bytes, operand.transposed.unwrap_or(0)];
            let fits = distances.iter().all(|bytes| bytes.is_multiple_of(16) && *bytes < 1 << 18);
            require!(fits, "a distance does not fit its descriptor");
            require!(matches!(operand.swizzle_bytes, 32 | 64 | 128), "the swizzle's width");
            require!(operand.transposed.is_none() || a.bits() == 16, "{a} cannot be transposed");
        }
        let words = if a_shared.is_some() { 2 } else { 5 };
        Ok((0..words).map(|_| Word).chain([Bool]).collect())
    }
}

/// `found` if it is among `allowed`, else the first of those.
fn one_of(found: Option<&Type>, allowed: &[Type]) -> Type {
    found.copied().filter(|ty| allowed.contains(ty)).unwrap_or(allowed[0])
}

fn words(access: Access) -> Checked<Types> {
    require!(matches!(access.bytes, 1 | 2 | 4 | 8 | 16), "it is not of 1, 2, 4, 8 or 16 bytes");
    require!(access.base_align.is_power_of_two(), "its alignment is not a power of two");
    Ok(vec![Word; usize::from(access.bytes).div_ceil(4)])
}

fn alu_arguments(alu: Alu, args: &[Type]) -> Checked<Types> {
    use Alu::*;
    let first = |allowed: &[Type]| one_of(args.first(), allowed);
    Ok(match alu {
        Add | Sub | Mul => vec![first(&[Word, Wide, F32]); 2],
        Div | Min | Max | Compare(_) => vec![first(&[Word, F32]); 2],
        And | Or | Xor => vec![first(&[Word, Bool]); 2],
        Shl | Shr => vec![first(&[Word, Wide]), Word],
        Select => {
            let ty = args.get(1).copied().unwrap_or(Word);
            vec![Bool, ty, ty]
        }
        Bitcast => vec![first(&[Word, F32])],
        Narrow => vec![Wide],
        Popcount | Widen | UnsignedToFloat | SignedToFloat | UnpackHalf { .. } | E4m3ToHalves => {
            vec![Word]
        }
        Rem | MaxSigned | ShrSigned | CompareSigned(_) | PairAdd(_) | PairMul(_) => {
            vec![Word; 2]
        }
        BitSelect | AndOr | Permute | FunnelShr | Dot4 | PairFma(_) => vec![Word; 3],
        FloatToSigned | Abs | Neg | Sqrt | Exp2 | Log2 | Reciprocal => vec![F32],
        DivExact | PackHalves(_) | PackFp8(Elem::E4M3 | Elem::E5M2) => vec![F32; 2],
        PackFp8(_) => return Err("it packs only e4m3 and e5m2".into()),
        Fma => vec![F32; 3],
        Dot2 => vec![Word, Word, F32],
    })
}

fn mma_exists(mma: Mma) -> bool {
    gemmc_arch::Arch::ALL.iter().any(|arch| mma.exists_on(arch))
}
