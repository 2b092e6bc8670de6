//! Fits a SPIR-V module to one device. The compiler writes it for all.

use super::support::FloatControls;
use crate::{Error, Result};
use std::ops::RangeInclusive;

// SPIR-V's numbers for instructions, and for their operands.
const EXECUTION_MODE: u32 = 16;
const CAPABILITY: u32 = 17;
const TYPE_POINTER: u32 = 32;
const SPEC_CONSTANT: u32 = 50;
const VARIABLE: u32 = 59;
const DECORATE: u32 = 71;
const UNIFORM: u32 = 2;
const PUSH_CONSTANT: u32 = 9;
const BINDING: u32 = 33;
const DESCRIPTOR_SET: u32 = 34;
const FLOAT_MODES: RangeInclusive<u32> = 4459..=4463;
pub const KEEP_SUBNORMALS: u32 = 4459;
pub const ROUND_TO_EVEN: u32 = 4462;
const FLOAT_CAPABILITIES: RangeInclusive<u32> = 4464..=4468;
const PRESERVE_SPECIALS: u32 = 4466;

/// The module with the float controls that the device takes, and its default subgroup size. With
/// `uniform`, its push constants become a uniform buffer at that binding.
pub fn adapt(
    code: &[u8],
    floats: FloatControls,
    uniform: Option<u32>,
) -> Result<(Vec<u32>, Option<u32>)> {
    let malformed = || Error::driver("vkCreateShaderModule", "the program is not SPIR-V");
    let words = ash::util::read_spv(&mut std::io::Cursor::new(code)).map_err(|_| malformed())?;
    let (header, mut rest) = words.split_at_checked(5).ok_or_else(malformed)?;
    let (mut kept, mut subgroup_size, mut decorations) = (header.to_vec(), None, None);
    while let Some(&first) = rest.first() {
        let inst;
        (inst, rest) =
            rest.split_at_checked((first as usize >> 16).max(1)).ok_or_else(malformed)?;
        let mut keep = true;
        match (first & 0xffff, &inst[1..], uniform) {
            (EXECUTION_MODE, &[_, mode, 32], _) if FLOAT_MODES.contains(&mode) => {
                keep = floats.keeps_special_singles;
            }
            (EXECUTION_MODE, &[entry, mode, _], _) if FLOAT_MODES.contains(&mode) => {
                keep = floats.has_exact_halves;
                let is_tied = mode == KEEP_SUBNORMALS && floats.ties_subnormals
                    || mode == ROUND_TO_EVEN && floats.ties_rounding;
                if keep && is_tied {
                    kept.extend([first, entry, mode, 32]);
                }
            }
            (CAPABILITY, &[PRESERVE_SPECIALS], _) => {
                keep = floats.keeps_special_singles || floats.has_exact_halves;
            }
            (CAPABILITY, &[which], _) if FLOAT_CAPABILITIES.contains(&which) => {
                keep = floats.has_exact_halves;
            }
            (SPEC_CONSTANT, &[_, _, size], _) => subgroup_size = Some(size),
            (DECORATE, ..) => decorations = Some(kept.len()),
            (TYPE_POINTER, &[id, PUSH_CONSTANT, pointee], Some(_)) => {
                keep = false;
                kept.extend([first, id, UNIFORM, pointee]);
            }
            (VARIABLE, &[ty, id, PUSH_CONSTANT], Some(binding)) => {
                keep = false;
                kept.extend([first, ty, id, UNIFORM]);
                let at = decorations.ok_or_else(malformed)?;
                let decorate = |(what, value)| [4 << 16 | DECORATE, id, what, value];
                let added =
                    [(DESCRIPTOR_SET, 0), (BINDING, binding)].into_iter().flat_map(decorate);
                kept.splice(at..at, added);
            }
            _ => {}
        }
        if keep {
            kept.extend(inst);
        }
    }
    Ok((kept, subgroup_size))
}
