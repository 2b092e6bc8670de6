//! Finds LLVM and its linker: in `$GEMMC_LLVM`, else in a Rust toolchain, else on the system.

use super::{internal, llvm};
use crate::Error;
use libloading::Library;
use std::env::consts::EXE_SUFFIX;
use std::ffi::c_uint;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// Older ones lack functions, and silently drop attributes that they do not know. The first is
/// taken wherever it is found, since each makes its own bytes.
const VERSIONS: [c_uint; 2] = [22, 23];

const HOW_TO_GET: &str = if cfg!(windows) {
    "Rust ships no LLVM library for Windows: set GEMMC_LLVM to an LLVM-C.dll with the AMDGPU target"
} else if cfg!(target_os = "macos") {
    "Install Homebrew's `llvm@22`, or set GEMMC_LLVM to an installation's directory or its libLLVM"
} else {
    "Rust 1.95 ships both (`rustup toolchain install 1.95.0`), as do Debian's `libllvm22` and \
     `lld-22`; or set GEMMC_LLVM to an installation's directory or its libLLVM"
};

/// lld would write its own version into `.comment`.
const LINKER_SCRIPT: &str = "SECTIONS { /DISCARD/ : { *(.comment) } } INSERT AFTER .text;";

pub(super) struct Toolchain {
    pub version: u32,
    linker: PathBuf,
}

impl Toolchain {
    /// Nothing in [`llvm`] may be called before this has succeeded.
    pub fn get() -> Result<&'static Toolchain, Error> {
        static FOUND: OnceLock<Result<Toolchain, Error>> = OnceLock::new();
        FOUND.get_or_init(Toolchain::find).as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Toolchain, Error> {
        let chosen =
            std::env::var_os("GEMMC_LLVM").filter(|path| !path.is_empty()).map(PathBuf::from);
        let rust = rust_toolchains();
        let (paths, mut problem) = match &chosen {
            Some(place) if place.is_file() => (vec![place.clone()], String::new()),
            Some(place) => (
                VERSIONS.iter().flat_map(|&version| libraries(place, version)).collect(),
                format!("GEMMC_LLVM={} has no libLLVM", place.display()),
            ),
            None => (
                VERSIONS.iter().flat_map(|&version| usual_libraries(&rust, version)).collect(),
                "no Rust toolchain or system directory has them".to_owned(),
            ),
        };
        for path in paths {
            // SAFETY: LLVM's initialisers only fill its own registries.
            let opened = match unsafe { Library::new(&path) } {
                Ok(library) => Toolchain::open(library, &path, &rust),
                // A bare name was only a guess.
                Err(_) if !path.exists() => continue,
                Err(error) => Err(unusable(error)),
            };
            match opened {
                Ok(toolchain) => return Ok(toolchain),
                Err(reason) => problem = format!("{} {reason}", path.display()),
            }
        }
        Err(Error::MissingTool(format!(
            "building for AMDGPU needs LLVM 22 or 23 and lld, but {problem}. {HOW_TO_GET}. \
             The other targets do not need them"
        )))
    }

    fn open(library: Library, path: &Path, rust: &[PathBuf]) -> Result<Toolchain, String> {
        // Its registries do not survive unloading, so even a rejected library stays.
        let library: &'static Library = Box::leak(Box::new(library));
        let [mut version, mut minor, mut patch] = [0; 3];
        // SAFETY: this is the function's signature in every version that has it.
        unsafe {
            type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
            let get = library.get::<GetVersion>("LLVMGetVersion").map_err(unusable)?;
            get(&mut version, &mut minor, &mut patch);
        }
        if !VERSIONS.contains(&version) {
            return Err(format!("is version {version}"));
        }
        let linker = linker(path, rust, version);
        let linker = linker.ok_or("has no lld beside it, in a Rust toolchain or on the PATH")?;
        llvm::bind(library).map_err(unusable)?;
        Ok(Toolchain { version, linker })
    }

    /// Links one object file into a shared object.
    pub fn link(&self, object: &[u8]) -> Result<Vec<u8>, Error> {
        let failed = |error: std::io::Error| {
            Error::MissingTool(format!("cannot link with {}: {error}", self.linker.display()))
        };
        let directory = tempfile::tempdir().map_err(failed)?;
        let [input, script, output] =
            ["kernel.o", "kernel.ld", "kernel.so"].map(|name| directory.path().join(name));
        std::fs::write(&input, object).map_err(failed)?;
        std::fs::write(&script, LINKER_SCRIPT).map_err(failed)?;
        let mut command = Command::new(&self.linker);
        // Only lld 18 and later would pad the read-only segment.
        command.args(["-flavor", "gnu", "-shared", "--threads=1", "-z", "norelro"]);
        let result = command
            .arg("-T")
            .arg(&script)
            .arg("-o")
            .args([&output, &input])
            .output()
            .map_err(failed)?;
        if !result.status.success() {
            return Err(internal(String::from_utf8_lossy(&result.stderr)));
        }
        std::fs::read(output).map_err(failed)
    }
}

fn unusable(error: libloading::Error) -> String {
    let cause = std::error::Error::source(&error).map(ToString::to_string);
    format!("cannot be used ({})", cause.unwrap_or_else(|| error.to_string()))
}

/// The active one, and then the others that rustup keeps.
fn rust_toolchains() -> Vec<PathBuf> {
    let rustc = Command::new("rustc").args(["--print", "sysroot"]).output().ok();
    let sysroot = rustc.filter(|output| output.status.success()).and_then(|output| {
        String::from_utf8(output.stdout).ok().map(|text| PathBuf::from(text.trim_end()))
    });
    let rustup = std::env::var_os("RUSTUP_HOME").map(PathBuf::from);
    let rustup = rustup.or_else(|| Some(std::env::home_dir()?.join(".rustup")));
    let toolchains = rustup.into_iter().flat_map(|home| entries(&home.join("toolchains")));
    sysroot.into_iter().chain(toolchains).collect()
}

/// It ends with a bare name, for the system's loader to find. Debian keeps the library under that.
fn usual_libraries(rust: &[PathBuf], version: c_uint) -> Vec<PathBuf> {
    let prefixes =
        ["/usr/lib/llvm-", "/usr/lib64/llvm", "/opt/homebrew/opt/llvm@", "/usr/local/opt/llvm@"];
    let system = prefixes.map(|prefix| PathBuf::from(format!("{prefix}{version}")));
    let places = rust.iter().cloned().chain(system).chain(["/usr/local".into()]);
    let bare = if cfg!(windows) { "LLVM-C.dll".into() } else { format!("libLLVM.so.{version}.1") };
    places.flat_map(|place| libraries(&place, version)).chain([bare.into()]).collect()
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The libraries in an installation whose names do not give another version.
fn libraries(place: &Path, version: c_uint) -> Vec<PathBuf> {
    let versioned =
        ["libLLVM.so.", "libLLVM-", "libLLVM."].map(|start| format!("{start}{version}"));
    let is_llvm = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ["libLLVM.dylib", "LLVM-C.dll"].contains(&&*name)
            || versioned.iter().any(|it| name.starts_with(it))
    };
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let directories = ["lib", "lib64", &multiarch, "bin", ""].map(|name| place.join(name));
    directories.iter().flat_map(|directory| entries(directory)).filter(is_llvm).collect()
}

/// The one that came with `library`, else a Rust toolchain's, else the PATH's.
fn linker(library: &Path, rust: &[PathBuf], version: c_uint) -> Option<PathBuf> {
    let own = library.parent().filter(|directory| directory.is_dir());
    let in_rustlib =
        |lib: PathBuf| entries(&lib.join("rustlib")).into_iter().map(|it| it.join("bin"));
    let libs = own.map(Path::to_owned).into_iter().chain(rust.iter().map(|it| it.join("lib")));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let places = own.map(|lib| lib.join("../bin")).into_iter().chain(libs.flat_map(in_rustlib));
    let names = ["rust-lld", &format!("ld.lld-{version}"), "ld.lld"]
        .map(|name| format!("{name}{EXE_SUFFIX}"));
    let places = places.chain(std::env::split_paths(&path));
    places.flat_map(|place| names.clone().map(|name| place.join(name))).find(|path| path.is_file())
}
