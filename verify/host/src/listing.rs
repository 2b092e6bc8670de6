//! A code object's instructions, its main loop, and how many of its waves fit on a card.

use crate::CodeObject;
use gemmc_codegen::Arch;
use gemmc_codegen::emit::amdgpu::{Instruction, disassemble};
use std::collections::BTreeMap;

/// SIMDs that share one LDS: a workgroup processor of RDNA, or a compute unit of CDNA.
const SIMDS: u32 = 4;
const LDS_GRANULE: u32 = 512;
const MOST_WAITS: u32 = 99;

/// The waves that a SIMD holds, and its scalar registers. On RDNA every wave has its own.
const RDNA: (u32, Option<u32>) = (16, None);
const CDNA: (u32, Option<u32>) = (8, Some(800));

/// A SIMD deals its vector registers out in so many equal parts.
const REGISTER_GRANULES: u32 = 64;

/// How mnemonics start: those of the matrix and dot units, and the other products.
const UNITS: [&str; 3] = ["v_wmma", "v_mfma", "v_dot"];
const FMAS: [&str; 3] = ["v_fma", "v_pk_fma", "v_dual_fma"];
const WIDE_LOADS: [&str; 3] = ["global_load_b64", "global_load_b128", "global_load_dwordx"];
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
    /// The waves that a SIMD of `arch` holds, on average, once the card is full of this kernel's blocks.
    pub fn occupancy(&self, arch: &Arch) -> f32 {
        let (most, scalars) = if self.lanes == 64 { CDNA } else { RDNA };
        let by_vectors = arch.amd.map(|amd| {
            let granule = amd.vector_registers / REGISTER_GRANULES;
            amd.vector_registers / self.vector_registers.max(1).next_multiple_of(granule)
        });
        let by_scalars = scalars.map(|all| all / self.scalar_registers.max(1));
        let waves = [by_vectors, by_scalars].into_iter().flatten().fold(most, u32::min);
        let in_block = self.threads.div_ceil(self.lanes).max(1);
        let lds_bytes = self.shared_bytes.next_multiple_of(LDS_GRANULE);
        let by_lds = arch.tuning.sm_shared_bytes.checked_div(lds_bytes);
        let blocks = (SIMDS * waves / in_block).min(by_lds.unwrap_or(u32::MAX));
        (blocks * in_block) as f32 / SIMDS as f32
    }

    /// Disassembles the kernel.
    pub fn listing(&self) -> Result<Listing, String> {
        let arch = Arch::ALL.into_iter().find(|arch| arch.processor() == self.arch);
        let arch = arch.ok_or(format!("{} is unknown", self.arch))?;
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

    /// How often, on its worst path, a round of the main loop waits for all of its loads from memory
    /// and then makes another. Each time costs a whole trip to memory with nothing in flight.
    pub fn full_waits(&self) -> u32 {
        let (next, inside) = (successors(&self.instructions), &self.in_main_loop);
        let outside = (0..next.len()).filter(|&at| !inside[at]);
        let Some(top) = outside.flat_map(|at| &next[at]).copied().find(|&to| inside[to]) else {
            return 0;
        };
        // The most at each instruction: before any load, with some in flight, and with all arrived.
        let (mut most, mut open) = (vec![[None; 3]; next.len()], vec![(top, 0, 0)]);
        while let Some((at, state, waits)) = open.pop() {
            // An inner loop could go on adding to the count.
            if most[at][state] >= Some(waits) || waits > MOST_WAITS {
                continue;
            }
            most[at][state] = Some(waits);
            let (state, waits) = match &self.instructions[at].text {
                text if text.starts_with("global_load") => (1, waits + u32::from(state == 2)),
                text if state == 1 && waits_for_all_loads(text) => (2, waits),
                _ => (state, waits),
            };
            let onward = next[at].iter().filter(|&&to| inside[to] && to != top);
            open.extend(onward.map(|&to| (to, state, waits)));
        }
        most.into_iter().flatten().flatten().max().unwrap_or(0)
    }

    /// Whether the main loop has a non-temporal load, as any generation spells that.
    pub fn streams(&self) -> bool {
        let inside = self.instructions.iter().zip(&self.in_main_loop).filter(|(_, is)| **is);
        let loads = inside.map(|(it, _)| &it.text).filter(|text| text.starts_with("global_load"));
        loads
            .flat_map(|text| text.split(' '))
            .any(|it| ["slc", "nt", "th:TH_LOAD_NT"].contains(&it))
    }

    /// The main loop's matrix or dot instruction if it has one, and else its commonest product.
    pub fn product(&self) -> Option<String> {
        let products = self.main_loop().into_iter();
        let products = products.filter(|(name, _)| is_among(name, &UNITS) || is_among(name, &FMAS));
        products.max_by_key(|(name, count)| (is_among(name, &UNITS), *count)).map(|(name, _)| name)
    }
}

fn waits_for_all_loads(text: &str) -> bool {
    let operand = || u32::from_str_radix(text.split_once(" 0x")?.1, 16).ok();
    match text.split(' ').next() {
        Some("s_waitcnt") => text.contains("vmcnt(0)"),
        Some("s_wait_loadcnt") => operand() == Some(0),
        Some("s_wait_loadcnt_dscnt") => operand().is_some_and(|counts| counts >> 8 == 0),
        _ => false,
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

#[test]
fn only_a_wait_for_all_loads_that_lies_between_two_counts() {
    let waits = |body: &str| {
        let branch = format!("s_cbranch_scc1 {}", -(body.split(';').count() as i16 + 1) as u16);
        let texts = ["s_nop 0"].into_iter().chain(body.split(';')).chain([&*branch, "s_endpgm"]);
        let instruction =
            |(at, text): (usize, &str)| Instruction { offset: 4 * at, text: text.into() };
        let instructions = Vec::from_iter(texts.enumerate().map(instruction));
        Listing { in_main_loop: loops(&instructions).remove(0), instructions }.full_waits()
    };
    assert_eq!(waits("global_load_b32;s_waitcnt vmcnt(0) lgkmcnt(1);global_load_b32"), 1);
    assert_eq!(waits("global_load_b32;s_wait_loadcnt_dscnt 0x1;global_load_b32"), 1);
    assert_eq!(waits("global_load_b32;s_wait_loadcnt 0x1;global_load_b32"), 0);
    assert_eq!(waits("s_waitcnt vmcnt(0);global_load_b32;global_load_b32;s_waitcnt vmcnt(0)"), 0);
}
