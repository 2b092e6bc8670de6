//! A code object's instructions, its main loop, and how many of its waves fit on a card.

use crate::CodeObject;
use gemmc_codegen::Arch;
use gemmc_codegen::emit::amdgpu::{Instruction, disassemble};
use std::collections::BTreeMap;

/// SIMDs that share one LDS: a workgroup processor of RDNA, or a compute unit of CDNA.
const SIMDS: u32 = 4;
const LDS_GRANULE: u32 = 512;

/// What one SIMD holds.
struct Simd {
    waves: u32,
    vector_registers: u32,
    /// A wave's vector registers are a multiple of this.
    granule: u32,
    /// On RDNA every wave has its own.
    scalar_registers: Option<u32>,
    lds_bytes: u32,
}

const RDNA: Simd = Simd {
    waves: 16,
    vector_registers: 1536,
    granule: 24,
    scalar_registers: None,
    lds_bytes: 128 * 1024,
};

const CDNA: Simd = Simd {
    waves: 8,
    vector_registers: 512,
    granule: 8,
    scalar_registers: Some(800),
    lds_bytes: 64 * 1024,
};

/// How mnemonics start: those of the matrix and dot units, and the other products.
const UNITS: [&str; 3] = ["v_wmma", "v_mfma", "v_dot"];
const FMAS: [&str; 3] = ["v_fma", "v_pk_fma", "v_dual_fma"];
const WIDE_LOADS: [&str; 2] = ["global_load_b128", "global_load_dwordx4"];
/// These only say when others may issue.
const HINTS: [&str; 4] = ["s_wait", "s_delay_alu", "s_nop", "s_clause"];

/// A kernel's machine code.
pub struct Listing {
    /// In order of address.
    pub instructions: Vec<Instruction>,
    /// For each instruction, whether it belongs to the loop along K.
    pub in_main_loop: Vec<bool>,
}

impl CodeObject<'_> {
    /// The waves that a SIMD holds, on average, once the card is full of this kernel's blocks.
    pub fn occupancy(&self) -> f32 {
        let simd = if self.lanes == 64 { CDNA } else { RDNA };
        let by_vectors =
            simd.vector_registers / self.vector_registers.max(1).next_multiple_of(simd.granule);
        let by_scalars = simd.scalar_registers.map(|all| all / self.scalar_registers.max(1));
        let waves = simd.waves.min(by_vectors).min(by_scalars.unwrap_or(u32::MAX));
        let in_block = self.threads.div_ceil(self.lanes).max(1);
        let by_lds = simd.lds_bytes.checked_div(self.shared_bytes.next_multiple_of(LDS_GRANULE));
        let blocks = (SIMDS * waves / in_block).min(by_lds.unwrap_or(u32::MAX));
        (blocks * in_block) as f32 / SIMDS as f32
    }

    /// Disassembles the kernel.
    pub fn listing(&self) -> Result<Listing, String> {
        let arch = Arch::matching(&self.arch).pop().ok_or(format!("{} is unknown", self.arch))?;
        let instructions = disassemble(self.code, arch).map_err(|error| error.to_string())?;
        let merit = |members: &Vec<bool>| {
            let counts = count(&instructions, members);
            let of = |kind: &[&str]| -> u32 {
                counts.iter().filter(|(name, _)| is_among(name, kind)).map(|(_, n)| n).sum()
            };
            (of(&UNITS), of(&WIDE_LOADS) > 0, of(&FMAS))
        };
        let in_main_loop = loops(&instructions).into_iter().max_by_key(merit);
        let in_main_loop = in_main_loop.unwrap_or(vec![false; instructions.len()]);
        Ok(Listing { instructions, in_main_loop })
    }
}

impl Listing {
    /// How often each mnemonic stands in the main loop, leaving out waits and hints.
    pub fn main_loop(&self) -> BTreeMap<String, u32> {
        count(&self.instructions, &self.in_main_loop)
    }

    /// The main loop's matrix or dot instruction if it has one, and else its commonest product.
    pub fn product(&self) -> Option<String> {
        let products = self.main_loop().into_iter();
        let products = products.filter(|(name, _)| is_among(name, &UNITS) || is_among(name, &FMAS));
        products.max_by_key(|(name, count)| (is_among(name, &UNITS), *count)).map(|(name, _)| name)
    }
}

fn count(instructions: &[Instruction], members: &[bool]) -> BTreeMap<String, u32> {
    let mut counts = BTreeMap::new();
    for (name, &is_member) in instructions.iter().map(mnemonic).zip(members) {
        if is_member && !is_among(name, &HINTS) {
            *counts.entry(name.to_owned()).or_default() += 1;
        }
    }
    counts
}

fn is_among(mnemonic: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| mnemonic.starts_with(start))
}

/// Without the suffix that names an encoding.
fn mnemonic(instruction: &Instruction) -> &str {
    let name = instruction.text.split(' ').next().unwrap_or_default();
    name.trim_end_matches("_e32").trim_end_matches("_e64")
}

/// The instructions that can run right after each.
fn successors(instructions: &[Instruction]) -> Vec<Vec<usize>> {
    let after = |(index, instruction): (usize, &Instruction)| {
        let name = mnemonic(instruction);
        let goes_on = !matches!(name, "s_branch" | "s_endpgm") && index + 1 < instructions.len();
        let target = || {
            let words: u16 = instruction.text.split_once(' ')?.1.parse().ok()?;
            let offset = (instruction.offset + 4).checked_add_signed(4 * words as i16 as isize)?;
            instructions.binary_search_by_key(&offset, |it| it.offset).ok()
        };
        let is_branch = name == "s_branch" || name.starts_with("s_cbranch");
        goes_on.then_some(index + 1).into_iter().chain(is_branch.then(target).flatten()).collect()
    };
    instructions.iter().enumerate().map(after).collect()
}

fn reachable(edges: &[Vec<usize>], start: usize) -> Vec<bool> {
    let (mut is_seen, mut open) = (vec![false; edges.len()], edges[start].clone());
    while let Some(node) = open.pop() {
        if !std::mem::replace(&mut is_seen[node], true) {
            open.extend(&edges[node]);
        }
    }
    is_seen
}

/// The members of each outermost loop. Blocks are laid out in any order, so a backward branch
/// alone neither makes a loop nor bounds one.
fn loops(instructions: &[Instruction]) -> Vec<Vec<bool>> {
    let forward = successors(instructions);
    let mut backward = vec![Vec::new(); forward.len()];
    for (from, targets) in forward.iter().enumerate() {
        targets.iter().for_each(|&to| backward[to].push(from));
    }
    let mut loops: Vec<Vec<bool>> = Vec::new();
    for (from, targets) in forward.iter().enumerate() {
        if targets.iter().any(|&to| to <= from) && !loops.iter().any(|members| members[from]) {
            let both = reachable(&forward, from).into_iter().zip(reachable(&backward, from));
            let members: Vec<bool> = both.map(|(follows, precedes)| follows && precedes).collect();
            loops.extend(members[from].then_some(members));
        }
    }
    loops
}
