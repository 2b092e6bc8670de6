//! Loads, stores, atomics and fences.

use super::ir::unnamed;
use super::kernel::Kernel;
use super::llvm::Opcode::{Trunc, ZExt};
use super::llvm::{self, Linkage, Ordering, Ty, Val};
use gemmc_ir::{Access, Caching, MatrixUnit, Op, Space};
use std::ffi::CStr;

pub(super) const SHARED_SYMBOL: &CStr = c"gemmc_shared";
const CONSTANTS_SYMBOL: &CStr = c"gemmc_constants";
const SHARED_SPACE: u32 = 3;
const CONSTANT_SPACE: u32 = 4;

/// Coherent accesses are atomic, and these are the widest that there are.
const ATOMIC_BYTES: u8 = 8;

impl<'c> Kernel<'_, 'c> {
    fn shared(&self) -> Val<'c> {
        llvm::GetNamedGlobal(self.ir.module, SHARED_SYMBOL.into()).unwrap_or_else(|| {
            let ty = llvm::ArrayType2(self.ir.int(8), self.function.shared_bytes.into());
            let global = self.ir.global(SHARED_SYMBOL, SHARED_SPACE, llvm::GetPoison(ty));
            llvm::SetLinkage(global, Linkage::Internal);
            llvm::SetAlignment(global, 1024);
            global
        })
    }

    fn constants(&self) -> Val<'c> {
        llvm::GetNamedGlobal(self.ir.module, CONSTANTS_SYMBOL.into()).unwrap_or_else(|| {
            let words = self.ir.words(&self.function.constants);
            let global = self.ir.global(CONSTANTS_SYMBOL, CONSTANT_SPACE, words);
            llvm::SetGlobalConstant(global, 1);
            llvm::SetLinkage(global, Linkage::Internal);
            llvm::SetAlignment(global, 16);
            global
        })
    }

    fn address(&self, space: Space, offset: Val<'c>) -> Val<'c> {
        let base = match space {
            Space::Buffer(index) => self.params[index as usize],
            Space::Shared => self.shared(),
            Space::Constant => self.constants(),
        };
        self.ir.offset(base, offset)
    }

    /// The type, size and addresses of the instructions that make up `access`.
    fn pieces(&self, access: &Access, offset: Val<'c>) -> (Ty<'c>, u8, Vec<Val<'c>>) {
        let (ir, atomic) = (&self.ir, access.caching == Caching::Coherent);
        let bytes = if atomic { access.bytes.min(ATOMIC_BYTES) } else { access.bytes };
        let ty = match bytes < 4 || atomic {
            true => ir.int(8 * u32::from(bytes)),
            false => ir.i32().vector(usize::from(bytes / 4)),
        };
        let base = self.address(access.space, offset);
        let starts = (0..u32::from(access.bytes)).step_by(bytes.into());
        (ty, bytes, starts.map(|at| ir.offset(base, ir.word(access.displacement + at))).collect())
    }

    fn qualify(&self, inst: Val<'c>, bytes: u8, caching: Caching) {
        llvm::SetAlignment(inst, bytes.into());
        if caching == Caching::Coherent {
            llvm::SetOrdering(inst, Ordering::Monotonic);
            self.ir.set_scope(inst, "agent");
        }
    }

    /// What each instruction gives, for [`Kernel::loaded_words`].
    pub fn load(&self, access: &Access, offset: Val<'c>) -> Vec<Val<'c>> {
        let (ir, (ty, bytes, addresses)) = (&self.ir, self.pieces(access, offset));
        let load = |address| {
            let value = ir.load(ty, address);
            self.qualify(value, bytes, access.caching);
            if access.caching == Caching::Streamed {
                ir.annotate(value, "invariant.load", &[]);
                ir.annotate(value, "nontemporal", &[llvm::ValueAsMetadata(ir.word(1))]);
            }
            value
        };
        addresses.into_iter().map(load).collect()
    }

    pub fn loaded_words(&self, access: &Access, pieces: &[Val<'c>]) -> Vec<Val<'c>> {
        let (ir, count) = (&self.ir, usize::from(access.bytes) / pieces.len() / 4);
        let words = |&piece: &Val<'c>| match count {
            0 => vec![ir.cast(ZExt, piece, ir.i32())],
            _ => ir.split(ir.bitcast(piece, ir.i32().vector(count))),
        };
        pieces.iter().flat_map(words).collect()
    }

    /// Waits for every load from memory, and on CDNA for every store too. Each generation lays
    /// out the operand of `s_waitcnt vmcnt(0)` in its own way.
    pub fn wait_for_memory(&self) {
        let ir = &self.ir;
        let (name, operand) = match self.arch.matrix_unit() {
            Some(MatrixUnit::Cdna3) => ("llvm.amdgcn.s.waitcnt", ir.word(0x0f70)),
            Some(MatrixUnit::Rdna3) => ("llvm.amdgcn.s.waitcnt", ir.word(0x03f7)),
            Some(MatrixUnit::Rdna4) => ("llvm.amdgcn.s.wait.loadcnt", ir.int(16).constant(0)),
            _ => ("llvm.amdgcn.s.waitcnt", ir.word(0x3f70)),
        };
        ir.call(name, ir.void(), &[operand]);
    }

    pub fn store(&self, access: &Access, offset: Val<'c>, words: &[Val<'c>]) {
        let (ir, (ty, bytes, addresses)) = (&self.ir, self.pieces(access, offset));
        for (address, words) in addresses.into_iter().zip(words.chunks(bytes.div_ceil(4).into())) {
            let value = if bytes < 4 { ir.cast(Trunc, words[0], ty) } else { ir.join(words, ty) };
            self.qualify(ir.store(address, value), bytes, access.caching);
        }
    }

    pub fn atomic_add(&self, space: Space, offset: Val<'c>, amount: Val<'c>) -> Val<'c> {
        let (builder, address) = (self.ir.builder, self.address(space, offset));
        let old = llvm::BuildAtomicRMW(
            builder,
            llvm::ATOMIC_ADD,
            address,
            amount,
            Ordering::Monotonic,
            0,
        );
        self.ir.set_scope(old, if space == Space::Shared { "workgroup" } else { "agent" });
        old
    }

    /// Unless `global`, loads from buffers stay in flight across it.
    pub fn barrier(&self, intrinsic: &str, scope: &str, global: bool) {
        let ir = &self.ir;
        let fence = |ordering| {
            let fence = self.fence(ordering, scope);
            if !global {
                ir.annotate(
                    fence,
                    "mmra",
                    &["amdgpu-synchronize-as", "local"].map(|it| ir.text(it)),
                );
            }
        };
        fence(Ordering::Release);
        // On CDNA a block's waves share a cache, so LLVM lets none wait here for its stores. A
        // device fence after the barrier waits only for those of its own wave.
        if global && self.arch.matrix_unit() == Some(MatrixUnit::Cdna3) && self.publishes() {
            self.wait_for_memory();
        }
        ir.call(intrinsic, ir.void(), &[]);
        fence(Ordering::Acquire);
    }

    /// Whether it hands results to another block.
    fn publishes(&self) -> bool {
        let mut found = false;
        self.function.for_each_inst(|inst| found |= inst.op == Op::DeviceFence);
        found
    }

    pub fn fence(&self, ordering: Ordering, scope: &str) -> Val<'c> {
        let fence = llvm::BuildFence(self.ir.builder, ordering, 0, unnamed());
        self.ir.set_scope(fence, scope);
        fence
    }
}
