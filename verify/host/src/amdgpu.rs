//! `amdgpu-host`: the LLVM module behind a code object, with arguments where its metadata says.

use crate::CodeObject;
use crate::intrinsic::{Collective, Intrinsic, Local};
use crate::matrix::Product;
use crate::program::{Interface, Program};
use gemmc_bundle::{AMDGPU_GRID_WIDTH, Step};
use gemmc_codegen::Arch;
use gemmc_codegen::emit::amdgpu;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Function};

/// Gives the name of what stands in for a driver.
pub(crate) fn check_tools() -> Result<String, String> {
    if !cfg!(target_os = "linux") {
        return Err("it needs Linux".to_owned());
    }
    amdgpu::llvm_version()
        .map(|version| format!("LLVM {version}"))
        .map_err(|error| error.to_string())
}

pub(crate) fn load(arch: &Arch, step: &Step) -> Result<Program, String> {
    let object = CodeObject::parse(&step.program.code)?;
    if (object.arch.as_str(), object.threads) != (arch.processor(), step.threads) {
        return Err(format!(
            "the code object is for {} threads on {}",
            object.threads, object.arch
        ));
    }
    let function = Function::from_bytes(&step.program.ir).map_err(|error| error.to_string())?;
    gemmc_ir::verify(&function).map_err(|error| error.to_string())?;
    let library = amdgpu::host_library(&function, arch).map_err(|error| error.to_string())?;
    let emulate = |name: &String| {
        intrinsic(name, arch).ok_or_else(|| format!("llvm.amdgcn.{name} is not emulated"))
    };
    let interface = Interface {
        intrinsics: library.intrinsics.iter().map(emulate).collect::<Result<_, _>>()?,
        lanes: object.lanes,
        grid_width: AMDGPU_GRID_WIDTH,
        shared_bytes: object.shared_bytes.min(function.shared_bytes) as usize,
        slots: object.arguments.iter().map(|arg| (arg.bytes.clone(), arg.is_buffer)).collect(),
    };
    let file = tempfile::NamedTempFile::new().map_err(|error| error.to_string())?;
    std::fs::write(file.path(), library.file).map_err(|error| error.to_string())?;
    Program::load(file.path(), interface, step)
}

fn intrinsic(name: &str, arch: &Arch) -> Option<Intrinsic> {
    let local = |local| Some(Intrinsic::Local(local));
    let collective = |collective| Some(Intrinsic::Collective(collective));
    match name {
        "workitem.id.x" => local(Local::ThreadIndex),
        "workgroup.id.x" => local(Local::BlockPosition(0)),
        "workgroup.id.y" => local(Local::BlockPosition(1)),
        "perm" => local(Local::PermuteBytes),
        "sdot4" => local(Local::SignedDot),
        "fdot2" if arch.has.dot2 => local(Local::Alu(Alu::Dot2)),
        "sudot4" => local(Local::MixedDot),
        "cvt.pk.f32.fp8" if arch.has.fp8_conversion => local(Local::WidenFp8),
        "cvt.pkrtz" => local(Local::TruncateToHalves),
        "sched.barrier" | "s.waitcnt" | "s.wait.loadcnt" => local(Local::Nothing),
        "s.barrier" => collective(Collective::BlockBarrier),
        "wave.barrier" => collective(Collective::SubgroupBarrier),
        "readfirstlane.i32" => collective(Collective::FirstLane),
        "readlane.i32" | "readlane.f32" => collective(Collective::ReadLane),
        "update.dpp.i32" | "update.dpp.f32" => collective(Collective::Dpp),
        "ds.bpermute" => collective(Collective::Gather),
        _ => collective(Collective::Multiply(product(name, arch)?)),
    }
}

/// Reads names such as `wmma.f32.16x16x16.fp8.bf8.v8f32.v2i32` and `mfma.f32.16x16x16f16`.
fn product(name: &str, arch: &Arch) -> Option<Product> {
    let rest = name.strip_prefix("wmma.").or(name.strip_prefix("mfma."))?.split_once('.')?.1;
    let (shape, types) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != 'x')?);
    let mut elems = types.split('.').filter_map(|name| match name {
        "iu8" => Some(Elem::UInt(8)),
        "fp8" => Some(Elem::E4M3),
        "bf8" => Some(Elem::E5M2),
        "xf32" => Some(Elem::TF32),
        name => Elem::from_name(name),
    });
    let a = elems.next()?;
    Product::find(arch.processor(), shape, [a, elems.next().unwrap_or(a)])
}
