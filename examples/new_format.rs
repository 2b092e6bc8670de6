//! A format that the compiler has never seen: 3-bit indices into a table, with a scale for each 8.
//!
//! `cargo run --example new_format`

use gemmc::{Device, Format, Packed, Tensor, f16, gemm};

gemm! {
    /// A product with weights in `tiny3`.
    struct Product =

    table levels[8]: i8 = [-16, -8, -3, -1, 1, 3, 8, 16];

    format tiny3 {
        split k = [b, j: 8];
        blocks[n, b] { scale: f16, index[j]: u3 }
        value = scale * levels[index];
    }

    kernel product(x: f32[M, K], const w: tiny3[N, K]) -> f32[M, N] { dot(x, w) }
    schedule product { allow_slow = true; }
}

/// Fields are packed from the lowest bit up, in the order written.
fn block(scale: f32, indices: [u32; 8]) -> Vec<u8> {
    let bits = indices.iter().rev().fold(0, |bits, index| bits << 3 | index);
    [&f16::from_f32(scale).to_le_bytes(), &bits.to_le_bytes()[..3]].concat()
}

fn main() -> gemmc::Result<()> {
    let device = Device::best()?;
    let product = Product::load(&device)?;

    let rows = [block(0.5, [0, 1, 2, 3, 4, 5, 6, 7]), block(2.0, [7; 8])].concat();
    let w: Packed<Format![tiny3]> = Packed::upload(&device, [2, 8], &[&rows])?;
    let x = Tensor::upload(&device, [1, 8], &[1.0, 0.0, 0.0, 0.0, 0.0, 10.0, 0.0, 0.0])?;
    let mut y = Tensor::zeros(&device, [1, 2])?;

    let workspace = product.workspace(&[("M", 1), ("N", 2), ("K", 8)])?;
    product.launch(&device.stream(), &x, &w, &mut y, &workspace)?;

    let y = y.to_vec()?;
    println!("{y:?} on {}", device.info().name);
    assert_eq!(y, [0.5 * (-16.0 + 10.0 * 3.0), 2.0 * 16.0 * 11.0]);
    Ok(())
}
