//! The tools that a machine has, wherever it keeps them and however old they are.

use crate::program::{Folder, Outcome, SMALL};
use gemmc_build::Compiler;
use gemmc_codegen::Target;
use gemmc_dsl::Program;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The entry of `folder` whose name starts so.
fn find(folder: &Path, start: &str) -> PathBuf {
    let mut entries = folder.read_dir().unwrap().map(Result::unwrap);
    entries.find(|it| it.file_name().to_string_lossy().starts_with(start)).unwrap().path()
}

#[test]
fn llvm_is_found_as_debian_installs_it_and_gives_the_same_bytes() {
    let folder = Folder::with(SMALL);
    let build = "build k.gemm --variant only --target gfx942 --no-cache";
    folder.gemmc(build).succeeds();

    let sysroot = Outcome::of(folder.command("rustc").args(["--print", "sysroot"])).succeeds();
    let lib = Path::new(sysroot.stdout.trim()).join("lib");
    let lld = find(&lib.join("rustlib"), &format!("{}-unknown-linux", env::consts::ARCH))
        .join("bin/rust-lld");
    symlink(find(&lib, "libLLVM.so.22"), folder.path("libLLVM.so.22.1")).unwrap();
    symlink(lld, folder.path("ld.lld-22")).unwrap();
    let mut without_rust = folder.prepare(&format!("{build} --out debian"));
    without_rust
        .envs(["PATH", "LD_LIBRARY_PATH", "RUSTUP_HOME"].map(|name| (name, folder.path(""))));
    Outcome::of(without_rust.env_remove("GEMMC_LLVM")).succeeds();
    assert!(folder.read("k.bundle") == folder.read("debian/k.bundle"));
}

const OLD_PTXAS: &str = "#!/bin/sh
case \"$*\" in *--version*) echo 11.8 ;; *sm_90a*) echo too new >&2; exit 1 ;; *) echo cubin >program.out ;; esac
";

/// The compiler finds `ptxas` through the environment, so this runs again in a process of its own.
#[test]
fn an_old_ptxas_leaves_what_it_refuses_to_the_driver() {
    if env::var_os("GEMMC_PTXAS").is_none_or(|path| !Path::new(&path).ends_with("old-ptxas")) {
        let (folder, this) = (Folder::with(SMALL), env::current_exe().unwrap());
        // A file that this process had written could still be open in another test's child.
        folder.write("text", OLD_PTXAS);
        Outcome::of(folder.command("cp").args(["text", "old-ptxas"])).succeeds();
        fs::set_permissions(folder.path("old-ptxas"), fs::Permissions::from_mode(0o755)).unwrap();
        let ptxas = [("GEMMC_PTXAS", folder.path("old-ptxas"))];
        let again = Outcome::of(
            folder.command(this.to_str().unwrap()).arg("an_old_ptxas").envs(ptxas.clone()),
        );
        assert!(again.succeeds().stdout.contains("1 passed"));
        let asked = "build k.gemm --variant only --target sm_90a --cubin";
        return Outcome::of(folder.prepare(asked).envs(ptxas)).refuses("too new");
    }
    let (program, archs) = (
        Program::from_text(SMALL).unwrap(),
        gemmc_build::architectures(&["sm_80", "sm_90a"]).unwrap(),
    );
    let compiler = Compiler {
        variants: gemmc_build::VariantFilter(vec!["only".into()]),
        ..Compiler::default()
    };
    let bundle = compiler.native_if_possible(Target::Ptx).bundle(
        &program,
        program.default_instances(),
        &archs,
    );
    let builds = bundle.unwrap().kernels.remove(0).builds;
    let cubins = builds.iter().map(|build| &build.variants[0].steps[0].program.native[..]);
    assert_eq!(Vec::from_iter(cubins), [&b"cubin\n"[..], b""]);
}
