"""Compares the generated code, and the variant chosen at each benchmark case, with their record."""

import argparse
import hashlib
import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import assembler
import files
from assembler import ROOT
from files import Table

SUITES = ["decode", "prefill", "speech", "dense", "moe"]
# AMD's other architectures have the code of one of these.
AMD = ["gfx1030", "gfx1100", "gfx1201", "gfx90a", "gfx942", "gfx950"]
TARGETS = ["ptx", *AMD, "spirv", "msl"]
CODE_SUFFIXES = {".ptx", ".hsaco", ".spv", ".metal"}
MOST_LINES = 60
BLESS = "python3 tests/record --bless"

CODE_HEADER = """# Written by `{bless}`, with {tools}.
# A variant, the architectures that share its code, the code's hash, and each launch's registers.
# A `!` marks a launch that fails the checks of its assembly.
"""
CHOICES_HEADER = f"""# Written by `{BLESS}`.
# A kernel numbers its variants. A case then has the one chosen on each architecture's typical card.
"""

# The programs of each variant on each architecture, in the order of their launches.
Programs = dict[tuple[str, str, str], list[Path]]


def output(*command: str | Path) -> str:
    done = assembler.run(*command)
    if done.returncode:
        raise SystemExit(f"{done.stderr}failed: {' '.join(map(str, command))}")
    return done.stdout


def emit(gemmc: Path, narrowing: list[str], folder: Path) -> Programs:
    output(gemmc, "build", "kernels.gemm", "--emit", "--out", folder, *narrowing)
    programs: Programs = defaultdict(list)
    for path in sorted(folder.glob("kernels.programs/*/*/*")):
        if path.suffix in CODE_SUFFIXES:
            # Launches are numbered from 0, and a rule's alternatives from 1.
            name = path.stem.removesuffix(".f16")
            stem = re.sub(r"\.\d+$", "", name)
            variant = stem if path.with_name(f"{stem}.0.ir").exists() else name
            programs[path.parent.name, variant, path.parent.parent.name].append(path)
    return programs


def digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def vector_registers(code_object: Path) -> int:
    """From its metadata, where MessagePack gives a number above 127 a prefix."""
    found = re.findall(
        rb"(?s)\xab\.vgpr_count(?:\xcc(.)|\xcd(..)|(.))", code_object.read_bytes()
    )
    return int.from_bytes(b"".join(found[0]), "big")


def describe(programs: Programs, known: Table) -> tuple[Table, list[str]]:
    """Each variant's entry, and ptxas's complaints. Code that `known` has is not assembled."""
    hashes = {key: digest(paths)[:8] for key, paths in programs.items()}
    # A program that architectures share is assembled for the oldest of them.
    first: dict[str, tuple[Path, str]] = {}
    for key in sorted(programs, key=lambda key: files.natural(key[2])):
        for path in programs[key]:
            first.setdefault(digest([path]), (path, key[2]))
    sound = {key: entry for key, entry in known.items() if "!" not in entry}
    table = {
        key: sound[key] for key in programs if sound.get(key, "")[:8] == hashes[key]
    }
    new = {key: paths for key, paths in programs.items() if key not in table}
    ptx = [path for paths in new.values() for path in paths if path.suffix == ".ptx"]
    with ProcessPoolExecutor() as pool:
        names = dict.fromkeys(digest([path]) for path in ptx)
        jobs = {it: pool.submit(assembler.assemble, *first[it]) for it in names}
        assembled = {it: job.result() for it, job in jobs.items()}
    for key, paths in new.items():
        results = [assembled[digest([it])] for it in paths if it.suffix == ".ptx"]
        counts = [f"{it.registers}{'!' * bool(it.faults)}" for it in results]
        counts += [str(vector_registers(it)) for it in paths if it.suffix == ".hsaco"]
        table[key] = f"{hashes[key]} {'+'.join(counts)}".strip()
    faults = [
        f"{'/'.join(first[it][0].parts[-3:])}: {fault}"
        for it, result in assembled.items()
        for fault in result.faults
    ]
    return table, faults


def choices(gemmc: Path, archs: list[str]) -> Table:
    table: Table = {}
    sources = [["kernels.gemm", "--suite", suite] for suite in SUITES]
    for source in [*sources, ["--suite", "survey"]]:
        lines = output(gemmc, "explain", *source, "--json", "--device", ",".join(archs))
        for it in map(json.loads, lines.splitlines()):
            if it["chosen"]:
                kernel = ("survey " if "survey" in source else "") + it["kernel"]
                case = ",".join(f"{dim}={size}" for dim, size in it["dims"].items())
                table[kernel, case, it["arch"]] = it["variant"]
    return table


def recorded(name: str, header: str, read: Callable[[str], Table]) -> Table:
    """It is empty where other tools made it."""
    path = Path(__file__).with_name(name)
    text = path.read_text() if path.exists() else ""
    if not text.startswith(header):
        print(f"{name} does not start with:\n{header}")
        return {}
    return read(text)


def report(what: str, old: Table, new: Table) -> bool:
    """Prints the differences, those of more than a hash first, and says whether there are any."""
    lines = files.differences(old, new)
    lines.sort(key=lambda it: bool(re.search(r": \w{8}( \S+|) -> [0-9a-f]{8}\1$", it)))
    print(f"{what}: {len(lines)} differences")
    for line in lines[:MOST_LINES]:
        print(f"  {line}")
    if lines[MOST_LINES:]:
        print(f"  and {len(lines) - MOST_LINES} more")
    return bool(lines)


def save(name: str, text: str) -> None:
    path = Path(__file__).with_name(name)
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python3 tests/record", description=__doc__)
    add = parser.add_argument
    add("--bless", action="store_true", help="write the record")
    add(
        "--kernel",
        action="append",
        default=[],
        help="only this kernel's code, and no choices",
    )
    add(
        "--target", action="append", default=[], help="only this target or architecture"
    )
    add("--all", action="store_true", help="assemble what is as recorded, too")
    add("--gemmc", type=os.path.abspath, help="the program [default: Cargo builds it]")
    return parser.parse_args()


def trusted(record: Table, args: argparse.Namespace) -> Table:
    """Blessing assembled all of it, so a comparison does so again for only one program in 16."""
    if args.all:
        return {}
    return {key: it for key, it in record.items() if args.bless or it[0] != "0"}


def main() -> bool:
    args = arguments()
    os.chdir(ROOT)
    tools = Path(os.environ.get("GEMMC_TOOLS", ROOT / "target/tools"))
    os.environ["PATH"] = f"{tools / 'bin'}{os.pathsep}{os.environ['PATH']}"
    # gemmc then takes the LLVM of the toolchain that rust-toolchain.toml pins.
    os.environ.pop("GEMMC_LLVM", None)
    llvm = re.findall(r"LLVM version: (\S+)", output("rustc", "-vV"))[0]
    header = CODE_HEADER.format(
        bless=BLESS, tools=f"ptxas {assembler.version()} and LLVM {llvm}"
    )
    if not args.gemmc:
        output("cargo", "build", "--package", "gemmc-cli")
    gemmc = args.gemmc or ROOT / "target/debug/gemmc"

    old_code = recorded("code.txt", header, files.read_code)
    old_choices = recorded("choices.txt", CHOICES_HEADER, files.read_choices)
    targets = args.target or TARGETS
    narrowing = [f"--kernel={it}" for it in args.kernel] + [
        f"--target={it}" for it in targets
    ]
    with tempfile.TemporaryDirectory() as folder:
        programs = emit(gemmc, narrowing, Path(folder))
        code, faults = describe(programs, trusted(old_code, args))
    kernels, archs = {key[0] for key in code}, {key[2] for key in code}
    chosen = old_choices if args.kernel else choices(gemmc, sorted(archs))

    def left_out(table: Table) -> Table:
        return {
            (kernel, row, arch): value
            for (kernel, row, arch), value in table.items()
            if (args.kernel and kernel not in kernels)
            or (args.target and arch not in archs)
        }

    code, chosen = left_out(old_code) | code, left_out(old_choices) | chosen
    if args.bless:
        save("code.txt", header + files.write_code(code))
        save("choices.txt", CHOICES_HEADER + files.write_choices(chosen))
    differs = report("code (hash, registers)", old_code, code)
    differs |= report("chosen variants", old_choices, chosen)
    if differs and not args.bless:
        print(f"If these are meant, run `{BLESS}` and commit the result.")
    for fault in faults:
        print(fault, file=sys.stderr)
    return bool(faults) or (differs and not args.bless)


if __name__ == "__main__":
    sys.exit(main())
