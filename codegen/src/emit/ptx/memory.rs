//! Addresses, loads, stores and copies.

use super::{Class, Operand, Printer, vector};
use gemmc_ir::{Access, Alu, Caching, Op, Space, Value};

impl Printer<'_> {
    /// A register holding the address of `offset` in `space`.
    pub(super) fn address(&mut self, space: Space, offset: Value) -> Operand {
        if let Some(&known) = self.addresses.get(&(space, offset)) {
            return known;
        }
        let bytes = self.operand(offset);
        let address = match space {
            Space::Shared => {
                self.compute(Class::Bits32, "add.u32", format_args!("%shared, {bytes}"))
            }
            Space::Buffer(index) => {
                self.compute(Class::Bits64, "add.u64", format_args!("%base{index}, {bytes}"))
            }
            Space::Constant => {
                self.compute(Class::Bits64, "mad.wide.u32", format_args!("{bytes}, 1, %constants"))
            }
        };
        self.addresses.insert((space, offset), address);
        address
    }

    /// The same for an `offset` that is a shared part plus a word that counts units of 16 bytes. Left
    /// to itself, `ptxas` takes three instructions for each row that is gathered.
    fn gathered(&mut self, space: Space, offset: Value) -> Option<Operand> {
        let operands = |value: Value, alu: Alu| {
            self.definition(value).filter(|it| it.op == Op::Alu(alu)).map(|it| &it.args[..])
        };
        let &[x, y] = operands(offset, Alu::Add)? else { return None };
        let (shared, word) = [(x, y), (y, x)].into_iter().find_map(|(shared, own)| {
            let &[wide, unit] = operands(own, Alu::Mul)? else { return None };
            (self.constant(unit)? == 16).then_some((shared, operands(wide, Alu::Widen)?[0]))
        })?;
        let (shared, word) = (self.address(space, shared), self.operand(word));
        Some(self.compute(Class::Bits64, "mad.wide.u32", format_args!("{word}, 16, {shared}")))
    }

    fn location(&mut self, access: &Access, offset: Value) -> String {
        let address = self.address(access.space, offset);
        match access.displacement {
            0 => format!("[{address}]"),
            // An immediate offset is signed.
            far @ 0x8000_0000.. if access.space != Space::Shared => {
                let sum = self.compute(Class::Bits64, "add.u64", format_args!("{address}, {far}"));
                format!("[{sum}]")
            }
            near => format!("[{address}+{}]", near as i32),
        }
    }

    pub(super) fn load(&mut self, access: &Access, offset: Value, results: &[Operand]) {
        let space = match (access.space, access.caching) {
            (Space::Shared, _) => "shared",
            (Space::Constant, _) => "global.nc",
            (_, Caching::Normal) => "global",
            (_, Caching::Once) => "global.cs",
            (_, Caching::Coherent) => "relaxed.gpu.global",
            (_, Caching::Streamed) => {
                self.require_version(74);
                "global.nc.L1::no_allocate"
            }
        };
        let location = self.location(access, offset);
        put!(self, "ld.{space}.{} {}, {location}", width(access.bytes), words(results));
    }

    pub(super) fn store(&mut self, access: &Access, offset: Value, values: &[Operand]) {
        let space = match (access.space, access.caching) {
            (Space::Shared, _) => "shared",
            (_, Caching::Coherent) => "relaxed.gpu.global",
            _ => "global",
        };
        let location = self.location(access, offset);
        let values = self.in_registers(values);
        put!(self, "st.{space}.{} {location}, {}", width(access.bytes), words(&values));
    }

    pub(super) fn atomic_add(
        &mut self,
        (space, acquires): (Space, bool),
        offset: Value,
        amount: Operand,
        old: Operand,
    ) {
        let address = self.address(space, offset);
        let space = if space == Space::Shared { "shared" } else { "global" };
        let order = if acquires { ".acquire.gpu" } else { "" };
        put!(self, "atom{order}.{space}.add.u32 {old}, [{address}], {amount}");
    }

    /// The condition, if `valid` chooses between `bytes` and 0. A predicate spares `ptxas` the
    /// arithmetic that a count of bytes takes.
    fn all_or_nothing(&mut self, valid: Value, bytes: u8) -> Option<Operand> {
        let mut arms = None;
        self.function.for_each_inst(|inst| {
            if inst.op == Op::Alu(Alu::Select) && inst.results[0] == valid {
                arms = inst.args.first_chunk::<3>().copied();
            }
        });
        let [condition, then, otherwise] = arms?.map(|value| self.operand(value));
        ([then, otherwise] == [Operand::Integer(bytes.into()), Operand::Integer(0)])
            .then_some(condition)
    }

    pub(super) fn async_copy(&mut self, buffer: u32, bytes: u8, args: &[Value]) {
        let to = self.address(Space::Shared, args[0]);
        let space = Space::Buffer(buffer);
        let from = self.gathered(space, args[1]).unwrap_or_else(|| self.address(space, args[1]));
        let level = if bytes == 16 { "cg" } else { "ca" };
        let sizes = match self.operand(args[2]) {
            valid if valid == Operand::Integer(bytes.into()) => valid.to_string(),
            valid => match self.all_or_nothing(args[2], bytes) {
                Some(is_wanted) => {
                    self.require_version(75);
                    let ignored =
                        self.compute(Class::Predicate, "not.pred", format_args!("{is_wanted}"));
                    format!("{bytes}, {ignored}")
                }
                None => format!("{bytes}, {valid}"),
            },
        };
        put!(self, "cp.async.{level}.shared.global [{to}], [{from}], {sizes}");
    }
}

pub(super) fn width(bytes: u8) -> &'static str {
    match bytes {
        1 => "u8",
        2 => "u16",
        4 => "b32",
        8 => "v2.b32",
        _ => "v4.b32",
    }
}

pub(super) fn words(operands: &[Operand]) -> String {
    match operands {
        [one] => one.to_string(),
        several => vector(several),
    }
}
