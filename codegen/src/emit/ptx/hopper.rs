//! `mbarrier`s, bulk copies, clusters and `wgmma`.

use super::subgroup::{input_type, matrix_form, sum_type};
use super::{Class, Operand, Printer, list, vector};
use crate::arch::{Arch, AtomKind};
use gemmc_ir::{Alu, HopperOp, Op, SharedOperand, Space, Value, Wgmma};

const COUNTS_BYTES: &str = "mbarrier::complete_tx::bytes";

pub(super) fn exists_on(op: &HopperOp, arch: &Arch) -> bool {
    use HopperOp::*;
    match op {
        BarrierInit
        | BarrierArrive
        | AsyncCopyArrive
        | BarrierWait
        | NamedBarrier
        | NamedArrive
        | Prefetch { .. }
        | Sleep => arch.has.async_copy,
        BarrierArriveRemote | ClusterArrive | ClusterWait | TensorLoad { multicast: true, .. } => {
            arch.has.clusters
        }
        Wgmma(_) | WgmmaFence | WgmmaCommit | WgmmaWait(_) => arch.has_atom(AtomKind::Wgmma),
        SetRegisters { .. } => arch.has.register_trading,
        _ => arch.has.bulk_copy,
    }
}

impl Printer<'_> {
    /// `args` are the operands of `values`.
    pub(super) fn hopper(&mut self, op: &HopperOp, values: &[Value], args: &[Operand]) {
        let mut shared = |index: usize| self.address(Space::Shared, values[index]);
        match op {
            HopperOp::BarrierInit => {
                put!(self, "mbarrier.init.shared.b64 [{}], {}", shared(0), args[1])
            }
            HopperOp::FenceBarrierInit => {
                self.put("fence.mbarrier_init.release.cluster");
                self.put("fence.proxy.async.shared::cta");
            }
            HopperOp::BarrierArrive => put!(self, "mbarrier.arrive.shared.b64 _, [{}]", shared(0)),
            HopperOp::BarrierArriveExpect => {
                put!(self, "mbarrier.arrive.expect_tx.shared.b64 _, [{}], {}", shared(0), args[1])
            }
            HopperOp::AsyncCopyArrive => {
                put!(self, "cp.async.mbarrier.arrive.noinc.shared.b64 [{}]", shared(0))
            }
            HopperOp::BarrierArriveRemote => {
                let barrier = self.remote(values[0], args[1]);
                put!(self, "mbarrier.arrive.shared::cluster.b64 _, [{barrier}]");
            }
            HopperOp::BarrierWait => self.barrier_wait(values[0], args[1]),
            HopperOp::NamedBarrier => put!(self, "bar.sync {}", list(args)),
            HopperOp::NamedArrive => put!(self, "bar.arrive {}", list(args)),
            HopperOp::ClusterArrive => self.put("barrier.cluster.arrive.aligned"),
            HopperOp::ClusterWait => self.put("barrier.cluster.wait.aligned"),
            HopperOp::BulkCopy { buffer, streamed } => self.bulk_copy(*buffer, *streamed, values),
            HopperOp::Prefetch { buffer } => {
                put!(
                    self,
                    "prefetch.global.L2 [{}]",
                    self.address(Space::Buffer(*buffer), values[0])
                )
            }
            HopperOp::Sleep => put!(self, "nanosleep.u32 {}", args[0]),
            HopperOp::PrefetchMap { map } => put!(self, "prefetch.tensormap [%base{map}]"),
            HopperOp::TensorLoad { map, multicast, streamed } => {
                self.tensor_load(*map, *multicast, *streamed, values)
            }
            HopperOp::TensorPrefetch { map } => {
                let (rank, tile) = (args.len(), self.tile(*map, args));
                put!(self, "cp.async.bulk.prefetch.tensor.{rank}d.L2.global {tile}");
            }
            HopperOp::TensorStore { map } => self.tensor_store(*map, values, args),
            HopperOp::BulkCommit => self.put("cp.async.bulk.commit_group"),
            HopperOp::BulkWait(pending) => put!(self, "cp.async.bulk.wait_group.read {pending}"),
            HopperOp::FenceProxy => self.put("fence.proxy.async.shared::cta"),
            HopperOp::StoreMatrix { transposed } => {
                let (to, form) = (shared(0), matrix_form(args.len() - 1, *transposed));
                put!(self, "stmatrix.{form} [{to}], {}", vector(&self.in_registers(&args[1..])));
            }
            HopperOp::Wgmma(product) => self.wgmma(product, values),
            HopperOp::WgmmaFence => self.put("wgmma.fence.sync.aligned"),
            HopperOp::WgmmaCommit => self.put("wgmma.commit_group.sync.aligned"),
            HopperOp::WgmmaWait(pending) => put!(self, "wgmma.wait_group.sync.aligned {pending}"),
            HopperOp::SetRegisters { count, increase } => {
                let direction = if *increase { "inc" } else { "dec" };
                put!(self, "setmaxnreg.{direction}.sync.aligned.u32 {count}");
            }
        }
    }

    /// The address of a shared offset in another block of the cluster.
    fn remote(&mut self, offset: Value, rank: Operand) -> Operand {
        let local = self.address(Space::Shared, offset);
        self.compute(Class::Bits32, "mapa.shared::cluster.u32", format_args!("{local}, {rank}"))
    }

    fn barrier_wait(&mut self, barrier: Value, parity: Operand) {
        let barrier = self.address(Space::Shared, barrier);
        let (retry, done) = (self.new_label(), self.fresh(Class::Predicate));
        self.place(&retry);
        let how = if self.arch.has.bulk_copy { "try" } else { "test" };
        put!(self, "mbarrier.{how}_wait.parity.shared.b64 {done}, [{barrier}], {parity}");
        put!(self, "@!{done} bra {retry}");
    }

    /// The qualifier and last operand that evict a copy's data from L2 first, or nothing.
    fn eviction_hint(&mut self, streamed: bool) -> (&'static str, String) {
        if !streamed {
            return ("", String::new());
        }
        (".L2::cache_hint", format!(", {}", self.policy("evict_first")))
    }

    fn policy(&mut self, priority: &str) -> Operand {
        let opcode = format!("createpolicy.fractional.L2::{priority}.b64");
        self.compute(Class::Bits64, &opcode, format_args!("1.0"))
    }

    /// A GeForce emulates copies to a cluster's memory, and takes gigabytes to do so.
    fn copy_space(&self) -> &'static str {
        if self.arch.has.clusters { "shared::cluster" } else { "shared::cta" }
    }

    fn bulk_copy(&mut self, buffer: u32, streamed: bool, values: &[Value]) {
        let [to, barrier] = [0, 3].map(|index| self.address(Space::Shared, values[index]));
        let from = self.address(Space::Buffer(buffer), values[1]);
        let bytes = self.operand(values[2]);
        let (hint, policy) = self.eviction_hint(streamed);
        let opcode = format!("cp.async.bulk.{}.global.{COUNTS_BYTES}{hint}", self.copy_space());
        put!(self, "{opcode} [{to}], [{from}], {bytes}, [{barrier}]{policy}");
    }

    fn tile(&mut self, map: u32, coordinates: &[Operand]) -> String {
        format!("[%base{map}, {}]", vector(&self.in_registers(coordinates)))
    }

    fn tensor_load(&mut self, map: u32, multicast: bool, streamed: bool, values: &[Value]) {
        let [to, barrier] = [0, 1].map(|index| self.address(Space::Shared, values[index]));
        let mut coordinates = self.operands(&values[2..]);
        let (cast, mask) = match coordinates.pop_if(|_| multicast) {
            Some(mask) => {
                put!(self, "cvt.u16.u32 %low, {}", self.in_register(mask));
                (".multicast::cluster", ", %low")
            }
            None => ("", ""),
        };
        let (rank, tile) = (coordinates.len(), self.tile(map, &coordinates));
        let (hint, policy) = self.eviction_hint(streamed);
        let opcode =
            format!("cp.async.bulk.tensor.{rank}d.{}.global.{COUNTS_BYTES}", self.copy_space());
        put!(self, "{opcode}{cast}{hint} [{to}], {tile}, [{barrier}]{mask}{policy}");
    }

    fn tensor_store(&mut self, map: u32, values: &[Value], args: &[Operand]) {
        let [_, coordinates @ .., streamed] = args else { return };
        let (from, tile) = (self.address(Space::Shared, values[0]), self.tile(map, coordinates));
        let opcode = format!("cp.async.bulk.tensor.{}d.global.shared::cta", coordinates.len());
        if self.constant(values[values.len() - 1]) == Some(0) {
            return put!(self, "{opcode}.bulk_group {tile}, [{from}]");
        }
        let [first, normal] = ["evict_first", "evict_normal"].map(|priority| self.policy(priority));
        let is_streamed =
            self.compute(Class::Predicate, "setp.ne.u32", format_args!("{streamed}, 0"));
        let policy = self.compute(
            Class::Bits64,
            "selp.b64",
            format_args!("{first}, {normal}, {is_streamed}"),
        );
        put!(self, "{opcode}.bulk_group.L2::cache_hint {tile}, [{from}], {policy}");
    }

    fn descriptor(&mut self, layout: SharedOperand, sixteenths: Value) -> Operand {
        let leading = layout.transposed.map_or(1, |bytes| bytes / 16);
        let mode = 8 - layout.swizzle_bytes.ilog2();
        let high = Operand::Integer(((layout.stride_bytes / 16) | (mode << 30)).into());
        // Above its 18 bits, a shared address has the block's rank.
        let base = self.compute(Class::Bits32, "bfe.u32", format_args!("%shared, 4, 14"));
        // With the constants joined, each product of a stage takes one addition.
        let (start, past) = self.split_constant(sixteenths);
        let (start, past) = (self.operand(start), past.wrapping_add(leading << 16));
        put!(self, "add.u32 {base}, {base}, {start}");
        let low = self.compute(Class::Bits32, "add.u32", format_args!("{base}, {past}"));
        self.compute(Class::Bits64, "mov.b64", format_args!("{{{low}, {high}}}"))
    }

    /// A `Word` as the sum of another and a constant.
    fn split_constant(&self, value: Value) -> (Value, u32) {
        let sum = self.definition(value).filter(|inst| inst.op == Op::Alu(Alu::Add));
        let split = sum.and_then(|sum| Some((sum.args[0], self.constant(sum.args[1])? as u32)));
        split.unwrap_or((value, 0))
    }

    fn wgmma(&mut self, product: &Wgmma, args: &[Value]) {
        let (a_args, rest) = args.split_at(args.len() - 2);
        let a = match product.a_shared {
            Some(layout) => self.descriptor(layout, a_args[0]).to_string(),
            None => {
                let words = self.operands(a_args);
                vector(&self.in_registers(&words))
            }
        };
        let b = self.descriptor(product.b_shared, rest[0]);
        let sums: Vec<_> = product.sums.iter().map(|var| self.vars[var.0 as usize]).collect();
        let mut operands = format!("{}, {a}, {b}, {}", vector(&sums), self.operand(rest[1]));
        if product.a.is_float() {
            // Neither operand is negated.
            operands += ", 1, 1";
        }
        if product.a.bits() == 16 {
            for layout in product.a_shared.iter().chain([&product.b_shared]) {
                operands += if layout.transposed.is_some() { ", 1" } else { ", 0" };
            }
        }
        let (n, k) = (2 * sums.len(), 256 / product.a.bits());
        let (sum, a, b) = (sum_type(product.a), input_type(product.a), input_type(product.b));
        put!(self, "wgmma.mma_async.sync.aligned.m64n{n}k{k}.{sum}.{a}.{b} {operands}");
    }
}
