//! The operations that a GPU has and the host lacks, as the vendors' manuals define them.

use crate::fibers::Block;
use crate::matrix::Product;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Type};

/// An intrinsic's arguments, and then its result.
pub(crate) type Words = [u32; 32];

#[derive(Clone, Copy)]
pub(crate) enum Intrinsic {
    Local(Local),
    Collective(Collective),
}

/// What a thread does alone.
#[derive(Clone, Copy)]
pub(crate) enum Local {
    /// It only instructs the compiler, or waits for what the host has already done.
    Nothing,
    ThreadIndex,
    BlockPosition(usize),
    GridWidth,
    /// On `Word`s.
    Alu(Alu),
    /// `v_perm_b32`.
    PermuteBytes,
    /// `v_dot4_i32_i8`.
    SignedDot,
    /// `v_dot4_i32_iu8`, with a flag before each operand that says whether it is signed.
    MixedDot,
    /// `v_cvt_pk_f32_fp8` on gfx12 and gfx950.
    WidenFp8,
    /// `v_cvt_pk_rtz_f16_f32`.
    TruncateToHalves,
}

/// What threads meet to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Collective {
    BlockBarrier,
    SubgroupBarrier,
    /// `v_readfirstlane_b32`.
    FirstLane,
    /// `v_readlane_b32`: `(value, source lane)`.
    ReadLane,
    /// `ds_bpermute_b32`: `(4 * source lane, value)`.
    Gather,
    /// `v_mov_b32_dpp`: `(old, value, control, row mask, bank mask)`.
    Dpp,
    /// Of one `f32` from each lane.
    Sum,
    Multiply(Product),
}

impl Local {
    pub fn run(self, block: &Block<'_>, thread: u32, words: &mut Words) {
        let arg = |index: usize| words[index];
        words[0] = match self {
            Local::Nothing => return,
            Local::ThreadIndex => thread,
            Local::BlockPosition(axis) => block.position[axis],
            Local::GridWidth => block.width,
            Local::Alu(alu) => {
                gemmc_ir::evaluate(alu, Type::Word, [0, 1, 2].map(|i| arg(i).into())) as u32
            }
            Local::PermuteBytes => permute_bytes(arg(0), arg(1), arg(2)),
            Local::SignedDot => dot((1, arg(0)), (1, arg(1)), arg(2)),
            Local::MixedDot => dot((arg(0), arg(1)), (arg(2), arg(3)), arg(4)),
            Local::WidenFp8 => {
                let pair = arg(0) >> (16 * arg(1));
                let widen = |code| (Elem::E4M3.decode(code) as f32).to_bits();
                words[1] = widen(pair >> 8);
                widen(pair)
            }
            Local::TruncateToHalves => truncate_to_half(arg(0)) | truncate_to_half(arg(1)) << 16,
        };
    }
}

fn permute_bytes(high: u32, low: u32, selectors: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(selectors.to_le_bytes().map(|selector| match usize::from(selector) {
        byte @ 0..8 => bytes[byte],
        sign @ 8..12 => (bytes[2 * (sign - 8) + 1] as i8 >> 7) as u8,
        12 => 0,
        _ => 0xff,
    }))
}

fn dot(a: (u32, u32), b: (u32, u32), sum: u32) -> u32 {
    let lanes = |(signed, word): (u32, u32)| {
        word.to_le_bytes().map(|byte| if signed != 0 { i32::from(byte as i8) } else { byte.into() })
    };
    let products = lanes(a).into_iter().zip(lanes(b)).map(|(a, b)| a * b);
    sum.wrapping_add_signed(products.sum())
}

fn truncate_to_half(bits: u32) -> u32 {
    let value = f64::from(f32::from_bits(bits));
    let nearest = Elem::F16.encode(value);
    nearest - u32::from(Elem::F16.decode(nearest).abs() > value.abs())
}

/// The lane that `lane` reads, by the manuals' table of `DPP_CTRL`.
fn dpp_source(words: &Words, lane: usize) -> Option<usize> {
    let control = (words[3..5] == [0xf; 2]).then_some(words[2] as usize)?;
    Some(match control {
        0..0x100 => lane & !3 | control >> (2 * (lane % 4)) & 3,
        0x121..0x130 => lane & !15 | ((lane + 16 - control % 16) % 16),
        0x141 => lane & !7 | (7 - lane % 8),
        _ => return None,
    })
}

impl Collective {
    pub fn run(self, lanes: &mut [&mut Words]) -> Result<(), String> {
        let count = lanes.len();
        let result = |lane: usize| match self {
            Collective::Gather => lanes[lanes[lane][0] as usize / 4 % count][1],
            Collective::ReadLane => lanes[lanes[0][1] as usize % count][0],
            Collective::Sum => lanes.iter().map(|w| f32::from_bits(w[0])).sum::<f32>().to_bits(),
            _ => lanes[0][0],
        };
        match self {
            Collective::BlockBarrier | Collective::SubgroupBarrier => {}
            Collective::Multiply(product) => product.run(lanes)?,
            Collective::Dpp => {
                let moved = (0..count).map(|lane| Some(lanes[dpp_source(lanes[lane], lane)?][1]));
                let moved =
                    moved.collect::<Option<Vec<u32>>>().ok_or("that DPP is not emulated")?;
                lanes.iter_mut().zip(moved).for_each(|(words, moved)| words[0] = moved);
            }
            _ => {
                let results: Vec<u32> = (0..count).map(result).collect();
                lanes.iter_mut().zip(results).for_each(|(words, result)| words[0] = result);
            }
        }
        Ok(())
    }
}
