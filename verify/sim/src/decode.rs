//! Flattens a verified function to steps over one-word registers.

use crate::allocate::{FIRST_TEMPORARY, allocate};
use crate::arithmetic::{Limb, Operation};
use crate::matrix::LaneMaps;
use crate::port::SLACK;
use crate::program::{Call, Condition, Preset, Program, Step};
use crate::registers::{Reg, ZERO};
use gemmc_ir::{
    Alu, Comparison, FragmentOp, Function, HopperOp, Inst, MatrixUnit, Mma, Op, Space, Stmt, Type,
    Value, Var,
};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The low and high word of a value. The high one is `ZERO` for all but 64-bit `Wide`s.
type Limbs = [Reg; 2];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Held {
    Var(Var),
    Value(Value),
}

struct Decoder<'f> {
    function: &'f Function,
    program: Program,
    values: Vec<Limbs>,
    vars: Vec<Option<Limbs>>,
    presets: FxHashMap<Preset, Reg>,
    guards: FxHashMap<Held, usize>,
    lane_maps: FxHashMap<Mma, Arc<LaneMaps>>,
    temporaries: u32,
    sites: u16,
}

pub fn decode(function: &Function) -> Program {
    let mut decoder = Decoder {
        function,
        program: attributes(function),
        values: vec![[ZERO; 2]; function.values.len()],
        vars: vec![None; function.vars.len()],
        presets: FxHashMap::default(),
        guards: guards(function),
        lane_maps: FxHashMap::default(),
        temporaries: 0,
        sites: 0,
    };
    decoder.preset(Preset::Constant(0));
    decoder.block(&function.body);
    let mut program = Program { guards: decoder.guards.len(), ..decoder.program };
    allocate(&mut program, decoder.temporaries as usize);
    link(&mut program.steps);
    program
}

fn attributes(function: &Function) -> Program {
    let mut program = Program {
        params: function.params.clone(),
        threads: function.threads,
        subgroup_size: function.subgroup_size,
        cluster: function.cluster,
        blocks_per_sm: function.blocks_per_sm.max(1),
        shared_bytes: function.shared_bytes,
        narrow_addresses: function.narrow_addresses,
        constants: function.constants.iter().flat_map(|word| word.to_le_bytes()).collect(),
        fragments: function.fragments.clone(),
        smallest_writes: [16; 2],
        ..Program::default()
    };
    program.constants.extend([0; SLACK]);

    function.for_each_inst(|inst| {
        program.waits_for_previous |= inst.op == Op::WaitForPrevious;
        program.is_for_nvidia |= matches!(
            inst.op,
            Op::Hopper(_)
                | Op::Mma(Mma { unit: MatrixUnit::Nvidia | MatrixUnit::BlockScaled { .. }, .. })
        );
        let (space, bytes) = match inst.op {
            Op::Store(access) => (access.space, access.bytes.into()),
            Op::AtomicAdd(space) | Op::AcquiringAdd(space) => (space, 4),
            Op::AsyncCopy { bytes, .. } => (Space::Shared, bytes.into()),
            Op::Hopper(HopperOp::BarrierInit) => (Space::Shared, 8),
            Op::Fragment(FragmentOp::Store(..)) => (Space::Shared, 4),
            _ => return,
        };
        let smallest = &mut program.smallest_writes[usize::from(space != Space::Shared)];
        *smallest = bytes.min(*smallest);
    });
    program
}

/// What a `Wgmma` holds until it has been waited for.
fn held_by(inst: &Inst) -> Vec<Held> {
    let Op::Hopper(HopperOp::Wgmma(product)) = &inst.op else { return Vec::new() };
    let operand = &inst.args[..if product.a_shared.is_none() { 4 } else { 0 }];
    let sums = product.sums.iter().map(|&var| Held::Var(var));
    sums.chain(operand.iter().map(|&value| Held::Value(value))).collect()
}

fn guards(function: &Function) -> FxHashMap<Held, usize> {
    let mut guards = FxHashMap::default();
    function.for_each_inst(|inst| {
        for held in held_by(inst) {
            let next = guards.len();
            guards.entry(held).or_insert(next);
        }
    });
    guards
}

/// Fills in where each step of control flow skips to.
fn link(steps: &mut [Step]) {
    let mut open = Vec::new();
    for at in 0..steps.len() {
        if let Step::Else { .. } | Step::End = steps[at]
            && let Step::If { skip, .. } | Step::Else { skip } | Step::While { skip, .. } =
                &mut steps[open.pop().unwrap_or(at)]
        {
            *skip = at;
        }
        match &mut steps[at] {
            Step::Repeat { skip } => *skip = open.remove(open.len() - 2) + 1,
            Step::If { .. } | Step::Else { .. } | Step::Loop | Step::While { .. } => open.push(at),
            _ => {}
        }
    }
}

impl Decoder<'_> {
    fn push(&mut self, step: Step) {
        self.program.steps.push(step);
    }

    fn is_double(&self, ty: Type) -> bool {
        ty == Type::Wide && !self.function.narrow_addresses
    }

    /// Makes the one or two registers of a `ty`, given the position of each in bits.
    fn limbs(&mut self, ty: Type, mut make: impl FnMut(&mut Self, u32) -> Reg) -> Limbs {
        [make(self, 0), if self.is_double(ty) { make(self, 32) } else { ZERO }]
    }

    fn preset(&mut self, preset: Preset) -> Reg {
        let presets = &mut self.program.presets;
        let mut add = || {
            presets.push(preset);
            presets.len() as Reg - 1
        };
        if preset == Preset::Variable {
            add()
        } else {
            *self.presets.entry(preset).or_insert_with(add)
        }
    }

    fn temporary(&mut self) -> Reg {
        self.temporaries += 1;
        FIRST_TEMPORARY + self.temporaries - 1
    }

    fn var(&mut self, var: Var) -> Limbs {
        let (index, ty) = (var.0 as usize, self.function.vars[var.0 as usize]);
        let known = self.vars[index];
        let limbs =
            known.unwrap_or_else(|| self.limbs(ty, |this, _| this.preset(Preset::Variable)));
        self.vars[index] = Some(limbs);
        limbs
    }

    fn condition(&self, value: Value) -> Condition {
        Condition { reg: self.values[value.0 as usize][0], value }
    }

    fn block(&mut self, block: &[Stmt]) {
        for stmt in block {
            match stmt {
                Stmt::Inst(inst) => self.inst(inst),
                Stmt::If { condition, then, otherwise } => {
                    self.push(Step::If { condition: self.condition(*condition), skip: 0 });
                    self.block(then);
                    if !otherwise.is_empty() {
                        self.push(Step::Else { skip: 0 });
                        self.block(otherwise);
                    }
                    self.push(Step::End);
                }
                Stmt::Loop { header, condition, body } => {
                    self.push(Step::Loop);
                    self.block(header);
                    self.push(Step::While { condition: self.condition(*condition), skip: 0 });
                    self.block(body);
                    self.push(Step::Repeat { skip: 0 });
                    self.push(Step::End);
                }
            }
        }
    }

    fn inst(&mut self, inst: &Inst) {
        if !self.guards.is_empty() {
            self.touch(inst);
        }
        let ty = inst.results.first().map_or(Type::Word, |&result| self.function.type_of(result));
        let result = match inst.op {
            Op::Const(bits) => {
                self.limbs(ty, |this, shift| this.preset(Preset::Constant((bits >> shift) as u32)))
            }
            Op::Param(index) => {
                self.limbs(ty, |this, shift| this.preset(Preset::Param { index, shift }))
            }
            Op::Special(special) => [self.preset(Preset::Special(special)), ZERO],
            Op::Alu(alu) => self.alu(alu, &inst.args, ty),
            Op::Get(var) => {
                let from = self.var(var);
                self.limbs(ty, |this, shift| {
                    let to = this.temporary();
                    this.push(Step::Get { to, from: from[shift as usize / 32] });
                    to
                })
            }
            Op::Set(var) => {
                let limbs = self.var(var).into_iter().zip(self.values[inst.args[0].0 as usize]);
                let sets = limbs.filter(|&(to, _)| to != ZERO);
                return self.program.steps.extend(sets.map(|(to, from)| Step::Set { to, from }));
            }
            _ => return self.call(inst),
        };
        self.values[inst.results[0].0 as usize] = result;
    }

    fn touch(&mut self, inst: &Inst) {
        let var = match inst.op {
            Op::Get(var) | Op::Set(var) => Some(Held::Var(var)),
            _ => None,
        };
        for held in inst.results.iter().map(|&result| Held::Value(result)).chain(var) {
            if let Some(&guard) = self.guards.get(&held) {
                self.push(Step::Touch { guard, inst: Box::new(inst.clone()) });
            }
        }
    }

    fn call(&mut self, inst: &Inst) {
        let mut args = Vec::with_capacity(inst.args.len() + 1);
        for &arg in &inst.args {
            let words = if self.function.type_of(arg) == Type::Wide { 2 } else { 1 };
            args.extend(&self.values[arg.0 as usize][..words]);
        }
        let mut results = Vec::with_capacity(inst.results.len());
        for result in &inst.results {
            let reg = self.temporary();
            self.values[result.0 as usize] = [reg, ZERO];
            results.push(reg);
        }
        let mut lane_maps = None;
        match inst.op {
            Op::Hopper(ref op) => results.extend(op.vars().iter().map(|&var| self.var(var)[0])),
            Op::Mma(mma) => {
                let maps = self.lane_maps.entry(mma).or_insert_with(|| LaneMaps::of(mma).into());
                lane_maps = Some(maps.clone());
            }
            _ => {}
        }
        let guards = held_by(inst).iter().map(|held| self.guards[held]).collect();
        let call = Call { inst: inst.clone(), args, results, site: self.sites, guards, lane_maps };
        self.sites = self.sites.saturating_add(1);
        self.push(Step::Call(Box::new(call)));
    }

    fn alu(&mut self, alu: Alu, args: &[Value], result: Type) -> Limbs {
        let arg = |index: usize| args.get(index).map_or([ZERO; 2], |v| self.values[v.0 as usize]);
        let [a, b, c] = [0, 1, 2].map(arg);
        if matches!(alu, Alu::Widen | Alu::Narrow | Alu::Bitcast) {
            return [a[0], ZERO];
        }
        if self.is_double(result) {
            return self.double(alu, a, b, c);
        }
        let ty = if self.function.type_of(args[0]) == Type::F32 { Type::F32 } else { Type::Word };
        let operation = self.operation(alu, ty, [a, b, c][args.len() - 1][0]);
        [self.compute(operation, [a[0], b[0], c[0]]), ZERO]
    }

    fn operation(&self, alu: Alu, ty: Type, last: Reg) -> Operation {
        match self.program.presets.get(last as usize) {
            Some(&Preset::Constant(bits)) => Operation::of(alu, ty, Some(bits)),
            _ => Operation::of(alu, ty, None),
        }
    }

    fn compute(&mut self, operation: Operation, [a, b, c]: [Reg; 3]) -> Reg {
        let result = self.temporary();
        self.push(Step::Compute(operation, [result, a, b, c]));
        result
    }

    fn binary(&mut self, alu: Alu, a: Reg, b: Reg) -> Reg {
        self.compute(self.operation(alu, Type::Word, b), [a, b, ZERO])
    }

    fn limb(&mut self, limb: Limb, args: [Reg; 3]) -> Reg {
        self.compute(Operation::limb(limb), args)
    }

    /// Arithmetic with a result of two words.
    fn double(&mut self, alu: Alu, a: Limbs, b: Limbs, c: Limbs) -> Limbs {
        let high = match alu {
            Alu::Add => {
                let carry = self.limb(Limb::Carry, [a[0], b[0], ZERO]);
                self.limb(Limb::AddThree, [a[1], b[1], carry])
            }
            Alu::Sub => {
                let borrow = self.binary(Alu::Compare(Comparison::Lt), a[0], b[0]);
                self.limb(Limb::SubtractTwo, [a[1], b[1], borrow])
            }
            Alu::Mul => {
                let carried = self.limb(Limb::MultiplyHigh, [a[0], b[0], ZERO]);
                let crossed =
                    [[a[0], b[1]], [b[0], a[1]]].into_iter().filter(|pair| pair[1] != ZERO);
                crossed.fold(carried, |sum, [x, y]| self.limb(Limb::MultiplyAdd, [x, y, sum]))
            }
            Alu::Shl => self.limb(Limb::FunnelLeft, [a[0], a[1], b[0]]),
            Alu::Shr => {
                let funnel = self.operation(Alu::FunnelShr, Type::Word, b[0]);
                return [self.compute(funnel, [a[0], a[1], b[0]]), self.binary(alu, a[1], b[0])];
            }
            _ => {
                let select = Operation::of(Alu::Select, Type::Word, None);
                return [0, 1].map(|limb| self.compute(select, [a[0], b[limb], c[limb]]));
            }
        };
        [self.binary(alu, a[0], b[0]), high]
    }
}
