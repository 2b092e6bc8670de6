//! `quantize` within a warp. Its codes go on as `f16`, in which they and their sums are exact.

use super::operands::PIECE;
use crate::lower::quantize::{Quantizer, across_lanes, magnitude_bits, widened_codes};
use gemmc_element::Elem;
use gemmc_ir::{Builder, Special, Value};

type Piece = [Value; PIECE as usize];

/// For each of a lane's pieces, its codes in pairs, and the scale of the run that it is part of.
pub fn quantize(
    b: &Builder,
    elem: Elem,
    run: u32,
    pieces: &[Piece],
) -> Vec<([[Value; 2]; 2], Value)> {
    let lanes = run / PIECE;
    let (lane, mut quantized) = (b.special(Special::LaneIndex), Vec::new());
    // The divisions are slow, so each lane of a run does those of another piece.
    for pieces in pieces.chunks(lanes as usize) {
        let (member, leader) = (b.rem(lane, lanes), b.and(lane, !(lanes - 1)));
        let largest = pieces.iter().map(|piece| largest_magnitude(b, piece, lanes)).zip(0..);
        let own = largest.reduce(|(own, _), (next, i)| (b.select(b.eq(member, i), next, own), i));
        let own = Quantizer::new(b, elem, own.map_or(b.word(0), |(own, _)| own));
        for (piece, i) in pieces.iter().zip(0..) {
            let quantizer = if pieces.len() > 1 { own.of_lane(b, b.add(leader, i)) } else { own };
            let codes =
                [0, 4].map(|first| quantizer.codes(b, [0, 1, 2, 3].map(|i| piece[first + i])));
            quantized.push((codes.map(|bytes| widened_codes(b, elem, bytes)), quantizer.scale));
        }
    }
    quantized
}

fn largest_magnitude(b: &Builder, piece: &Piece, lanes: u32) -> Value {
    let own = piece.iter().fold(b.word(0), |most, &value| b.max(most, magnitude_bits(b, value)));
    across_lanes(b, own, lanes, |x, y| b.max(x, y))
}
