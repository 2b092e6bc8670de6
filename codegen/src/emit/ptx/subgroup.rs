//! Instructions that a warp runs together.

use super::{Class, Operand, Printer, vector};
use crate::Error;
use gemmc_element::Elem;
use gemmc_ir::{MatrixUnit, Mma, Shuffle, Space, Value};

impl Printer<'_> {
    pub(super) fn shuffle(&mut self, how: Shuffle, value: Operand, lane: Operand, result: Operand) {
        let mode = if how == Shuffle::Xor { "bfly" } else { "idx" };
        let value = self.in_register(value);
        put!(self, "shfl.sync.{mode}.b32 {result}, {value}, {lane}, 31, -1");
    }

    pub(super) fn subgroup_sum(&mut self, value: Operand, result: Operand) {
        self.copy(result, value);
        for distance in [16, 8, 4, 2, 1] {
            let other = self.fresh(Class::Bits32);
            self.shuffle(Shuffle::Xor, result, Operand::Integer(distance), other);
            put!(self, "add.rn.f32 {result}, {result}, {other}");
        }
    }

    pub(super) fn load_matrix(&mut self, transposed: bool, offset: Value, results: &[Operand]) {
        self.require_version(65);
        let address = self.address(Space::Shared, offset);
        let form = matrix_form(results.len(), transposed);
        put!(self, "ldmatrix.{form} {}, [{address}]", vector(results));
    }

    pub(super) fn mma(
        &mut self,
        mma: &Mma,
        args: &[Operand],
        sums: &[Operand],
    ) -> Result<(), Error> {
        if !mma.exists_on(self.arch) {
            return Err(self.unsupported(mma));
        }
        self.require_version(65);
        let [m, n, k] = mma.shape.map(u32::from);
        let args = self.in_registers(args);
        let (a, rest) = args.split_at((m * k * mma.a.bits() / 1024) as usize);
        let (b, c) = rest.split_at(rest.len() - sums.len());
        let (b, scales) = b.split_at((n * k * mma.b.bits() / 1024) as usize);
        let mut registers = [sums, a, b, c].map(vector).join(", ");
        // Each word's first byte counts, of the first lanes in each quad.
        scales.iter().for_each(|scales| registers += &format!(", {scales}, {{0, 0}}"));
        let (kind, scale) = match mma.unit {
            MatrixUnit::BlockScaled { scale, group } => {
                let kind = if mma.a.bits() == 4 { "mxf4nvf4" } else { "mxf8f6f4" };
                let count = k / u32::from(group);
                (format!(".kind::{kind}.block_scale.scale_vec::{count}X"), format!(".u{scale}"))
            }
            _ => Default::default(),
        };
        let (sum, a, b) = (sum_type(mma.a), input_type(mma.a), input_type(mma.b));
        put!(
            self,
            "mma.sync.aligned.m{m}n{n}k{k}.row.col{kind}.{sum}.{a}.{b}.{sum}{scale} {registers}"
        );
        Ok(())
    }
}

/// The qualifiers of `ldmatrix` and `stmatrix`.
pub(super) fn matrix_form(count: usize, transposed: bool) -> String {
    format!("sync.aligned.m8n8.x{count}{}.shared.b16", if transposed { ".trans" } else { "" })
}

pub(super) fn input_type(elem: Elem) -> String {
    match elem {
        Elem::Int(bits) => format!("s{bits}"),
        other => other.to_string(),
    }
}

pub(super) fn sum_type(input: Elem) -> &'static str {
    if input.is_float() { "f32" } else { "s32" }
}
