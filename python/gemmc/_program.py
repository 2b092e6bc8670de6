"""Programs and bundles, which kernels and formats come from."""

from __future__ import annotations

from functools import cache
from os import PathLike, path
from typing import Any

from . import _core
from ._format import Format
from ._kernel import Kernel


class Program:
    """Checked `.gemm` text. The standard formats are in every program."""

    def __init__(self, text: str = "") -> None:
        self._start(_core.Program([("<text>", text)]))

    @staticmethod
    def open(path: str | PathLike[str]) -> Program:
        """Reads a file, those that it uses, and its tuning file."""
        return Program.__new__(Program)._start(_core.Program.open(path))

    @property
    def formats(self) -> list[str]:
        """The names of its own formats."""
        return self._core.format_names()

    @property
    def kernels(self) -> list[str]:
        return self._core.kernel_names()

    def format(self, name: str) -> Format:
        """Its own format or a standard one, such as `"awq<64>"`."""
        return Format(self, name)

    def kernel(self, name: str) -> Kernel:
        """An instance, such as `"linear<q4_k>"`. It compiles at its first call on each device."""
        return self._kernels.get(name) or self._kernels.setdefault(name, Kernel(self, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_files, (self._core.files(),)

    def __deepcopy__(self, memo: object) -> Program:
        return self

    def _start(self, core: _core.Program) -> Program:
        self._core = core
        self._kernels: dict[str, Kernel] = {}
        return self

    def _extended(self, more: str) -> Program:
        (name, text), *used = self._core.files()
        return _of_files([(name, f"{text}\n{more}"), *used])


def _of_files(files: list[tuple[str, str]]) -> Program:
    return Program.__new__(Program)._start(_core.Program(files))


class Bundle:
    """Kernels that `gemmc build` compiled. `gemmc.load` gives one."""

    def __init__(self, file: str | PathLike[str]) -> None:
        self._core = _core.Bundle(file)
        self._path = path.abspath(file)
        self._kernels: dict[str, Kernel] = {}

    @property
    def kernels(self) -> list[str]:
        return self._core.kernel_names()

    def kernel(self, name: str) -> Kernel:
        return self._kernels.get(name) or self._kernels.setdefault(name, Kernel(self, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundle, (self._path,)


def load(path: str | PathLike[str]) -> Bundle:
    """Opens a bundle. It holds code that the device will run, so load only those that you trust."""
    return Bundle(path)


@cache
def format(name: str) -> Format:
    """A standard format, such as `"q4_k"` or `"awq<64>"`."""
    return Program().format(name)
