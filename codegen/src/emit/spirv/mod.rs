//! SPIR-V for Vulkan 1.2.
//!
//! The runtime relies on this interface:
//! - Buffer parameters are the storage buffers of set 0, bound in order from 0.
//! - Push constants are the scalar parameters in order, a word each, and then one byte for each
//!   buffer: how far past the start of its binding it begins.
//! - A program that uses subgroups has specialisation constant 0, which must be set to their size.
//!   Its default is the size that the program was written for, or 0 if any will do.
//! - The grid may be folded into rows. Workgroups past the number of blocks return at once.

mod alu;
mod features;
mod fragment;
mod memory;
mod module;
mod tile;

pub use features::features;

use crate::Error;
use gemmc_bundle::{ENTRY_POINT, Feature};
use gemmc_ir::{Alu, Function, Inst, Op, Param, Shuffle, Special, Stmt, Type, Value};
use module::{Id, Module, operands};
use rspirv::spirv::{
    self, AddressingModel, BuiltIn, Capability, Decoration, ExecutionMode, ExecutionModel,
    GroupOperation, LoopControl, MemoryModel, MemorySemantics, Scope, SelectionControl,
    StorageClass,
};
use rustc_hash::{FxHashMap, FxHashSet};

/// Less than the complement of any thread index plus any number of blocks.
const MOST_HIDDEN: u32 = 0x7fff_0000;

pub(super) fn emit(function: &Function) -> Result<Vec<u8>, Error> {
    assemble(function, &features(function))
}

/// Only programs that use subgroups get a second form. The others serve the least devices.
pub(super) fn emit_with_halves(function: &Function) -> Result<Vec<u8>, Error> {
    let mut features = features(function);
    if !features.contains(&Feature::SubgroupArithmetic)
        || features.contains(&Feature::HalfArithmetic)
    {
        return Ok(Vec::new());
    }
    features.push(Feature::HalfArithmetic);
    assemble(function, &features)
}

fn assemble(function: &Function, features: &[Feature]) -> Result<Vec<u8>, Error> {
    let has_halves = features.contains(&Feature::HalfArithmetic);
    let function =
        gemmc_ir::expand_some(function, |alu, last| alu::is_lacking(alu, last, has_halves));
    let m = Module::default();
    m.require(Capability::Shader);
    let (main, _) = m.begin_function(m.void(), &[]);
    m.execution_mode(operands![main, ExecutionMode::LocalSize, function.threads, 1u32, 1u32]);
    control_floats(&m, main, has_halves);

    let mut emitter = Emitter::new(&m, &function, features);
    emitter.skip_surplus();
    emitter.block(&function.body)?;
    m.effect(spirv::Op::Return, Vec::new());
    m.end_function();

    let model = if emitter.vulkan_model { MemoryModel::Vulkan } else { MemoryModel::GLSL450 };
    let entry = operands![ExecutionModel::GLCompute, main, ENTRY_POINT];
    // A decode callback takes a pointer into physical storage, even if it does not use it.
    let (minor_version, addressing) = match emitter.has_tiles {
        true => (6, AddressingModel::PhysicalStorageBuffer64),
        false => (5, AddressingModel::Logical),
    };
    Ok(m.assemble(minor_version, operands![addressing, model], entry))
}

fn control_floats(m: &Module, main: Id, has_halves: bool) {
    m.require(Capability::SignedZeroInfNanPreserve);
    m.execution_mode(operands![main, ExecutionMode::SignedZeroInfNanPreserve, 32u32]);
    if has_halves {
        m.require(Capability::DenormPreserve);
        m.require(Capability::RoundingModeRTE);
        use ExecutionMode::{DenormPreserve, RoundingModeRTE, SignedZeroInfNanPreserve};
        for mode in [SignedZeroInfNanPreserve, DenormPreserve, RoundingModeRTE] {
            m.execution_mode(operands![main, mode, 16u32]);
        }
    }
}

struct Emitter<'a> {
    m: &'a Module,
    function: &'a Function,
    /// Cooperative matrices demand Vulkan's own memory model, which not every device has.
    vulkan_model: bool,
    has_tiles: bool,
    /// `None` in a function that uses no subgroups.
    subgroup_size: Option<Id>,
    values: Vec<Id>,
    constants: FxHashMap<Value, u32>,
    /// The results of [`Alu::PackHalves`].
    rounded: FxHashSet<Value>,
    vars: FxHashMap<u32, Id>,
    fragments: FxHashMap<u32, Id>,
    builtins: FxHashMap<BuiltIn, Id>,
    push_constants: Id,
    memory: memory::Arrays,
}

fn is_buffer(param: &Param) -> bool {
    matches!(param, Param::Buffer { .. })
}

impl<'a> Emitter<'a> {
    fn new(m: &'a Module, function: &'a Function, features: &[Feature]) -> Emitter<'a> {
        let buffers = function.params.iter().filter(|param| is_buffer(param)).count();
        let words = function.params.len() - buffers + buffers.div_ceil(4);
        let block = m.block(&vec![m.uint(); words], 4);
        let vulkan_model =
            !function.fragments.is_empty() || features.contains(&Feature::NvidiaLanes);
        if vulkan_model {
            m.require(Capability::VulkanMemoryModel);
        }
        if features.contains(&Feature::CooperativeMatrix2) {
            tile::require(m);
        }
        let subgroup_size = || {
            m.require(Capability::GroupNonUniform);
            let default = operands![function.subgroup_size.unwrap_or(0)];
            let size = m.declare_distinct(spirv::Op::SpecConstant, Some(m.uint()), default);
            m.decorate_with(size, Decoration::SpecId, 0u32);
            size
        };
        Emitter {
            m,
            function,
            vulkan_model,
            has_tiles: features.contains(&Feature::CooperativeMatrix2),
            subgroup_size: features.contains(&Feature::SubgroupArithmetic).then(subgroup_size),
            values: vec![Id::default(); function.values.len()],
            constants: FxHashMap::default(),
            rounded: FxHashSet::default(),
            vars: FxHashMap::default(),
            fragments: FxHashMap::default(),
            builtins: FxHashMap::default(),
            push_constants: m.global(StorageClass::PushConstant, block, None),
            memory: memory::Arrays::new(m, function),
        }
    }

    fn id_of(&self, value: Value) -> Id {
        self.values[value.0 as usize]
    }

    /// How many parameters before this one are, like it, buffers or scalars.
    fn ordinal(&self, param: u32) -> u32 {
        let params = &self.function.params;
        let kind = is_buffer(&params[param as usize]);
        params[..param as usize].iter().filter(|other| is_buffer(other) == kind).count() as u32
    }

    fn push_constant(&self, index: u32) -> Id {
        let m = self.m;
        let ty = m.pointer(StorageClass::PushConstant, m.uint());
        let pointer = m.apply(spirv::Op::AccessChain, ty, &[self.push_constants, m.word(index)]);
        m.apply(spirv::Op::Load, m.uint(), &[pointer])
    }

    /// Bytes from the start of a buffer's binding to the buffer.
    fn buffer_start(&self, param: u32) -> Id {
        let scalars = self.function.params.iter().filter(|param| !is_buffer(param)).count() as u32;
        let (m, binding) = (self.m, self.ordinal(param));
        let word = self.push_constant(scalars + binding / 4);
        let shifted = m.offset(spirv::Op::ShiftRightLogical, word, binding % 4 * 8);
        m.integer(spirv::Op::BitwiseAnd, shifted, m.word(0xff))
    }

    fn builtin(&mut self, which: BuiltIn, components: u32) -> Id {
        let m = self.m;
        let ty = m.vector(m.uint(), components);
        let variable = *self.builtins.entry(which).or_insert_with(|| {
            let variable = m.global(StorageClass::Input, ty, None);
            m.decorate_with(variable, Decoration::BuiltIn, which);
            variable
        });
        m.apply(spirv::Op::Load, ty, &[variable])
    }

    fn special(&mut self, which: Special) -> Id {
        let m = self.m;
        let linear = |major, size, minor| {
            m.integer(spirv::Op::IAdd, m.integer(spirv::Op::IMul, major, size), minor)
        };
        match which {
            // Vulkan does not promise that a subgroup's lanes have consecutive local indices.
            Special::ThreadIndex if self.subgroup_size.is_some() => linear(
                self.special(Special::SubgroupIndex),
                self.special(Special::SubgroupSize),
                self.special(Special::LaneIndex),
            ),
            Special::ThreadIndex => self.builtin(BuiltIn::LocalInvocationIndex, 1),
            Special::BlockIndex => {
                let [id, count] = [BuiltIn::WorkgroupId, BuiltIn::NumWorkgroups]
                    .map(|which| self.builtin(which, 3));
                let part = |of: Id, axis: u32| {
                    m.inst(spirv::Op::CompositeExtract, m.uint(), operands![of, axis])
                };
                linear(part(id, 1), part(count, 0), part(id, 0))
            }
            Special::LaneIndex => self.builtin(BuiltIn::SubgroupLocalInvocationId, 1),
            Special::SubgroupIndex => self.builtin(BuiltIn::SubgroupId, 1),
            Special::SubgroupSize => self.subgroup_size.unwrap_or_default(),
        }
    }

    /// A constant below [`MOST_HIDDEN`], disguised. An instruction holds one literal, and drivers
    /// split an operation with two rather than keep one in a register.
    fn in_register(&mut self, constant: Id) -> Id {
        let (m, thread) = (self.m, self.builtin(BuiltIn::LocalInvocationIndex, 1));
        let small = m.integer(spirv::Op::IAdd, thread, self.push_constant(0));
        let large = m.apply(spirv::Op::Not, m.uint(), &[small]);
        m.glsl(spirv::GlslStd450Op::UMin, m.uint(), &[constant, large])
    }

    /// The same word, by a route that a driver cannot follow. NVIDIA's drops a rounding to `f16`
    /// whose result it sees widened again. There are fewer than 2^31 blocks.
    fn disguised(&self, word: Id) -> Id {
        let zero = self.m.offset(spirv::Op::ShiftRightLogical, self.push_constant(0), 31);
        self.m.integer(spirv::Op::IAdd, word, zero)
    }

    fn skip_surplus(&mut self) {
        let m = self.m;
        let args = [self.special(Special::BlockIndex), self.push_constant(0)];
        let surplus = m.apply(spirv::Op::UGreaterThanEqual, m.scalar(Type::Bool), &args);
        let [leave, stay] = [m.id(), m.id()];
        m.effect(spirv::Op::SelectionMerge, operands![stay, SelectionControl::NONE]);
        m.effect(spirv::Op::BranchConditional, operands![surplus, leave, stay]);
        m.begin_block(leave);
        m.effect(spirv::Op::Return, Vec::new());
        m.begin_block(stay);
    }

    /// Ends the current block by a branch to `target`, and starts the block `next`.
    fn branch(&self, target: Id, next: Id) {
        self.m.effect(spirv::Op::Branch, operands![target]);
        self.m.begin_block(next);
    }

    fn block(&mut self, block: &[Stmt]) -> Result<(), Error> {
        let m = self.m;
        for stmt in block {
            match stmt {
                Stmt::Inst(inst) => {
                    for (result, id) in inst.results.iter().zip(self.inst(inst)?) {
                        self.values[result.0 as usize] = id;
                    }
                }
                Stmt::If { condition, then, otherwise } => {
                    let [first, second, merge] = [(); 3].map(|()| m.id());
                    m.effect(spirv::Op::SelectionMerge, operands![merge, SelectionControl::NONE]);
                    let condition = self.id_of(*condition);
                    m.effect(spirv::Op::BranchConditional, operands![condition, first, second]);
                    m.begin_block(first);
                    self.block(then)?;
                    self.branch(merge, second);
                    self.block(otherwise)?;
                    self.branch(merge, merge);
                }
                Stmt::Loop { header, condition, body } => {
                    if let Some((fragment, next)) = gemmc_ir::callback_of(header) {
                        self.callback_loop(fragment, next, [&header[1..], body])?;
                        continue;
                    }
                    // Left to itself, the driver takes seconds to unroll a loop on tiles.
                    let control =
                        if self.has_tiles { LoopControl::DONT_UNROLL } else { LoopControl::NONE };
                    let [top, test, work, again, merge] = [(); 5].map(|()| m.id());
                    self.branch(top, top);
                    m.effect(spirv::Op::LoopMerge, operands![merge, again, control]);
                    self.branch(test, test);
                    self.block(header)?;
                    let condition = self.id_of(*condition);
                    m.effect(spirv::Op::BranchConditional, operands![condition, work, merge]);
                    m.begin_block(work);
                    self.block(body)?;
                    self.branch(again, again);
                    self.branch(top, merge);
                }
            }
        }
        Ok(())
    }

    fn inst(&mut self, inst: &Inst) -> Result<Vec<Id>, Error> {
        let m = self.m;
        let args: Vec<Id> = inst.args.iter().map(|&arg| self.id_of(arg)).collect();
        let ty = inst.results.first().map_or(Type::Word, |&value| self.function.type_of(value));
        let subgroup = || m.word(Scope::Subgroup as u32);
        let result = match inst.op {
            Op::Const(bits) => {
                self.constants.insert(inst.results[0], bits as u32);
                m.constant(ty, bits as u32)
            }
            Op::Param(index) => {
                let word = self.push_constant(self.ordinal(index));
                if ty == Type::F32 {
                    m.apply(spirv::Op::Bitcast, m.scalar(ty), &[word])
                } else {
                    word
                }
            }
            Op::Special(which) => self.special(which),
            Op::Alu(Alu::Permute) => {
                alu::permute(m, [args[0], args[1]], self.constants[&inst.args[2]])
            }
            Op::Alu(Alu::AndOr)
                if self.constants.contains_key(&inst.args[1])
                    && self
                        .constants
                        .get(&inst.args[2])
                        .is_some_and(|&bits| bits < MOST_HIDDEN) =>
            {
                alu::emit(m, Alu::AndOr, ty, ty, &[args[0], args[1], self.in_register(args[2])])?
            }
            Op::Alu(op @ Alu::UnpackHalf { .. }) if self.rounded.contains(&inst.args[0]) => {
                alu::emit(m, op, Type::Word, ty, &[self.disguised(args[0])])?
            }
            Op::Alu(op) => {
                if let Alu::PackHalves(_) = op {
                    self.rounded.insert(inst.results[0]);
                }
                alu::emit(m, op, self.function.type_of(inst.args[0]), ty, &args)?
            }
            Op::Get(var) => m.apply(spirv::Op::Load, m.scalar(ty), &[self.var(var.0)]),
            Op::Load(access) => return Ok(self.load(access, args[0])),
            Op::Mma(mma) => return self.mma(mma, &args),
            Op::AtomicAdd(space) => self.atomic_add(space, args[0], args[1]),
            Op::Shuffle(how) => {
                m.require(Capability::GroupNonUniformShuffle);
                let op = match how {
                    Shuffle::Xor => spirv::Op::GroupNonUniformShuffleXor,
                    Shuffle::Index => spirv::Op::GroupNonUniformShuffle,
                };
                m.apply(op, m.scalar(ty), &[subgroup(), args[0], args[1]])
            }
            Op::SubgroupSum => {
                m.require(Capability::GroupNonUniformArithmetic);
                let operands = operands![subgroup(), GroupOperation::Reduce, args[0]];
                m.inst(spirv::Op::GroupNonUniformFAdd, m.scalar(ty), operands)
            }
            _ => return self.effect(&inst.op, &args).map(|()| Vec::new()),
        };
        Ok(vec![result])
    }

    fn effect(&mut self, op: &Op, args: &[Id]) -> Result<(), Error> {
        let m = self.m;
        let (shared, buffers) =
            (MemorySemantics::WORKGROUP_MEMORY, MemorySemantics::UNIFORM_MEMORY);
        match *op {
            Op::Set(var) => m.effect(spirv::Op::Store, operands![self.var(var.0), args[0]]),
            Op::Store(access) => self.store(access, args[0], &args[1..]),
            Op::Barrier { global: false } => self.barrier(Scope::Workgroup, shared),
            Op::Barrier { global: true } => self.barrier(Scope::Workgroup, shared | buffers),
            Op::SubgroupBarrier => self.barrier(Scope::Subgroup, shared),
            Op::DeviceFence => {
                let operands = operands![self.device_scope(), self.ordering(buffers)];
                m.effect(spirv::Op::MemoryBarrier, operands);
            }
            // Launches never overlap.
            Op::WaitForPrevious | Op::ReleaseNext => {}
            Op::Fragment(ref op) => self.fragment_op(op, args)?,
            _ => return Err(Error::Internal(format!("SPIR-V has no {op:?}"))),
        }
        Ok(())
    }

    fn var(&mut self, var: u32) -> Id {
        let (m, ty) = (self.m, self.function.vars[var as usize]);
        *self.vars.entry(var).or_insert_with(|| m.local(m.scalar(ty)))
    }

    fn ordering(&self, memory: MemorySemantics) -> Id {
        let mut semantics = memory | MemorySemantics::ACQUIRE_RELEASE;
        if self.vulkan_model {
            semantics |= MemorySemantics::MAKE_AVAILABLE | MemorySemantics::MAKE_VISIBLE;
        }
        self.m.word(semantics.bits())
    }

    fn device_scope(&self) -> Id {
        self.m.word(if self.vulkan_model { Scope::QueueFamily } else { Scope::Device } as u32)
    }

    fn barrier(&self, scope: Scope, memory: MemorySemantics) {
        let scope = self.m.word(scope as u32);
        self.m.effect(spirv::Op::ControlBarrier, operands![scope, scope, self.ordering(memory)]);
    }
}
