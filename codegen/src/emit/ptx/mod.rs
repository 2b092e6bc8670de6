//! Prints PTX. `ptxas` schedules and allocates registers, so this only chooses instructions.

/// Appends one instruction, under the current guard.
macro_rules! put {
    ($printer:expr, $($format:tt)*) => {{
        let instruction = format!($($format)*);
        $printer.put(&instruction)
    }};
}

mod alu;
mod control;
mod hopper;
mod memory;
mod subgroup;
#[cfg(test)]
mod tests;

use crate::{Arch, Error};
use gemmc_bundle::ENTRY_POINT;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Function, Half, HopperOp, Inst, Op, Param, Space, Special, Type, Value};
use rustc_hash::FxHashMap;
use std::fmt;

pub(super) fn emit(function: &Function, arch: &Arch) -> Result<Vec<u8>, Error> {
    let function = gemmc_ir::expand(function, |alu| lacks(arch, alu));
    let mut printer = Printer::new(&function, arch);
    printer.prologue();
    printer.block(&function.body)?;
    Ok(printer.module().into_bytes())
}

/// The version of PTX that `function` needs, if a driver for CUDA 12.0 does not have it.
pub(super) fn newer_version(function: &Function, arch: &Arch) -> Option<u32> {
    let mut version = None;
    function.for_each_inst(|inst| {
        version = version.max(match &inst.op {
            Op::Hopper(HopperOp::Wgmma(it)) if !it.a.is_float() && it.a != it.b => Some(84),
            Op::Hopper(HopperOp::BulkCopy { .. } | HopperOp::TensorLoad { .. })
                if !arch.has.clusters =>
            {
                Some(86)
            }
            Op::Alu(Alu::E4m3ToHalves | Alu::PackFp8(_)) if arch.capability == 89 => Some(81),
            Op::Mma(it) if it.unit.takes_scales() => Some(88),
            Op::Mma(it) if matches!(it.a, Elem::E4M3 | Elem::E5M2) => Some(84),
            _ => None,
        })
    });
    version
}

/// The major compute capability of the only cards that run `function`, where later ones cannot.
pub(super) fn family(function: &Function, arch: &Arch) -> Option<u32> {
    let mut is_specific = false;
    function.for_each_inst(|inst| {
        is_specific |= matches!(inst.op, Op::Mma(it) if it.unit.takes_scales())
    });
    is_specific.then_some(arch.capability / 10)
}

fn lacks(arch: &Arch, alu: Alu) -> bool {
    match alu {
        Alu::E4m3ToHalves | Alu::PackFp8(_) => !arch.has.fp8_conversion,
        Alu::PackHalves(half) | Alu::PairAdd(half) | Alu::PairMul(half) | Alu::PairFma(half) => {
            half == Half::BF16 && !arch.has.bf16
        }
        _ => false,
    }
}

/// For each value, whether it is only ever added to 1.0 or taken from it. Flushing it then changes
/// nothing, and spares `ex2` three instructions.
fn only_join_one(function: &Function) -> Vec<bool> {
    let (mut only, mut ones) = (vec![true; function.values.len()], Vec::new());
    function.for_each_inst(|inst| {
        if inst.op == Op::Const(1f32.to_bits().into()) {
            ones.push(inst.results[0]);
        }
        let joins = matches!(inst.op, Op::Alu(Alu::Add | Alu::Sub))
            && inst.args.iter().any(|arg| ones.contains(arg));
        inst.args.iter().for_each(|arg| only[arg.0 as usize] &= joins);
    });
    only
}

/// `Word`s and `F32`s share a class, so a bit cast is no instruction.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Predicate,
    Bits32,
    Bits64,
}

impl Class {
    const ALL: [Class; 3] = [Class::Predicate, Class::Bits32, Class::Bits64];

    fn of(ty: Type) -> Class {
        match ty {
            Type::Bool => Class::Predicate,
            Type::Word | Type::F32 => Class::Bits32,
            Type::Wide => Class::Bits64,
        }
    }

    fn prefix(self) -> &'static str {
        ["%p", "%r", "%d"][self as usize]
    }

    fn suffix(self) -> &'static str {
        ["pred", "b32", "b64"][self as usize]
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Operand {
    Register(Class, u32),
    Integer(u64),
    Float(u32),
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Operand::Register(class, number) => write!(f, "{}{number}", class.prefix()),
            Operand::Integer(value @ ..1024) => write!(f, "{value}"),
            Operand::Integer(value) => write!(f, "{value:#x}"),
            Operand::Float(bits) => write!(f, "0f{bits:08x}"),
        }
    }
}

fn list(operands: &[Operand]) -> String {
    operands.iter().map(Operand::to_string).collect::<Vec<_>>().join(", ")
}

fn vector(operands: &[Operand]) -> String {
    format!("{{{}}}", list(operands))
}

struct Printer<'f> {
    function: &'f Function,
    arch: &'f Arch,
    text: String,
    /// Ten times the lowest PTX version that has every instruction so far.
    version: u32,
    register_counts: [u32; 3],
    label_count: u32,
    values: Vec<Option<Operand>>,
    vars: Vec<Operand>,
    only_join_one: Vec<bool>,
    definitions: Vec<Option<&'f Inst>>,
    /// The predicate of the `If` being printed without a branch, and whether it is negated.
    guard: Option<(Operand, bool)>,
    /// Sums of a space's base and an offset that the current block can see.
    addresses: FxHashMap<(Space, Value), Operand>,
}

impl<'f> Printer<'f> {
    fn new(function: &'f Function, arch: &'f Arch) -> Printer<'f> {
        let mut printer = Printer {
            function,
            arch,
            text: String::new(),
            version: newer_version(function, arch).unwrap_or(match arch.cards.start() {
                90.. => 80,
                89.. => 78,
                80.. => 71,
                _ => 63,
            }),
            register_counts: [0; 3],
            label_count: 0,
            values: vec![None; function.values.len()],
            vars: Vec::new(),
            only_join_one: only_join_one(function),
            definitions: vec![None; function.values.len()],
            guard: None,
            addresses: FxHashMap::default(),
        };
        function.for_each_inst(|inst| {
            inst.results.iter().for_each(|value| printer.definitions[value.0 as usize] = Some(inst))
        });
        printer.vars = function.vars.iter().map(|&ty| printer.fresh(Class::of(ty))).collect();
        printer
    }

    fn definition(&self, value: Value) -> Option<&'f Inst> {
        self.definitions[value.0 as usize]
    }

    fn constant(&self, value: Value) -> Option<u64> {
        let Op::Const(bits) = self.definition(value)?.op else { return None };
        Some(bits)
    }

    fn require_version(&mut self, version: u32) {
        self.version = self.version.max(version);
    }

    fn put(&mut self, instruction: &str) {
        self.text.push('\t');
        if let Some((predicate, negated)) = self.guard {
            self.text += &format!("@{}{predicate} ", if negated { "!" } else { "" });
        }
        self.text.extend([instruction, ";\n"]);
    }

    /// Prints instructions that are harmless in any thread, and so need no guard.
    fn unguarded<T>(&mut self, print: impl FnOnce(&mut Self) -> T) -> T {
        let guard = self.guard.take();
        let result = print(self);
        self.guard = guard;
        result
    }

    fn fresh(&mut self, class: Class) -> Operand {
        self.register_counts[class as usize] += 1;
        Operand::Register(class, self.register_counts[class as usize] - 1)
    }

    /// A new register holding `opcode` of `sources`.
    fn compute(&mut self, class: Class, opcode: &str, sources: fmt::Arguments) -> Operand {
        let result = self.fresh(class);
        self.unguarded(|printer| put!(printer, "{opcode} {result}, {sources}"));
        result
    }

    /// For the few places that take no immediate.
    fn in_register(&mut self, operand: Operand) -> Operand {
        match operand {
            Operand::Register(..) => operand,
            _ => self.compute(Class::Bits32, "mov.b32", format_args!("{operand}")),
        }
    }

    fn in_registers(&mut self, operands: &[Operand]) -> Vec<Operand> {
        operands.iter().map(|&operand| self.in_register(operand)).collect()
    }

    fn operand(&mut self, value: Value) -> Operand {
        let known = self.values[value.0 as usize];
        let operand = known.unwrap_or_else(|| self.fresh(Class::of(self.function.type_of(value))));
        *self.values[value.0 as usize].insert(operand)
    }

    fn operands(&mut self, values: &[Value]) -> Vec<Operand> {
        values.iter().map(|&value| self.operand(value)).collect()
    }

    fn prologue(&mut self) {
        self.text += "\t.reg .b16 %low, %high;\n";
        if self.function.shared_bytes > 0 {
            self.text += "\t.reg .b32 %shared;\n\tmov.u32 %shared, shared_array;\n";
        }
        if !self.function.constants.is_empty() {
            self.text += "\t.reg .b64 %constants;\n\tmov.u64 %constants, constant_array;\n";
        }
        for (index, param) in self.function.params.iter().enumerate() {
            let (read, space) = match param {
                Param::Scalar(_) => continue,
                Param::Buffer { .. } => {
                    (format!("ld.param.u64 %base{index}, [param{index}]"), "to.global")
                }
                Param::TensorMap => (format!("mov.u64 %base{index}, param{index}"), "param"),
            };
            put!(self, ".reg .b64 %base{index}");
            self.put(&read);
            put!(self, "cvta.{space}.u64 %base{index}, %base{index}");
        }
    }

    fn module(self) -> String {
        let Function { params, threads, cluster, blocks_per_sm, constants, .. } = self.function;
        let (major, minor) = (self.version / 10, self.version % 10);
        // The oldest card that can run it is named, so that architectures share what code they can.
        let (oldest, newest) = self.arch.cards.clone().into_inner();
        let (oldest, only) = match family(self.function, self.arch) {
            Some(major) => (10 * major, "f"),
            None => (oldest, if oldest == newest { "a" } else { "" }),
        };
        let mut text = format!(".version {major}.{minor}\n.target sm_{oldest}{only}\n");
        text += ".address_size 64\n\n";
        if self.function.shared_bytes > 0 {
            text += ".extern .shared .align 1024 .b8 shared_array[];\n";
        }
        if !constants.is_empty() {
            // Lanes index it divergently, which the constant cache would serialise.
            let words: Vec<_> = constants.iter().map(|&w| Operand::Integer(w.into())).collect();
            let (count, words) = (words.len(), vector(&words));
            text += &format!(".global .align 16 .b32 constant_array[{count}] = {words};\n");
        }
        let declare = |(index, param): (usize, &Param)| match param {
            Param::Scalar(ty) => format!("\t.param .{} param{index}", Class::of(*ty).suffix()),
            Param::Buffer { .. } => format!("\t.param .u64 param{index}"),
            Param::TensorMap => format!("\t.param .align 64 .b8 param{index}[128]"),
        };
        let params = params.iter().enumerate().map(declare).collect::<Vec<_>>().join(",\n");
        text += &format!("\n.visible .entry {ENTRY_POINT}(\n{params}\n)\n");
        text += &format!(".maxntid {threads}, 1, 1\n.minnctapersm {blocks_per_sm}\n");
        if *cluster > 1 {
            text += &format!(".reqnctapercluster {cluster}, 1, 1\n");
        }
        text += "{\n";
        for (class, count) in Class::ALL.into_iter().zip(self.register_counts) {
            text += &format!("\t.reg .{} {}<{}>;\n", class.suffix(), class.prefix(), count.max(1));
        }
        text + &self.text + "\tret;\n}\n"
    }

    fn inst(&mut self, inst: &Inst) -> Result<(), Error> {
        if let Some(alias) = self.alias(inst) {
            self.values[inst.results[0].0 as usize] = Some(alias);
            return Ok(());
        }
        let (args, results) = (self.operands(&inst.args), self.operands(&inst.results));
        if let Some((word, high)) = self.repeated_half(inst) {
            self.repeat_half(word, high, results[0]);
            return Ok(());
        }
        match &inst.op {
            Op::Const(bits) => self.copy(results[0], Operand::Integer(*bits)),
            Op::Param(index) => {
                let suffix = Class::of(self.function.type_of(inst.results[0])).suffix();
                put!(self, "ld.param.{suffix} {}, [param{index}]", results[0]);
            }
            Op::Special(which) => self.special(*which, results[0]),
            Op::Alu(Alu::Exp2) if self.only_join_one[inst.results[0].0 as usize] => {
                put!(self, "ex2.approx.ftz.f32 {}, {}", results[0], args[0])
            }
            Op::Alu(alu) => self.alu(*alu, self.function.type_of(inst.args[0]), &args, results[0]),
            Op::Get(var) => self.copy(results[0], self.vars[var.0 as usize]),
            Op::Set(var) => self.copy(self.vars[var.0 as usize], args[0]),
            Op::Load(access) => self.load(access, inst.args[0], &results),
            Op::Store(access) => self.store(access, inst.args[0], &args[1..]),
            Op::AtomicAdd(space) | Op::AcquiringAdd(space) => {
                let acquires = matches!(inst.op, Op::AcquiringAdd(_));
                self.atomic_add((*space, acquires), inst.args[0], args[1], results[0])
            }
            Op::Barrier { .. } => self.put("bar.sync 0"),
            Op::SubgroupBarrier => self.put("bar.warp.sync -1"),
            Op::DeviceFence => self.put("fence.acq_rel.gpu"),
            Op::Shuffle(how) => self.shuffle(*how, args[0], args[1], results[0]),
            Op::SubgroupSum => self.subgroup_sum(args[0], results[0]),
            Op::Mma(mma) => self.mma(mma, &args, &results)?,
            Op::LoadMatrix { transposed } => self.load_matrix(*transposed, inst.args[0], &results),
            Op::AsyncCopy { buffer, bytes } => self.async_copy(*buffer, *bytes, &inst.args),
            Op::AsyncCommit => self.put("cp.async.commit_group"),
            Op::AsyncWait(pending) => put!(self, "cp.async.wait_group {pending}"),
            Op::WaitForPrevious | Op::ReleaseNext if !self.arch.has.dependent_launch => {}
            Op::WaitForPrevious => self.put("griddepcontrol.wait"),
            Op::ReleaseNext => self.put("griddepcontrol.launch_dependents"),
            Op::Hopper(op) if hopper::exists_on(op, self.arch) => {
                self.hopper(op, &inst.args, &args)
            }
            op => return Err(self.unsupported(op)),
        }
        Ok(())
    }

    fn unsupported(&self, what: impl fmt::Debug) -> Error {
        Error::Internal(format!("{} has no instruction for {what:?}", self.arch.name))
    }

    /// What stands for the result of an instruction that needs no code.
    fn alias(&mut self, inst: &Inst) -> Option<Operand> {
        match (&inst.op, self.function.type_of(*inst.results.first()?)) {
            (Op::Const(bits), Type::F32) => Some(Operand::Float(*bits as u32)),
            (Op::Const(bits), Type::Word | Type::Wide) => Some(Operand::Integer(*bits)),
            (Op::Alu(Alu::Bitcast), _) => {
                let source = self.operand(inst.args[0]);
                Some(self.in_register(source))
            }
            _ => None,
        }
    }

    fn copy(&mut self, to: Operand, from: Operand) {
        if let (Operand::Register(class, _), true) = (to, to != from) {
            put!(self, "mov.{} {to}, {from}", class.suffix());
        }
    }

    fn special(&mut self, which: Special, result: Operand) {
        match which {
            Special::ThreadIndex => put!(self, "mov.u32 {result}, %tid.x"),
            Special::BlockIndex => put!(self, "mov.u32 {result}, %ctaid.x"),
            Special::SubgroupSize => put!(self, "mov.u32 {result}, 32"),
            Special::LaneIndex => {
                put!(self, "mov.u32 {result}, %tid.x");
                put!(self, "and.b32 {result}, {result}, 31");
            }
            Special::SubgroupIndex => {
                put!(self, "mov.u32 {result}, %tid.x");
                put!(self, "shr.u32 {result}, {result}, 5");
                // The broadcast lets ptxas keep what follows from it in uniform registers.
                put!(self, "shfl.sync.idx.b32 {result}, {result}, 0, 31, -1");
            }
        }
    }
}
