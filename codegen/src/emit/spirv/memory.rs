//! Byte-addressed memory on arrays of 32-bit words.
//!
//! A buffer is declared once for each width at which it is accessed. Shared memory cannot be, so
//! it is an array of the widest vector that is accessed, and narrower accesses pick components.
//! Where a load would pick them at run time, it is an array of words.

use super::Emitter;
use super::module::{Id, Module, ids, operands};
use gemmc_ir::{Access, Caching, FragmentOp, Function, Op as IrOp, Space, TileOp};
use rspirv::dr::Operand;
use rspirv::spirv::{Decoration, GlslStd450Op, MemoryAccess, Op, Scope, StorageClass};
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Arrays {
    /// By space and the bytes of an element.
    variables: FxHashMap<(Space, u32), Id>,
    shared_element: u32,
    coherent: FxHashSet<Space>,
    /// Loads of the others are cheaper.
    written: FxHashSet<Space>,
}

impl Arrays {
    pub fn new(m: &Module, function: &Function) -> Arrays {
        let (mut shared_element, mut is_loose) = (4, false);
        let (mut coherent, mut written) = (FxHashSet::default(), FxHashSet::default());
        function.for_each_inst(|inst| {
            match inst.op {
                IrOp::Load(access) | IrOp::Store(access) if access.space == Space::Shared => {
                    shared_element = shared_element.max(access.bytes.into());
                    is_loose |= matches!(inst.op, IrOp::Load(_)) && access.base_align < 16;
                }
                IrOp::Load(access) | IrOp::Store(access) if access.caching == Caching::Coherent => {
                    coherent.insert(access.space);
                }
                _ => {}
            }
            written.extend(match inst.op {
                IrOp::Store(Access { space, .. }) | IrOp::AtomicAdd(space) => Some(space),
                IrOp::Fragment(FragmentOp::Tile(_, TileOp::Write { buffer, .. })) => {
                    Some(Space::Buffer(buffer))
                }
                _ => None,
            });
        });
        if !function.fragments.is_empty() {
            shared_element = 16;
        } else if is_loose {
            shared_element = 4;
        }

        let mut variables = FxHashMap::default();
        if function.shared_bytes > 0 {
            let length = function.shared_bytes.div_ceil(shared_element);
            let array = m.array(m.vector(m.uint(), shared_element / 4), length);
            let variable = m.global(StorageClass::Workgroup, array, None);
            variables.insert((Space::Shared, shared_element), variable);
        }
        Arrays { variables, shared_element, coherent, written }
    }
}

/// A byte address as a value plus a constant. Drivers fold the constant into the instruction.
#[derive(Clone, Copy)]
pub struct Address {
    space: Space,
    base: Id,
    base_align: u32,
    displacement: u32,
}

impl Address {
    /// Moves into `base` whatever part of the displacement could carry past a multiple of `unit`.
    fn aligned(self, m: &Module, unit: u32) -> Address {
        if self.base_align >= unit {
            return self;
        }
        let odd = self.displacement % unit;
        let base = m.offset(Op::IAdd, self.base, odd);
        Address { base, displacement: self.displacement - odd, ..self }
    }

    /// `address / unit`.
    fn index(self, m: &Module, unit: u32) -> Id {
        let Address { base, displacement, .. } = self.aligned(m, unit);
        // A driver joins accesses to shared memory where it can see how they are aligned.
        let coarse = if self.space == Space::Shared { self.base_align.max(unit) } else { unit };
        let mut index = m.offset(Op::ShiftRightLogical, base, coarse.ilog2());
        if self.space == Space::Shared {
            // This changes no index in range. It keeps a driver from moving the displacement in
            // before the shift, where it costs two instructions.
            index = m.glsl(GlslStd450Op::UMin, m.uint(), &[index, m.word(0xffff)]);
            index = m.offset(Op::ShiftLeftLogical, index, (coarse / unit).ilog2());
        }
        m.offset(Op::IAdd, index, displacement / unit)
    }

    /// `address % unit`, as a constant if it is known and a value if not.
    fn remainder(self, m: &Module, unit: u32) -> Result<u32, Id> {
        if self.base_align >= unit {
            return Ok(self.displacement % unit);
        }
        Err(m.integer(Op::BitwiseAnd, self.aligned(m, unit).base, m.word(unit - 1)))
    }

    /// The position of the addressed byte's lowest bit in its word.
    fn bit(self, m: &Module) -> Id {
        match self.remainder(m, 4) {
            Ok(byte) => m.word(8 * byte),
            Err(byte) => m.offset(Op::ShiftLeftLogical, byte, 3),
        }
    }

    fn plus(self, bytes: u32) -> Address {
        Address { displacement: self.displacement + bytes, ..self }
    }
}

impl Emitter<'_> {
    pub(super) fn address(&self, space: Space, offset: Id, base_align: u32) -> Address {
        let base = match space {
            Space::Buffer(buffer) => self.m.integer(Op::IAdd, self.buffer_start(buffer), offset),
            Space::Shared | Space::Constant => offset,
        };
        Address { space, base, base_align, displacement: 0 }
    }

    /// The bytes of an element of the array through which `bytes` of `space` are accessed.
    fn element_bytes(&self, space: Space, bytes: u32) -> u32 {
        match space {
            Space::Buffer(_) => bytes,
            Space::Shared => self.memory.shared_element,
            Space::Constant => 4,
        }
    }

    fn variable(&mut self, space: Space, element_bytes: u32) -> Id {
        if let Some(&variable) = self.memory.variables.get(&(space, element_bytes)) {
            return variable;
        }
        let variable = match space {
            Space::Buffer(buffer) => self.declare_buffer(buffer, element_bytes),
            Space::Shared | Space::Constant => self.declare_constants(),
        };
        self.memory.variables.insert((space, element_bytes), variable);
        variable
    }

    fn declare_buffer(&self, buffer: u32, element_bytes: u32) -> Id {
        let m = self.m;
        let element = m.vector(m.uint(), element_bytes / 4);
        let array = m.declare_distinct(Op::TypeRuntimeArray, None, operands![element]);
        m.decorate_with(array, Decoration::ArrayStride, element_bytes);
        let variable = m.global(StorageClass::StorageBuffer, m.block(&[array], 0), None);
        m.decorate_with(variable, Decoration::DescriptorSet, 0u32);
        m.decorate_with(variable, Decoration::Binding, self.ordinal(buffer));
        if !self.is_written(Space::Buffer(buffer)) {
            m.decorate(variable, Decoration::NonWritable);
        }
        if !self.vulkan_model && self.memory.coherent.contains(&Space::Buffer(buffer)) {
            m.decorate(variable, Decoration::Coherent);
        }
        m.decorate(variable, Decoration::Aliased)
    }

    fn declare_constants(&self) -> Id {
        let m = self.m;
        let words: Vec<Id> = self.function.constants.iter().map(|&word| m.word(word)).collect();
        let array = m.array(m.uint(), words.len() as u32);
        let initial = m.declare(Op::ConstantComposite, Some(array), ids(&words));
        m.decorate(m.global(StorageClass::Private, array, Some(initial)), Decoration::NonWritable)
    }

    fn is_written(&self, space: Space) -> bool {
        space == Space::Shared
            || self.memory.written.contains(&space)
            || self.memory.coherent.contains(&space)
    }

    /// A pointer to the `bytes` that hold `at`: one word, or a whole element of its array.
    pub(super) fn pointer(&mut self, at: Address, bytes: u32) -> Id {
        let (m, element) = (self.m, self.element_bytes(at.space, bytes));
        let variable = self.variable(at.space, element);
        let (class, mut path) = match at.space {
            Space::Buffer(_) => (StorageClass::StorageBuffer, vec![variable, m.word(0)]),
            Space::Shared => (StorageClass::Workgroup, vec![variable]),
            Space::Constant => (StorageClass::Private, vec![variable]),
        };
        path.push(at.index(m, element));
        if bytes < element {
            path.push(match at.remainder(m, element) {
                Ok(byte) => m.word(byte / 4),
                Err(byte) => m.offset(Op::ShiftRightLogical, byte, 2),
            });
        }
        m.apply(Op::AccessChain, m.pointer(class, m.vector(m.uint(), bytes / 4)), &path)
    }

    /// Under Vulkan's memory model, what lets barriers order an access. `publish` is how a
    /// coherent one passes the caches.
    pub(super) fn memory_operands(&self, space: Space, publish: MemoryAccess) -> Vec<Operand> {
        match (self.vulkan_model && self.is_written(space), self.memory.coherent.contains(&space)) {
            (false, _) => Vec::new(),
            (true, false) => operands![MemoryAccess::NON_PRIVATE_POINTER],
            (true, true) => {
                operands![MemoryAccess::NON_PRIVATE_POINTER | publish, self.device_scope()]
            }
        }
    }

    /// Where an access starts, and the bytes of each piece in which it is made.
    fn pieces(&self, access: Access, offset: Id) -> (Address, u32) {
        let at = self.address(access.space, offset, access.base_align.into());
        let bytes = u32::from(access.bytes).max(4);
        let piece = if self.element_bytes(access.space, bytes) == bytes { bytes } else { 4 };
        (at.plus(access.displacement), piece)
    }

    pub(super) fn load(&mut self, access: Access, offset: Id) -> Vec<Id> {
        let (m, (at, piece)) = (self.m, self.pieces(access, offset));
        let mut words = Vec::new();
        for start in (0..access.bytes.into()).step_by(piece as usize) {
            let mut operands = operands![self.pointer(at.plus(start), piece)];
            operands.extend(self.memory_operands(at.space, MemoryAccess::MAKE_POINTER_VISIBLE));
            let loaded = m.inst(Op::Load, m.vector(m.uint(), piece / 4), operands);
            let extract =
                |lane: u32| m.inst(Op::CompositeExtract, m.uint(), operands![loaded, lane]);
            match piece {
                4 => words.push(loaded),
                _ => words.extend((0..piece / 4).map(extract)),
            }
        }
        if access.bytes < 4 {
            let shifted = m.integer(Op::ShiftRightLogical, words[0], at.bit(m));
            words[0] = m.integer(Op::BitwiseAnd, shifted, lane_mask(m, access));
        }
        words
    }

    pub(super) fn store(&mut self, access: Access, offset: Id, words: &[Id]) {
        let (m, (at, piece)) = (self.m, self.pieces(access, offset));
        if access.bytes < 4 {
            let (pointer, mask, bit) = (self.pointer(at, 4), lane_mask(m, access), at.bit(m));
            let lane = m.integer(Op::BitwiseAnd, words[0], mask);
            let others = m.apply(Op::Not, m.uint(), &[m.integer(Op::ShiftLeftLogical, mask, bit)]);
            self.atomic(Op::AtomicAnd, at.space, pointer, others);
            self.atomic(
                Op::AtomicOr,
                at.space,
                pointer,
                m.integer(Op::ShiftLeftLogical, lane, bit),
            );
            return;
        }
        for (index, words) in words.chunks(piece as usize / 4).enumerate() {
            let value = match words {
                &[word] => word,
                _ => m.apply(Op::CompositeConstruct, m.vector(m.uint(), piece / 4), words),
            };
            let mut operands = operands![self.pointer(at.plus(index as u32 * piece), piece), value];
            operands.extend(self.memory_operands(at.space, MemoryAccess::MAKE_POINTER_AVAILABLE));
            m.effect(Op::Store, operands);
        }
    }

    pub(super) fn atomic_add(&mut self, space: Space, offset: Id, amount: Id) -> Id {
        let pointer = self.pointer(self.address(space, offset, 4), 4);
        self.atomic(Op::AtomicIAdd, space, pointer, amount)
    }

    fn atomic(&self, op: Op, space: Space, pointer: Id, operand: Id) -> Id {
        let m = self.m;
        let scope = match space {
            Space::Shared => m.word(Scope::Workgroup as u32),
            _ => self.device_scope(),
        };
        let relaxed = m.word(0);
        m.apply(op, m.uint(), &[pointer, scope, relaxed, operand])
    }
}

fn lane_mask(m: &Module, access: Access) -> Id {
    m.word((1 << (8 * access.bytes)) - 1)
}
