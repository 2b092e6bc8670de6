//! Builds the kernel function: its signature, attributes and control flow.

use super::ir::{Ir, unnamed};
use super::llvm::Opcode::{Add, And, LShr, Mul};
use super::llvm::{self, Block, Ordering, Predicate, Ty, Val};
use super::{internal, loads};
use crate::{Arch, Error};
use gemmc_bundle::{AMDGPU_GRID_WIDTH, ENTRY_POINT};
use gemmc_ir::{Function, Inst, Op, Param, Space, Special, Stmt, Type, Value};
use std::collections::HashMap;

const KERNEL_CALLING_CONVENTION: u32 = 91;
const GLOBAL_SPACE: u32 = 1;
const SIMDS_PER_PROCESSOR: u32 = 4;

/// Instructions after which a load from LDS starts a new scheduling region. Left alone, LLVM
/// moves all of a step's loads to its start, and then spills them.
const LONGEST_REGION: u32 = 64;

/// Inputs that the hardware need not set up. Without them there are no hidden arguments either.
const UNUSED_INPUTS: [&str; 15] = [
    "completion-action",
    "default-queue",
    "dispatch-id",
    "dispatch-ptr",
    "flat-scratch-init",
    "heap-ptr",
    "hostcall-ptr",
    "implicitarg-ptr",
    "lds-kernel-id",
    "multigrid-sync-arg",
    "queue-ptr",
    "cluster-id-z",
    "workgroup-id-z",
    "workitem-id-y",
    "workitem-id-z",
];

pub(super) struct Kernel<'a, 'c> {
    pub ir: Ir<'c>,
    pub function: &'a Function,
    pub arch: &'a Arch,
    pub params: Vec<Val<'c>>,
    /// Constants that are kept in vector registers, by their bits.
    pub pinned: HashMap<u64, Val<'c>>,
    entry: Val<'c>,
    values: Vec<Val<'c>>,
    vars: Vec<Val<'c>>,
}

pub(super) fn build(ir: Ir, function: &Function, arch: &Arch) -> Result<(), Error> {
    // Version 6 adds nothing to 5 but generic processors.
    let version = if arch.processor().ends_with("-generic") { 600 } else { 500 };
    ir.add_flag("amdhsa_code_object_version", version);
    let entry = declare(&ir, function)?;
    for (name, value) in attributes(function, arch) {
        ir.add_attribute(entry, &name, &value);
    }
    let (params, values) = (entry.params(), vec![ir.word(0); function.values.len()]);
    let (pinned, vars) = Default::default();
    Kernel { ir, function, arch, params, pinned, entry, values, vars }.body()
}

fn llvm_type<'c>(ir: &Ir<'c>, ty: Type) -> Ty<'c> {
    match ty {
        Type::Bool => ir.int(1),
        Type::Word => ir.i32(),
        Type::Wide => ir.int(64),
        Type::F32 => ir.f32(),
    }
}

fn declare<'c>(ir: &Ir<'c>, function: &Function) -> Result<Val<'c>, Error> {
    let param_type = |param: &Param| match param {
        Param::Scalar(ty) => Ok(llvm_type(ir, *ty)),
        Param::Buffer { .. } => Ok(ir.pointer(GLOBAL_SPACE)),
        Param::TensorMap => Err(internal("AMDGPU has no tensor maps")),
    };
    let params: Vec<Ty> = function.params.iter().map(param_type).collect::<Result<_, _>>()?;
    let entry = ir.add_function(ENTRY_POINT, ir.void().function(&params));
    llvm::SetFunctionCallConv(entry, KERNEL_CALLING_CONVENTION);
    llvm::SetVisibility(entry, llvm::PROTECTED);
    Ok(entry)
}

pub(super) fn lanes(arch: &Arch) -> u32 {
    arch.subgroup_size.unwrap_or(32)
}

fn attributes(function: &Function, arch: &Arch) -> Vec<(String, String)> {
    let threads = function.threads;
    let waves = function.blocks_per_sm * threads.div_ceil(lanes(arch));
    let settings = [
        ("amdgpu-flat-work-group-size", format!("{threads},{threads}")),
        ("amdgpu-waves-per-eu", waves.div_ceil(SIMDS_PER_PROCESSOR).clamp(1, 8).to_string()),
        // Sums stay in ordinary registers, where they can be scaled without copies.
        ("amdgpu-agpr-alloc", "0".to_owned()),
        ("uniform-work-group-size", "true".to_owned()),
    ];
    let unused = UNUSED_INPUTS.map(|input| (format!("amdgpu-no-{input}"), String::new()));
    settings.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(unused).collect()
}

fn is_repeatable(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::Inst(inst) if inst.op.is_pure() || matches!(inst.op, Op::Get(_)))
}

impl<'c> Kernel<'_, 'c> {
    fn body(mut self) -> Result<(), Error> {
        let [start, work, end] = self.new_blocks();
        let ir = self.ir;
        ir.enter(start);
        self.vars = self.function.vars.iter().map(|&ty| ir.local(llvm_type(&ir, ty))).collect();
        self.pin_constants();
        let (block, blocks) = (self.special(Special::BlockIndex), self.params[0]);
        let wanted = llvm::BuildICmp(ir.builder, Predicate::UnsignedLt, block, blocks, unnamed());
        llvm::BuildCondBr(ir.builder, wanted, work, end);
        self.fill(work, &self.function.body, end)?;
        llvm::BuildRet(ir.builder, None);
        Ok(())
    }

    fn new_blocks<const COUNT: usize>(&self) -> [Block<'c>; COUNT] {
        [(); COUNT].map(|()| self.ir.add_block(self.entry))
    }

    /// Builds `block` from `start`, jumps to `next`, and goes on from there.
    fn fill(&mut self, start: Block<'c>, block: &[Stmt], next: Block<'c>) -> Result<(), Error> {
        self.ir.enter(start);
        self.block(block)?;
        self.jump(next);
        Ok(())
    }

    fn jump(&self, next: Block<'c>) {
        llvm::BuildBr(self.ir.builder, next);
        self.ir.enter(next);
    }

    fn fork(&self, condition: Value, yes: Block<'c>, no: Block<'c>) {
        llvm::BuildCondBr(self.ir.builder, self.values[condition.0 as usize], yes, no);
    }

    /// LLVM's scheduler moves nothing across this.
    fn end_region(&self) {
        self.ir.call("llvm.amdgcn.sched.barrier", self.ir.void(), &[self.ir.word(0)]);
    }

    fn define(&mut self, inst: &Inst, values: Vec<Val<'c>>) {
        for (result, value) in inst.results.iter().zip(values) {
            self.values[result.0 as usize] = value;
        }
    }

    /// Issues all the loads among `stmts` before anything touches what one of them gives.
    fn start_loads(&mut self, stmts: &[Stmt]) -> Result<(), Error> {
        let mut pending = Vec::new();
        for stmt in stmts {
            let Stmt::Inst(inst) = stmt else { continue };
            match &inst.op {
                Op::Load(access) => {
                    let offset = self.values[inst.args[0].0 as usize];
                    pending.push((inst, access, self.load(access, offset)));
                }
                _ => self.define(inst, self.inst(inst)?),
            }
        }
        if !pending.is_empty() {
            self.end_region();
        }
        for (inst, access, pieces) in pending {
            self.define(inst, self.loaded_words(access, &pieces));
        }
        Ok(())
    }

    /// The body of a loop. Its first loads go out together, and it waits once for those that its
    /// last round prefetched.
    fn round(&mut self, body: &[Stmt]) -> Result<(), Error> {
        let (leading, body) = body.split_at(loads::leading(body));
        self.start_loads(leading)?;
        let Some(first) = body.iter().position(loads::is_prefetch) else { return self.block(body) };
        self.block(&body[..first])?;
        self.wait_for_memory();
        self.block(&body[first..])
    }

    fn block(&mut self, block: &[Stmt]) -> Result<(), Error> {
        let mut region = 0;
        for stmt in block {
            match stmt {
                Stmt::Inst(inst) => {
                    region += 1;
                    let reads_lds = matches!(inst.op, Op::Load(it) if it.space == Space::Shared);
                    if reads_lds && region > LONGEST_REGION {
                        self.end_region();
                        region = 0;
                    }
                    self.define(inst, self.inst(inst)?);
                }
                Stmt::If { condition, then, otherwise } => {
                    let [yes, no, end] = self.new_blocks();
                    self.fork(*condition, yes, no);
                    self.fill(yes, then, end)?;
                    self.fill(no, otherwise, end)?;
                }
                Stmt::Loop { header, condition, body } if header.iter().all(is_repeatable) => {
                    self.loop_tested_last(header, *condition, body)?;
                }
                Stmt::Loop { header, condition, body } => {
                    let [top, inside, end] = self.new_blocks();
                    self.jump(top);
                    self.block(header)?;
                    self.fork(*condition, inside, end);
                    self.fill(inside, body, top)?;
                    self.ir.enter(end);
                }
            }
        }
        Ok(())
    }

    /// LLVM copies every variable twice in each round of a loop that leaves from its top. The
    /// header is built again wherever its values are wanted, and what goes unused is dropped.
    fn loop_tested_last(
        &mut self,
        header: &[Stmt],
        condition: Value,
        body: &[Stmt],
    ) -> Result<(), Error> {
        let [inside, end] = self.new_blocks();
        self.block(header)?;
        self.fork(condition, inside, end);
        self.ir.enter(inside);
        self.block(header)?;
        self.round(body)?;
        self.block(header)?;
        self.fork(condition, inside, end);
        self.ir.enter(end);
        self.block(header)
    }

    fn inst(&self, inst: &Inst) -> Result<Vec<Val<'c>>, Error> {
        let args: Vec<Val> = inst.args.iter().map(|arg| self.values[arg.0 as usize]).collect();
        let result_type = || llvm_type(&self.ir, self.function.type_of(inst.results[0]));
        let value = match &inst.op {
            Op::Const(bits) if result_type() == self.ir.f32() => {
                self.ir.bitcast(self.ir.word(*bits as u32), result_type())
            }
            Op::Const(bits) => result_type().constant(*bits),
            Op::Param(index) => self.params[*index as usize],
            Op::Special(which) => self.special(*which),
            Op::Alu(alu) => self.arithmetic(*alu, self.function.type_of(inst.args[0]), &args)?,
            Op::Get(var) => self.ir.load(result_type(), self.vars[var.0 as usize]),
            Op::AtomicAdd(space) => self.atomic_add(*space, args[0], args[1]),
            Op::Shuffle(how) => self.shuffle(*how, args[0], args[1]),
            Op::SubgroupSum => self.subgroup_sum(args[0]),
            Op::Load(access) => return Ok(self.loaded_words(access, &self.load(access, args[0]))),
            Op::Mma(mma) => return self.multiply(mma, &args),
            op => return self.effect(op, &args).map(|()| Vec::new()),
        };
        Ok(vec![value])
    }

    fn effect(&self, op: &Op, args: &[Val<'c>]) -> Result<(), Error> {
        match op {
            Op::Set(var) => _ = self.ir.store(self.vars[var.0 as usize], args[0]),
            Op::Store(access) => self.store(access, args[0], &args[1..]),
            Op::Barrier { global } => self.barrier("llvm.amdgcn.s.barrier", "workgroup", *global),
            Op::SubgroupBarrier => self.barrier("llvm.amdgcn.wave.barrier", "wavefront", false),
            Op::DeviceFence => _ = self.fence(Ordering::AcquireRelease, "agent"),
            Op::WaitForPrevious | Op::ReleaseNext => {}
            op => return Err(internal(format!("AMDGPU has no {op:?}"))),
        }
        Ok(())
    }

    pub fn special(&self, which: Special) -> Val<'c> {
        let (ir, lanes) = (&self.ir, lanes(self.arch));
        let id = |name: &str| ir.call(&format!("llvm.amdgcn.{name}"), ir.i32(), &[]);
        match which {
            Special::ThreadIndex => id("workitem.id.x"),
            Special::BlockIndex => {
                let above = ir.binary(Mul, id("workgroup.id.y"), ir.word(AMDGPU_GRID_WIDTH));
                ir.binary(Add, above, id("workgroup.id.x"))
            }
            Special::LaneIndex => ir.binary(And, id("workitem.id.x"), ir.word(lanes - 1)),
            Special::SubgroupIndex => {
                let index = ir.binary(LShr, id("workitem.id.x"), ir.word(lanes.ilog2()));
                ir.call("llvm.amdgcn.readfirstlane.i32", ir.i32(), &[index])
            }
            Special::SubgroupSize => ir.word(lanes),
        }
    }
}
