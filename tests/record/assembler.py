"""Assembles PTX with the pinned ptxas, counts its registers, and finds what is wrong with it."""

import functools
import hashlib
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import wgmma_registers

ROOT = Path(__file__).resolve().parents[2]
KEPT = ROOT / "target/ptxas"


class Assembled(NamedTuple):
    registers: int
    faults: list[str]


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, check=False, capture_output=True, text=True)


@functools.cache
def version() -> str:
    """That of the ptxas on the PATH, which must be the one that CI installs."""
    pinned = re.findall(r"nvcc==([\d.]+)", (ROOT / ".ci/install.d/ptxas").read_text())[
        0
    ]
    try:
        if f"V{pinned}\n" in run("ptxas", "--version").stdout:
            return str(pinned)
    except FileNotFoundError:
        pass
    raise SystemExit(f"the record needs ptxas {pinned}, which .ci/install.d/ptxas gets")


def assemble(program: Path, arch: str) -> Assembled:
    """Results are kept under `target`, so a check and a blessing share one run."""
    key = hashlib.sha256(f"{version()} {arch}".encode())
    for path in (program, Path(__file__), Path(wgmma_registers.__file__)):
        key.update(path.read_bytes())
    kept = KEPT / key.hexdigest()
    try:
        return Assembled(json.loads(kept.read_text()), [])
    except (OSError, ValueError):
        result = assemble_afresh(program, arch)
    if not result.faults:
        KEPT.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(result.registers))
    return result


def assemble_afresh(program: Path, arch: str) -> Assembled:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "program.cubin"
        ptxas = run("ptxas", "--verbose", "--gpu-name", arch, program, "-o", cubin)
        report = ptxas.stdout + ptxas.stderr
        used = re.search(r"Used (\d+) registers", report)
        if ptxas.returncode or not used:
            return Assembled(0, [report])
        # Warnings C75xx say that a pipeline of wgmmas was serialised.
        faults = [report] if re.search(r"C75\d\d|[1-9]\d* bytes spill", report) else []
        # A wgmma that takes A from registers has a second list of them after its accumulators.
        if re.search(r"wgmma\.mma_async.*}, {", program.read_text()):
            sass = run("nvdisasm", "--print-code", cubin)
            early, count = wgmma_registers.hazards(sass.stdout)
            faults += [f"a running wgmma reads what this writes: {it}" for it in early]
            if not count:
                faults.append(f"no wgmma takes A from registers in SASS\n{sass.stderr}")
    return Assembled(int(used[1]), faults)
