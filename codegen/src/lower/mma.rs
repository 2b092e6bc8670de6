//! NVIDIA's 16 by 8 by 16 product of 16-bit floats, on operands that are made in registers.

use gemmc_ir::{Builder, Half, MatrixUnit, Mma, Op, Type, Value};

/// `sums` plus the product of a lane's four words of rows and its two words of a column.
pub fn multiply_halves(
    b: &Builder,
    half: Half,
    rows: &[Value],
    column: &[Value],
    sums: [Value; 4],
) -> [Value; 4] {
    let mma = Mma { unit: MatrixUnit::Nvidia, shape: [16, 8, 16], a: half.elem(), b: half.elem() };
    let sums = b.inst(Op::Mma(mma), &[rows, column, &sums].concat(), &[Type::F32; 4]);
    [0, 1, 2, 3].map(|i| sums[i])
}

/// A lane's two words of row g and two of row g + 8, in the order that the unit takes them.
pub fn interleaved([upper, lower]: [[Value; 2]; 2]) -> [Value; 4] {
    [upper[0], lower[0], upper[1], lower[1]]
}
