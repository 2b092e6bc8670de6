//! Reads an AMDGPU code object as a loader does: its metadata note and its kernel's code.

use elf::ElfBytes;
use elf::endian::LittleEndian;
use elf::note::Note;
use gemmc_bundle::ENTRY_POINT;
use rmpv::Value;
use std::ops::Range;

const NT_AMDGPU_METADATA: u64 = 32;

/// What a code object says of its one kernel.
#[derive(Clone, Debug)]
pub struct CodeObject<'a> {
    /// Its processor, such as `gfx942` or `gfx11-generic`.
    pub arch: String,
    /// The kernel's parameters, in order.
    pub arguments: Vec<KernelArgument>,
    /// Threads in a block.
    pub threads: u32,
    /// Threads in a wave.
    pub lanes: u32,
    /// Vector registers of a lane, accumulation registers included.
    pub vector_registers: u32,
    /// Scalar registers of a wave.
    pub scalar_registers: u32,
    /// LDS of a block.
    pub shared_bytes: u32,
    /// Scratch memory of a lane.
    pub scratch_bytes: u32,
    /// The kernel's machine code.
    pub code: &'a [u8],
}

/// One parameter of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelArgument {
    /// Where it is in the kernarg segment.
    pub bytes: Range<usize>,
    /// It is an address in global memory, and not a number.
    pub is_buffer: bool,
}

impl<'a> CodeObject<'a> {
    /// Reads a linked code object.
    pub fn parse(file: &'a [u8]) -> Result<CodeObject<'a>, String> {
        let elf =
            ElfBytes::<LittleEndian>::minimal_parse(file).map_err(|error| error.to_string())?;
        if (elf.ehdr.e_machine, elf.ehdr.e_type) != (elf::abi::EM_AMDGPU, elf::abi::ET_DYN) {
            return Err("it is not a linked AMDGPU code object".to_owned());
        }
        let metadata = metadata(&elf).ok_or("the code object has no metadata")?;
        let code = kernel_code(&elf).ok_or(format!("the code object has no {ENTRY_POINT}"))?;
        CodeObject::describe(&metadata, code).ok_or("the code object's metadata is unusable".into())
    }

    fn describe(metadata: &Value, code: &'a [u8]) -> Option<CodeObject<'a>> {
        let kernel = &metadata["amdhsa.kernels"][0];
        let number = |map: &Value, key: &str| u32::try_from(map[key].as_u64()?).ok();
        let segment_bytes = number(kernel, ".kernarg_segment_size")? as usize;
        let argument = |arg: &Value| {
            let start = number(arg, ".offset")? as usize;
            let bytes = start..start + number(arg, ".size")? as usize;
            let is_buffer = match arg[".value_kind"].as_str()? {
                "global_buffer" => true,
                "by_value" => false,
                _ => return None,
            };
            (bytes.end <= segment_bytes).then_some(KernelArgument { bytes, is_buffer })
        };
        Some(CodeObject {
            arch: metadata["amdhsa.target"].as_str()?.split_once("--")?.1.to_owned(),
            arguments: kernel[".args"].as_array()?.iter().map(argument).collect::<Option<_>>()?,
            threads: number(kernel, ".max_flat_workgroup_size")?,
            lanes: number(kernel, ".wavefront_size").filter(|lanes| matches!(lanes, 32 | 64))?,
            vector_registers: number(kernel, ".vgpr_count")?,
            scalar_registers: number(kernel, ".sgpr_count")?,
            shared_bytes: number(kernel, ".group_segment_fixed_size")?,
            scratch_bytes: number(kernel, ".private_segment_fixed_size")?,
            code,
        })
    }
}

fn metadata(elf: &ElfBytes<'_, LittleEndian>) -> Option<Value> {
    let segment = elf.segments()?.iter().find(|segment| segment.p_type == elf::abi::PT_NOTE)?;
    elf.segment_data_as_notes(&segment).ok()?.find_map(|note| match note {
        Note::Unknown(note) if note.n_type == NT_AMDGPU_METADATA => {
            rmpv::decode::read_value(&mut &note.desc[..]).ok()
        }
        _ => None,
    })
}

fn kernel_code<'a>(elf: &ElfBytes<'a, LittleEndian>) -> Option<&'a [u8]> {
    let (symbols, names) = elf.dynamic_symbol_table().ok()??;
    let is_entry = |name| names.get(name).is_ok_and(|name| name == ENTRY_POINT);
    let entry = symbols.iter().find(|symbol| is_entry(symbol.st_name as usize))?;
    let section = elf.section_headers()?.get(entry.st_shndx.into()).ok()?;
    let start = entry.st_value.checked_sub(section.sh_addr)? as usize;
    elf.section_data(&section).ok()?.0.get(start..)?.get(..entry.st_size as usize)
}
