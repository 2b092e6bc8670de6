//! All that any one thread does, as circuits over what it is told and what it reads.
//!
//! A function and its mutant are traced in step, on the assumption that they have agreed so far:
//! each effect gives both the same results, and each turn of a loop starts with the same variables.
//! If their [`Effect`]s then agree too, they do so always, by induction. A loop is traced once.

use super::arithmetic::Arithmetic;
use super::circuit::{Bit, Circuit, TRUE};
use super::number::{Number, constant, resized};
use super::variables::{self, Counter};
use gemmc_bundle::Arg;
use gemmc_ir::{Alu, Function, HopperOp, Inst, Op, Special, Stmt, Type, Value, Var};
use rustc_hash::FxHashMap;

/// An instruction that is not arithmetic, or with no `op`, what a loop tests or carries round.
pub struct Effect {
    pub op: Option<Op>,
    pub happens: Bit,
    pub args: Vec<Number>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Unknown {
    Special(Special),
    Param(u32),
    Result(Value),
    /// What a variable holds after this many effects.
    Var(Var, usize),
}

pub struct Tracer<'a> {
    pub arithmetic: Arithmetic,
    args: &'a [Arg],
    unknowns: FxHashMap<Unknown, Number>,
    /// The arithmetic of the first function that was traced, with its arguments and its result.
    original: FxHashMap<Value, (Alu, Vec<Number>, Number)>,
}

impl<'a> Tracer<'a> {
    pub fn new(args: &'a [Arg]) -> Tracer<'a> {
        let (unknowns, original) = Default::default();
        Tracer { arithmetic: Arithmetic::new(), args, unknowns, original }
    }

    /// The first function is the original.
    pub fn trace(&mut self, function: &Function) -> Vec<Effect> {
        let mut walk = Walk {
            is_original: self.original.is_empty(),
            tracer: self,
            function,
            values: vec![Number::from([]); function.values.len()],
            vars: Vec::new(),
            happens: TRUE,
            effects: Vec::new(),
        };
        walk.vars = (0..function.vars.len() as u32).map(|var| walk.any_value(Var(var))).collect();
        walk.block(&function.body);
        walk.effects
    }
}

struct Walk<'w, 'a> {
    tracer: &'w mut Tracer<'a>,
    function: &'w Function,
    is_original: bool,
    values: Vec<Number>,
    vars: Vec<Number>,
    /// Whether the thread is in the current block.
    happens: Bit,
    effects: Vec<Effect>,
}

impl Walk<'_, '_> {
    fn circuit(&mut self) -> &mut Circuit {
        &mut self.tracer.arithmetic.circuit
    }

    fn width(&self, ty: Type) -> usize {
        match ty {
            Type::Bool => 1,
            Type::Wide if !self.function.narrow_addresses => 64,
            _ => 32,
        }
    }

    fn unknown(&mut self, which: Unknown, width: usize) -> Number {
        let Tracer { unknowns, arithmetic, .. } = &mut *self.tracer;
        unknowns.entry(which).or_insert_with(|| arithmetic.circuit.unknown(width)).clone()
    }

    fn any_value(&mut self, var: Var) -> Number {
        let width = self.width(self.function.vars[var.0 as usize]);
        self.unknown(Unknown::Var(var, self.effects.len()), width)
    }

    fn value(&self, value: Value) -> Number {
        self.values[value.0 as usize].clone()
    }

    fn effect(&mut self, op: Option<Op>, args: Vec<Number>) {
        self.effects.push(Effect { op, happens: self.happens, args });
    }

    fn held(&self, vars: &[Var]) -> Vec<Number> {
        vars.iter().map(|var| self.vars[var.0 as usize].clone()).collect()
    }

    fn forget(&mut self, vars: &[Var]) {
        vars.iter().for_each(|&var| self.vars[var.0 as usize] = self.any_value(var));
    }

    /// Walks `block` where `condition` holds, and gives the variables that it leaves.
    fn branch(&mut self, condition: Bit, block: &[Stmt], carried: &[Var]) -> Vec<Number> {
        let (outer, before) = (self.happens, self.vars.clone());
        self.happens = self.circuit().and(outer, condition);
        self.block(block);
        if !carried.is_empty() {
            self.effect(None, self.held(carried));
        }
        self.happens = outer;
        std::mem::replace(&mut self.vars, before)
    }

    fn block(&mut self, block: &[Stmt]) {
        for stmt in block {
            match stmt {
                Stmt::Inst(inst) => self.inst(inst),
                Stmt::If { condition, then, otherwise } => {
                    let holds = self.value(*condition)[0];
                    let left = [(holds, then), (!holds, otherwise)];
                    let [then, otherwise] = left.map(|(holds, it)| self.branch(holds, it, &[]));
                    let merge = |(a, b): (Number, Number)| match a == b {
                        true => a,
                        false => self.circuit().choose(holds, &a, &b),
                    };
                    self.vars = then.into_iter().zip(otherwise).map(merge).collect();
                }
                Stmt::Loop { header, condition, body } => {
                    self.repeat(stmt, header, *condition, body)
                }
            }
        }
    }

    fn repeat(&mut self, whole: &Stmt, header: &[Stmt], condition: Value, body: &[Stmt]) {
        let carried = variables::carried(self.function, whole);
        let before = self.vars.clone();
        self.effect(None, self.held(&carried));
        self.forget(&carried);
        self.block(header);
        if self.is_original {
            for counter in variables::counters(self.function, header, condition, body) {
                self.bound(&counter, &before[counter.var.0 as usize]);
            }
        }
        let goes_on = self.value(condition);
        self.effect(None, vec![goes_on.clone()]);
        self.branch(goes_on[0], body, &carried);
    }

    /// A counter keeps the low bits that its step lacks. Once it has left `start`, it was below its
    /// end a turn ago, and not below `start` unless it can wrap.
    fn bound(&mut self, counter: &Counter, start: &[Bit]) {
        let (now, end) = (self.value(counter.read), counter.end.map(|end| self.value(end)));
        let (it, kept) = (self.circuit(), counter.step.trailing_zeros() as usize);
        let is_in_phase = it.equal(&now[..kept], &start[..kept]);
        it.assume(&now, is_in_phase);
        let Some(end) = end else { return };
        let last = it.subtract(&now, &constant(counter.step.into(), 32));
        let may_wrap = it.less(&constant((u32::MAX - counter.step).into(), 32), &end);
        let (went_on, was_before) = (it.less(&last, &end), it.less(&last, start));
        let had_started = it.or(!was_before, may_wrap);
        let (is_first, is_later) = (it.equal(&now, start), it.and(went_on, had_started));
        let fact = it.or(is_first, is_later);
        it.assume(&now, fact);
    }

    fn inst(&mut self, inst: &Inst) {
        let mut args: Vec<Number> = inst.args.iter().map(|&arg| self.value(arg)).collect();
        let width = inst.results.first().map_or(0, |&it| self.width(self.function.type_of(it)));
        let result = match inst.op {
            Op::Const(bits) => constant(bits, width),
            Op::Param(index) => self.param(index, width),
            Op::Special(special) => self.special(special),
            Op::Alu(alu) => self.alu(alu, inst, args, width),
            Op::Get(var) => self.vars[var.0 as usize].clone(),
            Op::Set(var) => return self.vars[var.0 as usize] = args.remove(0),
            Op::Hopper(HopperOp::Prefetch { .. } | HopperOp::TensorPrefetch { .. }) => return,
            ref op => {
                let vars = if let Op::Hopper(op) = op { op.vars() } else { &[] };
                self.effect(Some(op.clone()), [args, self.held(vars)].concat());
                self.forget(vars);
                for &result in &inst.results {
                    let width = self.width(self.function.type_of(result));
                    self.values[result.0 as usize] = self.unknown(Unknown::Result(result), width);
                }
                return;
            }
        };
        self.values[inst.results[0].0 as usize] = result;
    }

    /// Where a mutant's arguments happen to equal the original's, so does its result.
    fn alu(&mut self, alu: Alu, inst: &Inst, args: Vec<Number>, width: usize) -> Number {
        let Tracer { original, arithmetic, .. } = &mut *self.tracer;
        let ty = self.function.type_of(inst.args[0]);
        match original.get(&inst.results[0]).filter(|(own, ..)| *own == alu) {
            Some((_, own_args, own)) if *own_args == args => own.clone(),
            Some((_, own_args, own)) => {
                let is_same = arithmetic.circuit.equal(&own_args.concat(), &args.concat());
                let result = arithmetic.alu(alu, ty, &args, width);
                arithmetic.circuit.choose(is_same, own, &result)
            }
            None => {
                let result = arithmetic.alu(alu, ty, &args, width);
                if self.is_original {
                    original.insert(inst.results[0], (alu, args, result.clone()));
                }
                result
            }
        }
    }

    fn param(&mut self, index: u32, width: usize) -> Number {
        let Tracer { args, arithmetic, .. } = &mut *self.tracer;
        let (Arg::U32(formula) | Arg::Wide(formula)) = &args[index as usize] else {
            return self.unknown(Unknown::Param(index), width);
        };
        let whole = arithmetic.formula(formula);
        // The runtime refuses a value that is too great, but not a negative one.
        let fits = arithmetic.circuit.is(&whole[width..], 0);
        let fact = arithmetic.circuit.or(fits, whole[63]);
        arithmetic.circuit.assume(&whole, fact);
        resized(&whole, width)
    }

    fn special(&mut self, special: Special) -> Number {
        let Function { threads, subgroup_size, .. } = *self.function;
        let (width, limit) = match (special, subgroup_size.map(|size| size.ilog2() as usize)) {
            (Special::LaneIndex, Some(bits)) => {
                return resized(&self.special(Special::ThreadIndex)[..bits], 32);
            }
            (Special::SubgroupIndex, Some(bits)) => {
                return resized(&self.special(Special::ThreadIndex)[bits..], 32);
            }
            (Special::ThreadIndex, _) => {
                (threads.next_power_of_two().ilog2() as usize, constant(threads.into(), 32))
            }
            (Special::BlockIndex, _) => (31, self.param(0, 32)),
            _ => return self.unknown(Unknown::Special(special), 32),
        };
        let index = resized(&self.unknown(Unknown::Special(special), width), 32);
        let fact = self.circuit().less(&index, &limit);
        self.circuit().assume(&index, fact);
        index
    }
}
