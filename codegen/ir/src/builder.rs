//! Builds a function, folding constants and reusing equal values as it goes.

use crate::numbering::{Key, Numbering, Pure};
use crate::{
    Access, Alu, Block, Comparison, Fragment, FragmentType, Function, Inst, Op, Param, Shuffle,
    Special, Stmt, Type, Value, Var, evaluate,
};
use std::cell::RefCell;

/// Below this, a number times a constant's scaled reciprocal fits a word.
const SMALL_DIVIDEND: u64 = 1 << 15;

/// A value, or a literal that takes its type from the other operand.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    Value(Value),
    Int(u32),
    Float(f32),
}

impl From<Value> for Operand {
    fn from(value: Value) -> Operand {
        Operand::Value(value)
    }
}

impl From<u32> for Operand {
    fn from(value: u32) -> Operand {
        Operand::Int(value)
    }
}

impl From<f32> for Operand {
    fn from(value: f32) -> Operand {
        Operand::Float(value)
    }
}

/// What is known of a value.
#[derive(Clone, Copy)]
struct Facts {
    /// Index of the open block that defines it.
    depth: usize,
    constant: Option<u64>,
    /// The bits of a `Word` that may be set.
    possible_bits: u32,
    definition: Option<(Alu, [Value; 3])>,
}

#[derive(Clone, Default)]
struct Scope {
    block: Block,
    /// The entries of the numbering whose values it defines.
    numbered: Vec<u32>,
}

#[derive(Clone)]
struct State {
    function: Function,
    facts: Vec<Facts>,
    scopes: Vec<Scope>,
    numbering: Numbering,
}

/// Methods take `&self`, so that calls nest.
#[derive(Clone)]
pub struct Builder {
    state: RefCell<State>,
}

macro_rules! binary_methods {
    ($($method:ident => $alu:expr),* $(,)?) => {$(
        pub fn $method(&self, a: Value, b: impl Into<Operand>) -> Value {
            self.alu($alu, &[a, self.like(a, b)])
        }
    )*};
}

impl Builder {
    /// A function of `threads` threads whose only parameter is the number of blocks.
    pub fn new(threads: u32) -> Builder {
        let function = Function {
            params: vec![Param::Scalar(Type::Word)],
            threads,
            cluster: 1,
            blocks_per_sm: 1,
            ..Function::default()
        };
        let scopes = vec![Scope::default()];
        let state = State { function, facts: Vec::new(), scopes, numbering: Numbering::new() };
        Builder { state: RefCell::new(state) }
    }

    /// Takes the function out, without dead code and with neighbouring loads joined.
    pub fn finish(&self) -> Function {
        let mut function = self.configure(std::mem::take);
        function.body = std::mem::take(&mut self.state.borrow_mut().scopes[0].block);
        crate::optimize::optimize(&mut function);
        function
    }

    /// Reads or sets the function's attributes.
    pub fn configure<T>(&self, change: impl FnOnce(&mut Function) -> T) -> T {
        change(&mut self.state.borrow_mut().function)
    }

    /// Adds a parameter, and gives its index.
    pub fn add_param(&self, param: Param) -> u32 {
        self.configure(|function| push(&mut function.params, param))
    }

    /// Reserves shared memory, and gives its offset.
    pub fn allocate_shared(&self, bytes: u32, align: u32) -> u32 {
        self.configure(|function| {
            let offset = function.shared_bytes.next_multiple_of(align);
            function.shared_bytes = offset + bytes.next_multiple_of(4);
            offset
        })
    }

    /// Adds words to the constant space unless it has them, and gives their offset.
    pub fn add_constants(&self, words: &[u32]) -> u32 {
        self.configure(|function| {
            let all = &mut function.constants;
            let found = (0..all.len()).step_by(4).find(|&at| all[at..].starts_with(words));
            let start = found.unwrap_or_else(|| {
                let start = all.len();
                all.extend(words);
                all.resize(all.len().next_multiple_of(4), 0);
                start
            });
            start as u32 * 4
        })
    }

    pub fn add_fragment(&self, ty: FragmentType) -> Fragment {
        Fragment(self.configure(|function| push(&mut function.fragments, ty)))
    }

    pub fn type_of(&self, value: Value) -> Type {
        self.state.borrow().function.values.as_slice()[value.0 as usize]
    }

    /// The bits of `value`, if it is a constant.
    pub fn constant_of(&self, value: Value) -> Option<u64> {
        self.facts(value).constant
    }

    /// A mask of the bits that may be set in a `Word`.
    pub fn possible_bits(&self, value: Value) -> u32 {
        self.facts(value).possible_bits
    }

    fn facts(&self, value: Value) -> Facts {
        self.state.borrow().facts.as_slice()[value.0 as usize]
    }

    pub fn constant(&self, ty: Type, bits: u64) -> Value {
        self.numbered(Key(Pure::Const(ty), bits as u32, (bits >> 32) as u32, 0), || {
            let facts =
                Facts { constant: Some(bits), possible_bits: bits as u32, ..Facts::UNKNOWN };
            self.pure(Op::Const(bits), ty, &[], facts)
        })
    }

    pub fn word(&self, value: u32) -> Value {
        self.constant(Type::Word, value.into())
    }

    pub fn wide(&self, value: u64) -> Value {
        self.constant(Type::Wide, value)
    }

    pub fn float(&self, value: f32) -> Value {
        self.constant(Type::F32, value.to_bits().into())
    }

    pub fn bool(&self, value: bool) -> Value {
        self.constant(Type::Bool, value.into())
    }

    /// The value of a scalar parameter.
    pub fn param(&self, index: u32, ty: Type) -> Value {
        let key = Key(Pure::Param(ty), index, 0, 0);
        self.numbered(key, || self.pure(Op::Param(index), ty, &[], Facts::UNKNOWN))
    }

    pub fn special(&self, which: Special) -> Value {
        let (threads, lanes) = self.configure(|f| (f.threads, f.subgroup_size));
        let limit = match (which, lanes) {
            (Special::SubgroupSize, Some(lanes)) => return self.word(lanes),
            (Special::LaneIndex, Some(lanes)) => lanes - 1,
            (Special::SubgroupIndex, Some(lanes)) => (threads - 1) / lanes,
            (Special::ThreadIndex | Special::LaneIndex | Special::SubgroupIndex, _) => threads - 1,
            _ => u32::MAX,
        };
        let facts = Facts { possible_bits: up_to(limit.into()), ..Facts::UNKNOWN };
        let key = Key(Pure::Special(which), 0, 0, 0);
        self.numbered(key, || self.pure(Op::Special(which), Type::Word, &[], facts))
    }

    /// `operand` as a value; an integer literal gets the type of `other`.
    fn like(&self, other: Value, operand: impl Into<Operand>) -> Value {
        match operand.into() {
            Operand::Value(value) => value,
            Operand::Int(value) => self.constant(self.type_of(other), value.into()),
            Operand::Float(value) => self.float(value),
        }
    }

    /// `operand` as a value; an integer literal is a `Word`.
    pub fn value(&self, operand: impl Into<Operand>) -> Value {
        self.like(self.word(0), operand)
    }

    pub fn alu(&self, alu: Alu, args: &[Value]) -> Value {
        let padded = [args[0], args[(args.len() > 1) as usize], args[args.len() - 1]];
        let key = Key(Pure::Alu(alu), padded[0].0, padded[1].0, padded[2].0);
        self.numbered(key, || self.new_alu(alu, args, padded))
    }

    fn new_alu(&self, alu: Alu, args: &[Value], padded @ [a, b, c]: [Value; 3]) -> Value {
        let facts = [self.facts(a), self.facts(b), self.facts(c)];
        let constants = [facts[0].constant, facts[1].constant, facts[2].constant];
        let commutes = matches!(alu, Alu::Add | Alu::Mul | Alu::And | Alu::Or | Alu::Xor);
        if let (true, [Some(_), None, _]) = (commutes, constants) {
            return self.alu(alu, &[b, a]);
        }
        let ty = self.type_of(a);
        let result = alu.result_type(ty, self.type_of(c));
        // The host's transcendentals differ between machines, and builds must not.
        let reproducible = !matches!(alu, Alu::Exp2 | Alu::Log2);
        if let (true, [Some(a), Some(b), Some(c)]) = (reproducible, constants) {
            return self.constant(result, evaluate(alu, ty, [a, b, c]));
        }
        if let Some(simpler) = self.simplify(alu, ty, padded) {
            return simpler;
        }
        let possible_bits = if result == Type::Word { possible_bits(alu, ty, facts) } else { !0 };
        if possible_bits == 0 {
            return self.word(0);
        }
        let facts = Facts { possible_bits, definition: Some((alu, padded)), ..Facts::UNKNOWN };
        self.pure(Op::Alu(alu), result, args, facts)
    }

    fn simplify(&self, alu: Alu, ty: Type, [a, b, c]: [Value; 3]) -> Option<Value> {
        let first = self.facts(a);
        let inner = first.definition.map(|(alu, [x, y, _])| (alu, x, self.constant_of(y)));
        let covers = |mask: u64| u64::from(first.possible_bits) & !mask == 0;
        let below = |limit: u64| u64::from(first.possible_bits) < limit;
        Some(match (alu, ty, self.constant_of(b)) {
            (Alu::Select, ..) if b == c => b,
            (Alu::Select, ..) => [c, b][first.constant? as usize],
            (Alu::Bitcast, ..) => inner.filter(|inner| inner.0 == Alu::Bitcast)?.1,
            (Alu::Narrow, ..) => inner.filter(|inner| inner.0 == Alu::Widen)?.1,
            (Alu::Permute, ..) if self.constant_of(c) == Some(0x3210) => a,
            (Alu::FunnelShr, ..) if self.constant_of(c) == Some(0) => a,
            (Alu::AndOr, ..) if self.constant_of(c) == Some(0) => self.and(a, b),
            (Alu::AndOr, _, Some(mask)) if covers(mask) => self.or(a, c),
            (Alu::Mul, Type::F32, Some(0x3f80_0000)) => a,
            (Alu::Fma, _, Some(0x3f80_0000)) => self.add(a, c),
            (_, Type::F32, _) => return None,
            (Alu::And, Type::Bool, Some(1)) | (Alu::Mul | Alu::Div, _, Some(1)) => a,
            (Alu::Or, Type::Bool, Some(1)) | (Alu::Mul | Alu::And, _, Some(0)) => b,
            (Alu::Add | Alu::Sub | Alu::Or | Alu::Xor | Alu::Max, _, Some(0)) => a,
            (Alu::Shl | Alu::Shr | Alu::ShrSigned, _, Some(0)) => a,
            (Alu::And, Type::Word, Some(mask)) if covers(mask) => a,
            (Alu::Min | Alu::Rem, Type::Word, Some(limit)) if below(limit) => a,
            (Alu::Min, Type::Word, Some(limit)) if below(limit + 1) => a,
            (Alu::Compare(Comparison::Lt), Type::Word, Some(limit)) if below(limit) => {
                self.bool(true)
            }
            (Alu::Mul, Type::Word, Some(n)) if n.is_power_of_two() => self.shl(a, n.ilog2()),
            (Alu::Div, _, Some(n)) if n.is_power_of_two() => self.shr(a, n.ilog2()),
            (Alu::Rem, _, Some(n)) if n.is_power_of_two() => self.and(a, n as u32 - 1),
            // `ptxas` divides by a constant as by any number.
            (Alu::Div, Type::Word, Some(n @ 1..SMALL_DIVIDEND)) if below(SMALL_DIVIDEND) => {
                let shift = first.possible_bits.ilog2() + n.ilog2() + 2;
                self.shr(self.mul(a, (1u64 << shift).div_ceil(n) as u32), shift)
            }
            (Alu::Rem, Type::Word, Some(n @ 1..SMALL_DIVIDEND)) if below(SMALL_DIVIDEND) => {
                self.and(self.sub(a, self.mul(self.div(a, n as u32), n as u32)), up_to(n - 1))
            }
            (Alu::Add | Alu::And | Alu::Xor, _, Some(outer)) => {
                let (_, x, inner) = inner.filter(|inner| inner.0 == alu)?;
                self.alu(alu, &[x, self.constant(ty, evaluate(alu, ty, [inner?, outer, 0]))])
            }
            _ => return None,
        })
    }

    /// The value that `key` has while its block is open, which `make` gives at first.
    #[inline(always)]
    fn numbered(&self, key: Key, make: impl FnOnce() -> Value) -> Value {
        if let Some(value) = self.state.borrow().numbering.get(&key) {
            return value;
        }
        let (value, state) = (make(), &mut *self.state.borrow_mut());
        // A value that outlives its block is the verifier's to report.
        if let Some(scope) = state.scopes.get_mut(state.facts[value.0 as usize].depth) {
            scope.numbered.push(state.numbering.insert(key, value));
        }
        value
    }

    /// Defines a pure value in the outermost block that has its arguments, which takes invariant
    /// work out of loops.
    fn pure(&self, op: Op, ty: Type, args: &[Value], facts: Facts) -> Value {
        let state = &mut *self.state.borrow_mut();
        // A branch may be what keeps a divisor from being zero.
        let may_fault = matches!(op, Op::Alu(Alu::Div | Alu::Rem))
            && state.facts[args[1].0 as usize].constant.is_none();
        let deepest_arg = args.iter().map(|arg| state.facts[arg.0 as usize].depth).max();
        let depth = if may_fault { state.scopes.len() - 1 } else { deepest_arg.unwrap_or(0) };
        let value = state.define(ty, Facts { depth, ..facts });
        let inst = Inst { op, args: args.to_vec(), results: vec![value] };
        state.scopes[depth].block.push(Stmt::Inst(inst));
        value
    }

    /// Appends any instruction to the current block.
    pub fn inst(&self, op: Op, args: &[Value], result_types: &[Type]) -> Vec<Value> {
        let state = &mut *self.state.borrow_mut();
        let depth = state.scopes.len() - 1;
        let possible_bits = match op {
            Op::Load(Access { bytes: bytes @ (1 | 2), .. }) => (1 << (8 * bytes)) - 1,
            _ => !0,
        };
        let facts = Facts { depth, possible_bits, ..Facts::UNKNOWN };
        let results = Vec::from_iter(result_types.iter().map(|&ty| state.define(ty, facts)));
        let inst = Inst { op, args: args.to_vec(), results: results.clone() };
        state.scopes[depth].block.push(Stmt::Inst(inst));
        results
    }

    /// Appends an instruction without results.
    pub fn effect(&self, op: Op, args: &[Value]) {
        self.inst(op, args, &[]);
    }

    pub fn load(&self, access: Access, offset: Value) -> Vec<Value> {
        let words = usize::from(access.bytes).div_ceil(4);
        self.inst(Op::Load(access), &[offset], &[Type::Word; 4][..words])
    }

    pub fn store(&self, access: Access, offset: Value, words: &[Value]) {
        self.effect(Op::Store(access), &[&[offset], words].concat());
    }

    /// A variable that holds nothing yet.
    pub fn declare(&self, ty: Type) -> Var {
        Var(self.configure(|function| push(&mut function.vars, ty)))
    }

    pub fn var(&self, initial: Value) -> Var {
        let var = self.declare(self.type_of(initial));
        self.set(var, initial);
        var
    }

    pub fn get(&self, var: Var) -> Value {
        let ty = self.configure(|function| function.vars[var.0 as usize]);
        self.inst(Op::Get(var), &[], &[ty])[0]
    }

    pub fn set(&self, var: Var, value: Value) {
        self.effect(Op::Set(var), &[value]);
    }

    /// `value`, pinned to the current block: what is computed from it stays there. That spares
    /// the registers which hoisted work would hold across a loop.
    pub fn no_hoist(&self, value: Value) -> Value {
        if self.constant_of(value).is_some() {
            return value;
        }
        let copy = self.get(self.var(value));
        let possible_bits = self.possible_bits(value);
        self.state.borrow_mut().facts[copy.0 as usize].possible_bits = possible_bits;
        copy
    }

    /// The end of the current block so far, for [`Builder::hoist_loads`].
    pub fn mark(&self) -> usize {
        self.state.borrow().scopes.last().map_or(0, |scope| scope.block.len())
    }

    /// Moves the loads that follow the mark `from` back to the mark `to`, with what computes their
    /// addresses, unless they give one of `except`. What they read must be ready by `to`.
    pub fn hoist_loads(&self, from: usize, to: usize, except: &[Value]) {
        if let Some(scope) = self.state.borrow_mut().scopes.last_mut() {
            crate::optimize::hoist_loads(&mut scope.block, to, from, except);
        }
    }

    fn open(&self) {
        self.state.borrow_mut().scopes.push(Scope::default());
    }

    fn close(&self) -> Block {
        let state = &mut *self.state.borrow_mut();
        let scope = state.scopes.pop().unwrap_or_default();
        for &entry in &scope.numbered {
            state.numbering.forget(entry);
        }
        scope.block
    }

    fn append(&self, stmt: Stmt) {
        let scopes = &mut self.state.borrow_mut().scopes;
        let depth = scopes.len() - 1;
        scopes[depth].block.push(stmt);
    }

    pub fn when(&self, condition: Value, then: impl FnOnce()) {
        self.branch(condition, then, || ());
    }

    pub fn branch(&self, condition: Value, then: impl FnOnce(), otherwise: impl FnOnce()) {
        match self.constant_of(condition) {
            Some(0) => otherwise(),
            Some(_) => then(),
            None => {
                self.open();
                then();
                let then = self.close();
                self.open();
                otherwise();
                let otherwise = self.close();
                self.append(Stmt::If { condition, then, otherwise });
            }
        }
    }

    /// The values that `then` computes where `condition` holds, and zeros elsewhere.
    pub fn or_zeros(&self, condition: Value, then: impl FnOnce() -> Vec<Value>) -> Vec<Value> {
        if self.constant_of(condition) == Some(1) {
            return then();
        }
        self.open();
        let vars: Vec<Var> = then().into_iter().map(|value| self.var(value)).collect();
        let then = self.close();
        for &var in &vars {
            let ty = self.configure(|function| function.vars[var.0 as usize]);
            self.set(var, self.constant(ty, 0));
        }
        self.append(Stmt::If { condition, then, otherwise: Block::new() });
        vars.into_iter().map(|var| self.get(var)).collect()
    }

    /// Repeats `body` while `header` gives true, passing on what else it gives.
    pub fn repeat_while<T>(&self, header: impl FnOnce() -> (Value, T), body: impl FnOnce(T)) {
        self.open();
        let (condition, carried) = header();
        self.open();
        body(carried);
        let body = self.close();
        let header = self.close();
        self.append(Stmt::Loop { header, condition, body });
    }

    /// Runs `body` for the `Word`s `start`, `start + step`, .. below `end`.
    pub fn for_range(
        &self,
        start: impl Into<Operand>,
        end: impl Into<Operand>,
        step: impl Into<Operand>,
        body: impl FnOnce(Value),
    ) {
        let (counter, end, step) = (self.var(self.value(start)), self.value(end), self.value(step));
        let header = || {
            let index = self.get(counter);
            (self.lt(index, end), index)
        };
        self.repeat_while(header, |index| {
            body(index);
            self.set(counter, self.add(index, step));
        });
    }

    binary_methods! {
        add => Alu::Add,
        sub => Alu::Sub,
        mul => Alu::Mul,
        div => Alu::Div,
        rem => Alu::Rem,
        min => Alu::Min,
        max => Alu::Max,
        and => Alu::And,
        or => Alu::Or,
        xor => Alu::Xor,
        eq => Alu::Compare(Comparison::Eq),
        ne => Alu::Compare(Comparison::Ne),
        lt => Alu::Compare(Comparison::Lt),
        le => Alu::Compare(Comparison::Le),
    }

    pub fn shl(&self, a: Value, amount: impl Into<Operand>) -> Value {
        self.alu(Alu::Shl, &[a, self.value(amount)])
    }

    pub fn shr(&self, a: Value, amount: impl Into<Operand>) -> Value {
        self.alu(Alu::Shr, &[a, self.value(amount)])
    }

    /// `first` plus the integers `rest`, added from the outermost block inward so that partial
    /// sums leave the loops that they do not depend on.
    pub fn sum(&self, first: Value, rest: impl IntoIterator<Item = Value>) -> Value {
        let mut terms = vec![(self.facts(first).depth, first)];
        for term in rest {
            terms.push((self.facts(term).depth, term));
        }
        terms.sort();
        terms[1..].iter().fold(terms[0].1, |sum, term| self.add(sum, term.1))
    }

    /// Logical negation of a `Bool`.
    pub fn not(&self, a: Value) -> Value {
        self.xor(a, 1)
    }

    pub fn select(&self, condition: Value, then: Value, otherwise: impl Into<Operand>) -> Value {
        self.alu(Alu::Select, &[condition, then, self.like(then, otherwise)])
    }

    pub fn fma(&self, a: Value, b: impl Into<Operand>, c: impl Into<Operand>) -> Value {
        self.alu(Alu::Fma, &[a, self.value(b), self.value(c)])
    }

    pub fn permute(&self, low: Value, high: Value, selector: impl Into<Operand>) -> Value {
        self.alu(Alu::Permute, &[low, high, self.value(selector)])
    }

    /// `value` in another lane of the subgroup.
    pub fn shuffle(&self, how: Shuffle, value: Value, selector: impl Into<Operand>) -> Value {
        self.inst(Op::Shuffle(how), &[value, self.value(selector)], &[self.type_of(value)])[0]
    }

    pub fn widen(&self, a: Value) -> Value {
        self.alu(Alu::Widen, &[a])
    }

    pub fn bitcast(&self, a: Value) -> Value {
        self.alu(Alu::Bitcast, &[a])
    }
}

impl Facts {
    const UNKNOWN: Facts = Facts { depth: 0, constant: None, possible_bits: !0, definition: None };
}

impl State {
    fn define(&mut self, ty: Type, facts: Facts) -> Value {
        self.facts.push(facts);
        Value(push(&mut self.function.values, ty))
    }
}

impl Alu {
    /// The type of the result, from those of the first and last arguments.
    pub fn result_type(self, first: Type, last: Type) -> Type {
        match self {
            Alu::Select => last,
            Alu::Compare(_) | Alu::CompareSigned(_) => Type::Bool,
            Alu::Widen => Type::Wide,
            Alu::Dot2 => Type::F32,
            Alu::Bitcast if first == Type::Word => Type::F32,
            Alu::UnsignedToFloat | Alu::SignedToFloat | Alu::UnpackHalf { .. } => Type::F32,
            Alu::Bitcast | Alu::Narrow | Alu::FloatToSigned => Type::Word,
            Alu::PackHalves(_) | Alu::PackFp8(_) => Type::Word,
            _ => first,
        }
    }
}

fn push<T>(list: &mut Vec<T>, item: T) -> u32 {
    list.push(item);
    list.len() as u32 - 1
}

/// The bits that a number no greater than `limit` may have.
fn up_to(limit: u64) -> u32 {
    u64::MAX.checked_shr(limit.leading_zeros()).unwrap_or(0) as u32
}

fn possible_bits(alu: Alu, ty: Type, facts: [Facts; 3]) -> u32 {
    let [a, b, c] = [facts[0].possible_bits, facts[1].possible_bits, facts[2].possible_bits];
    let from_bit = |bit: u32| u32::MAX.checked_shl(bit).unwrap_or(0);
    match (alu, ty, facts[1].constant) {
        (Alu::Select, ..) => b | c,
        (_, Type::Bool | Type::Wide | Type::F32, _) => !0,
        (Alu::And, ..) => a & b,
        (Alu::Or | Alu::Xor, ..) => a | b,
        (Alu::AndOr, ..) => a & b | c,
        (Alu::Add, ..) if a & b == 0 => a | b,
        (Alu::Add, ..) => up_to(u64::from(a) + u64::from(b)) & from_bit((a | b).trailing_zeros()),
        (Alu::Mul, ..) => {
            up_to(u64::from(a) * u64::from(b)) & from_bit(a.trailing_zeros() + b.trailing_zeros())
        }
        (Alu::Shl, _, Some(amount)) => a.wrapping_shl(amount as u32),
        (Alu::Shr, _, Some(amount)) => a.wrapping_shr(amount as u32),
        (Alu::Div, _, Some(divisor @ 1..)) => up_to(u64::from(a) / divisor),
        (Alu::Shr | Alu::Div, ..) => up_to(a.into()),
        (Alu::Min | Alu::Rem, ..) => up_to(a.min(b).into()),
        (Alu::Popcount, ..) => 63,
        (Alu::Permute, ..) if facts[2].constant.is_some() => {
            evaluate(alu, ty, [a, b, c].map(u64::from)) as u32
        }
        _ => !0,
    }
}

#[cfg(test)]
mod tests;
