"""Runs a command whose `hip` device is the AMD ISA emulator in a checkout of tinygrad."""

import argparse
import ctypes
import importlib
import mmap
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FAMILIES = {
    "gfx1100": "rdna3",
    "gfx1201": "rdna4",
    "gfx942": "cdna",
    "gfx950": "cdna",
}
MEMORY_ADDRESS = 0x2000_0000_0000
MEMORY_BYTES = 1 << 34
MAP_NORESERVE = 0x4000

# A kernel descriptor's address, its arguments' address, the grid, and the threads of a block.
REQUEST = struct.Struct("5Q")
# LDS bytes, scratch bytes, the offset of the code, and COMPUTE_PGM_RSRC2.
DESCRIPTOR = struct.Struct("<II8xq28xI")
LDS_GRANULE = 512
LDS_SHIFT = 15

S_NOP = struct.pack("<I", 0xBF80_0000)
# The length in words of each instruction, by the upper 18 bits of its first.
CACHE_CONTROL = {
    ("rdna3", 0xE0AC_0000 >> 14): 2,  # buffer_gl0_inv
    ("rdna3", 0xE0B0_0000 >> 14): 2,  # buffer_gl1_inv
    ("rdna4", 0xEE0A_C000 >> 14): 3,  # global_inv
    ("cdna", 0xE0A0_8000 >> 14): 2,  # buffer_wbl2 sc1
    ("cdna", 0xE0A4_8000 >> 14): 2,  # buffer_inv sc1
}


def map_memory() -> int:
    """Maps the device's memory, and gives its file descriptor."""
    file = os.memfd_create("device")
    os.ftruncate(file, MEMORY_BYTES)
    map_at = ctypes.CDLL(None).mmap
    map_at.restype = ctypes.c_size_t
    span = ctypes.c_size_t(MEMORY_ADDRESS), ctypes.c_size_t(MEMORY_BYTES)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if map_at(*span, access, mmap.MAP_SHARED, file, ctypes.c_long(0)) != MEMORY_ADDRESS:
        sys.exit("cannot map the device's memory")
    return file


def load_emulator(checkout: Path) -> Any:
    sys.path.insert(0, str(checkout))
    emulator: Any = importlib.import_module("test.mockgpu.amd.emu")
    # It flushes subnormals whatever the descriptor says, and these kernels keep them.
    emulator._get_ftz_lib = lambda: (None, 0)
    emulator.Buffer = with_boundless_lds(emulator)
    emulator._decode_at = without_cache_control(emulator._decode_at)
    # An atomic returns the old value by a bit that it knows only by RDNA 3's name.
    field = emulator._iattr
    emulator._iattr = lambda inst, name, *default: (
        any(field(inst, it) & 1 for it in ("glc", "sc0", "th"))
        if name == "glc"
        else field(inst, name, *default)
    )
    return emulator


def without_cache_control(decode: Any) -> Any:
    """It has no caches, and cannot decode what split-K uses to write them back or empty them."""

    def decode_at(address: int, family: str) -> Any:
        opcode = int.from_bytes(ctypes.string_at(address, 4), "little") >> 14
        words = CACHE_CONTROL.get((family, opcode), 0)
        ctypes.memmove(address, S_NOP * words, 4 * words)
        return decode(address, family)

    return decode_at


def with_boundless_lds(emulator: Any) -> Any:
    """Its inactive lanes read LDS at any address, so all 2^32 must be mapped."""
    pages = mmap.mmap(-1, 1 << 33, mmap.MAP_PRIVATE | MAP_NORESERVE)
    middle = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + (1 << 32)
    buffer, lds_is_next = emulator.Buffer, False

    def create(*args: Any, options: Any = None) -> Any:
        # A launch makes the buffer for global memory, the only one with options, and then LDS.
        nonlocal lds_is_next
        is_lds, lds_is_next = lds_is_next, options is not None
        lds = emulator.BufferSpec(external_ptr=middle)
        return buffer(*args, options=lds if is_lds else options)

    emulator.lds_pages = pages
    return create


def launch(emulator: Any, arch: str, request: bytes) -> None:
    descriptor, arguments, x, y, threads = REQUEST.unpack(request)
    lds, scratch, entry, settings = DESCRIPTOR.unpack(
        ctypes.string_at(descriptor, DESCRIPTOR.size)
    )
    # On a card the command processor fills this field in.
    settings |= -(-lds // LDS_GRANULE) << LDS_SHIFT
    grid = (x, y, 1, threads, 1, 1)
    emulator.run_asm(
        descriptor + entry, 0, *grid, arguments, settings, scratch, FAMILIES[arch]
    )


def compile_bridge(library: Path, include: str, constants: dict[str, object]) -> None:
    source = Path(__file__).with_name("bridge.c")
    defines = [f"-D{name}={value}" for name, value in constants.items()]
    flags = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-isystem", include]
    subprocess.run(["cc", *flags, *defines, source, "-o", library], check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--include", default="/opt/rocm/include", help="holds hip/")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("arch", choices=FAMILIES)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    memory, emulator = map_memory(), load_emulator(args.checkout)
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "bridge.so")
        constants: dict[str, object] = {
            "ARCH": f'"{args.arch}"',
            "MEMORY_ADDRESS": MEMORY_ADDRESS,
            "MEMORY_BYTES": MEMORY_BYTES,
            "MEMORY_FILE": memory,
            "SOCKET": theirs.fileno(),
        }
        compile_bridge(library, args.include, constants)
        settings = {"GEMMC_HIP": str(library), "GEMMC_PATIENCE": "3600"}
        child = subprocess.Popen(
            args.command, env=os.environ | settings, pass_fds=[memory, theirs.fileno()]
        )
        theirs.close()
        while request := ours.recv(REQUEST.size):
            try:
                launch(emulator, args.arch, request)
                ours.send(b"\1")
            except RuntimeError as error:
                print(error, file=sys.stderr)
                ours.send(b"\0")
        return child.wait()


if __name__ == "__main__":
    sys.exit(main())
