//! Where a thread finds its chunk of the first operand.

use gemmc_ir::{Builder, Value};

use super::activations::{ActivationTile, Converted};
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;

pub struct Tokens<'a> {
    pub tile: &'a ActivationTile<'a>,
    home: Home,
}

enum Home {
    /// In the activation tile, from this element on.
    Shared(Index),
    /// One token's, in the form that the tile would hold.
    Registers(Converted),
}

impl<'a> Tokens<'a> {
    pub fn shared(tile: &'a ActivationTile<'a>, start: Index) -> Tokens<'a> {
        Tokens { tile, home: Home::Shared(start) }
    }

    /// Loads and converts the chunk of `row` that begins at `start`.
    pub fn load(tile: &'a ActivationTile<'a>, launch: &Launch, row: &Point, start: &Index) -> Self {
        let (mut matrix, scales) = tile.bind(launch, row);
        matrix.regions.iter_mut().for_each(|region| region.has_narrow_terms = true);
        let point = |k| row.with(launch.problem.kernel.summed, start.clone() + k);
        let points = Vec::from_iter((0..tile.plan.shape.depth).map(point));
        let (mut decoder, mut all) = (matrix.decoder(), Converted::default());
        for points in points.chunks(tile.piece as usize) {
            let scale = |it: &Matrix| it.decoder().value(&tile.scale_point(&launch.b, &points[0]));
            let piece = tile.convert(launch, &mut decoder, points, scales.as_ref().map(scale));
            all.words.extend(piece.words);
            all.factors.extend(piece.factors);
        }
        Tokens { tile, home: Home::Registers(all) }
    }

    /// `count` words of elements, from the chunk's `k`-th on.
    pub fn words(&self, b: &Builder, token: u32, k: u32, count: u32) -> Vec<Value> {
        match &self.home {
            Home::Shared(start) => {
                self.tile.words(b, Index::constant(token), &(start.clone() + k), count)
            }
            Home::Registers(all) => {
                all.words[(k * self.tile.element_bytes() / 4) as usize..][..count as usize].to_vec()
            }
        }
    }

    /// The scale and the sum of the segment at `k`, where they are kept.
    pub fn factors(&self, b: &Builder, token: u32, k: u32) -> [Option<Value>; 2] {
        match &self.home {
            Home::Shared(start) => self.tile.segment_factors(b, token, &(start.clone() + k)),
            Home::Registers(all) => {
                let first = k / self.tile.plan.segment * self.tile.factors();
                self.tile.scale_and_sum(all.factors[first as usize..].iter().copied())
            }
        }
    }
}
