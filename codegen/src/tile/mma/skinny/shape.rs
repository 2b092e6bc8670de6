//! The choices that make one variant.

use super::operands::SkinnyOperands;

/// Columns of one matrix instruction.
pub const TILE_TOKENS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SkinnyTiling {
    /// Tokens that a block takes at once.
    pub tokens: u32,
    /// Warps that multiply. They lie side by side along K.
    pub warps: u32,
    /// The depth that one of them takes in one step.
    pub span: u32,
    /// K may end inside a span.
    pub ragged: bool,
    /// The most stages in the pipeline.
    pub stages: u32,
    /// Which deal of a span to lanes, counting from the cheapest.
    pub k_order: usize,
}

impl SkinnyTiling {
    pub const MOST_STAGES: u32 = 16;

    /// Products that share a launch have a name in common, which leaves out the span of each.
    pub fn name(&self, is_shared: bool) -> String {
        let SkinnyTiling { tokens, warps, span, .. } = self;
        let span = if is_shared { String::new() } else { format!("x{span}") };
        let ragged = if self.ragged { "-ragged" } else { "" };
        let deal = if self.k_order == 0 { String::new() } else { format!("-deal{}", self.k_order) };
        format!("stream-{tokens}{span}-w{warps}{ragged}{deal}")
    }

    /// Blocks that must fit on an SM together.
    pub fn blocks_per_sm(&self, operands: &SkinnyOperands) -> u32 {
        let arch = operands.problem.arch;
        if arch.has_room_for_next() || self.warps <= 4 { 2 } else { 1 }
    }

    /// Blocks among which an SM's registers are divided. A card may have the shared memory for the
    /// next launch's block, even where the architecture does not promise it.
    pub fn register_shares(&self, operands: &SkinnyOperands) -> u32 {
        if operands.problem.arch.has.dependent_launch { 2 } else { self.blocks_per_sm(operands) }
    }

    /// What a thread may then have. Each quarter of an SM has 512 for each lane.
    pub fn registers(&self, operands: &SkinnyOperands) -> u32 {
        let warps = self.warps + 1;
        (512 / (self.register_shares(operands) * warps).div_ceil(4) / 8 * 8).min(255)
    }

    /// The depth that all its warps take in one step.
    pub fn chunk_depth(&self) -> u32 {
        self.span * self.warps
    }

    /// Whether a tile of at most eight rows has code of its own, which decodes half as much. Many
    /// quantized tokens leave no registers for that.
    pub fn skips_half_tiles(&self, it: &SkinnyOperands) -> bool {
        let decodes_rows = it.weights[0].dense_elem().is_none() && it.line_rows == 1;
        let has_room = it.quantized.is_none() || self.tokens <= 4;
        decodes_rows && has_room && it.staged_lines().next().is_some()
    }

    pub fn token_tiles(&self) -> u32 {
        self.tokens.div_ceil(TILE_TOKENS)
    }

    /// What K must be a multiple of.
    pub fn grain(&self, operands: &SkinnyOperands) -> u32 {
        operands.ragged_grain(self.span).filter(|_| self.ragged).unwrap_or(self.span)
    }
}
