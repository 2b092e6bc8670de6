//! `msl-host`: the emitted text, unchanged, compiled as C++ by clang against a strict shim.

mod lint;

pub use lint::lint;

use crate::intrinsic::{Collective, Intrinsic, Local};
use crate::matrix::Product;
use crate::program::{Interface, Program};
use gemmc_bundle::{Arg, ENTRY_POINT, Step};
use gemmc_element::Elem;
use gemmc_ir::{Alu, Half};
use lint::{Binding, Parameter};
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

const SHIM: &str = include_str!("metal_stdlib.h");
const LANES: u32 = 32;

/// Narrow, so that small launches are folded too.
const GRID_WIDTH: u32 = 5;

const FLAGS: &str = "-x c++ -std=c++14 -O0 -shared -fPIC -nostdinc -fno-exceptions -fno-rtti \
    -fsigned-char -ffp-contract=off -flax-vector-conversions=none -Werror -Wall -Wconversion \
    -Wno-unknown-attributes -Wno-unknown-pragmas -Wno-unused -Wno-uninitialized";

fn clang() -> OsString {
    std::env::var_os("GEMMC_CLANG").unwrap_or_else(|| "clang".into())
}

/// Gives the name of what stands in for a driver.
pub(crate) fn check_tools() -> Result<String, String> {
    let output = Command::new(clang()).arg("--version").output().map_err(|error| {
        format!("cannot run {} ({error}): install clang, or set GEMMC_CLANG", clang().display())
    })?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}

/// What the shim calls, by the names that it uses.
fn intrinsics() -> Vec<(&'static str, Intrinsic)> {
    let alu = |alu| Intrinsic::Local(Local::Alu(alu));
    let mut all = vec![
        ("THREAD_INDEX", Intrinsic::Local(Local::ThreadIndex)),
        ("GROUP_X", Intrinsic::Local(Local::BlockPosition(0))),
        ("GROUP_Y", Intrinsic::Local(Local::BlockPosition(1))),
        ("GRID_WIDTH", Intrinsic::Local(Local::GridWidth)),
        ("WIDEN_HALF", alu(Alu::UnpackHalf { half: Half::F16, high: false })),
        ("ROUND_HALF", alu(Alu::PackHalves(Half::F16))),
        ("ADD_HALVES", alu(Alu::PairAdd(Half::F16))),
        ("MULTIPLY_HALVES", alu(Alu::PairMul(Half::F16))),
        ("FMA_HALVES", alu(Alu::PairFma(Half::F16))),
        ("GROUP_BARRIER", Intrinsic::Collective(Collective::BlockBarrier)),
        ("SIMD_BARRIER", Intrinsic::Collective(Collective::SubgroupBarrier)),
        ("GATHER", Intrinsic::Collective(Collective::Gather)),
        ("SUM", Intrinsic::Collective(Collective::Sum)),
    ];
    for (name, elem) in
        [("HALF_PRODUCT", Elem::F16), ("BFLOAT_PRODUCT", Elem::BF16), ("FLOAT_PRODUCT", Elem::F32)]
    {
        let product = Product::find("metal3", "8x8x8", [elem; 2]).map(Collective::Multiply);
        all.extend(product.map(|product| (name, Intrinsic::Collective(product))));
    }
    all
}

pub(crate) fn load(step: &Step) -> Result<Program, String> {
    let source = str::from_utf8(&step.program.code).map_err(|error| error.to_string())?;
    let entry = lint::entry(source)?;
    lint(source)?;
    if entry.threads != step.threads {
        return Err(format!("the kernel is for {} threads", entry.threads));
    }
    let (names, intrinsics): (Vec<_>, Vec<_>) = intrinsics().into_iter().unzip();
    let shared_bytes = step.shared_bytes.next_multiple_of(16) as usize;
    let (slots, scalar_bytes) = slots(&step.args);
    let buffers = slots.iter().filter(|(_, is_pointer)| *is_pointer).count();
    let thread = thread_function(&entry.parameters, buffers, scalar_bytes, shared_bytes)?;
    let shim = format!("enum Intrinsic {{ {} }};\n{SHIM}", names.join(", "));
    let directory = tempfile::tempdir().map_err(|error| error.to_string())?;
    let files = [("metal_stdlib", &*shim), ("kernel.metal", source), ("thread.cpp", &*thread)];
    compile(directory.path(), &files)?;
    let interface =
        Interface { intrinsics, lanes: LANES, grid_width: GRID_WIDTH, shared_bytes, slots };
    Program::load(&directory.path().join("kernel.so"), interface, step)
}

/// Lays out the addresses of buffers 1 and up, and after them the contents of buffer 0, as the
/// Metal runtime binds them. Also gives the size of the latter.
fn slots(args: &[Arg]) -> (Vec<(Range<usize>, bool)>, usize) {
    let scalar_bytes = |arg: &Arg| match arg {
        Arg::U32(_) | Arg::Scalar(_) => Some(4),
        Arg::Wide(_) => Some(8),
        _ => None,
    };
    let scalars_start = 8 * args.iter().filter(|arg| scalar_bytes(arg).is_none()).count();
    let (mut next_buffer, mut next_scalar) = (0, scalars_start);
    let slot = |arg| {
        let (next, bytes): (&mut usize, _) = match scalar_bytes(arg) {
            Some(bytes) => (&mut next_scalar, bytes),
            None => (&mut next_buffer, 8),
        };
        *next = next.next_multiple_of(bytes) + bytes;
        (*next - bytes..*next, scalar_bytes(arg).is_none())
    };
    (args.iter().map(slot).collect(), (next_scalar - scalars_start).next_multiple_of(8))
}

/// C++ that passes each parameter what its attribute asks for.
fn thread_function(
    parameters: &[Parameter<'_>],
    buffers: usize,
    scalar_bytes: usize,
    shared_bytes: usize,
) -> Result<String, String> {
    let argument = |Parameter { ty, name, binding }: &Parameter| match *binding {
        Binding::Buffer(0) => Ok(format!("*(constant Scalars*)(ulong)&segment[{buffers}]")),
        Binding::Buffer(slot) if slot <= buffers => Ok(format!("({ty})segment[{slot} - 1]")),
        Binding::Threadgroup(0) if shared_bytes > 0 => Ok(format!("({ty})(ulong)gemmc_shared")),
        Binding::Builtin(attribute) => Ok(format!("host::{attribute}()")),
        _ => Err(format!("a launch binds nothing to `{name}`")),
    };
    let arguments = parameters.iter().map(argument).collect::<Result<Vec<_>, _>>()?.join(", ");
    Ok(format!(
        "#include \"kernel.metal\"\n\
         static_assert((sizeof(Scalars) + 7) / 8 * 8 == {scalar_bytes}, \"wrong scalars\");\n\
         extern \"C\" {{\n\
         alignas(16) uchar gemmc_shared[{shared_bytes} + 1];\n\
         void gemmc_thread(const ulong* segment) {{ {ENTRY_POINT}({arguments}); }}\n\
         }}\n"
    ))
}

fn compile(directory: &Path, files: &[(&str, &str)]) -> Result<(), String> {
    for (name, text) in files {
        std::fs::write(directory.join(name), text).map_err(|error| error.to_string())?;
    }
    let mut command = Command::new(clang());
    command.args(FLAGS.split(' ')).arg("-I").arg(directory).arg(directory.join("thread.cpp"));
    command.arg("-lm").arg("-o").arg(directory.join("kernel.so"));
    let output = command.output().map_err(|error| format!("cannot run clang: {error}"))?;
    if output.status.success() {
        return Ok(());
    }
    Err(format!("clang rejects the kernel:\n{}", String::from_utf8_lossy(&output.stderr)))
}
