"""Matrix-product kernels for any declared weight format, on numpy and PyTorch."""

import importlib
from types import ModuleType

from . import _core
from ._core import Error
from ._format import Format, Packed
from ._kernel import Kernel, Param, Result
from ._program import Bundle, Program, format, load

__all__ = [
    "Bundle",
    "Error",
    "Format",
    "Kernel",
    "Packed",
    "Param",
    "Program",
    "Result",
    "format",
    "get_device",
    "load",
    "set_device",
]
__version__ = _core.VERSION


def get_device() -> str:
    """The kind and the name of the device that numpy's arrays and CPU tensors are copied to."""
    kind, name = _core.get_device()
    return name if name.startswith(kind) else f"{kind} ({name})"


def set_device(name: str | None) -> None:
    """Chooses that device, such as `"cuda:1"`, `"vulkan"` or `"sim:sm_80"`. None is the best."""
    _core.set_device(name)


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module 'gemmc' has no attribute {name!r}")
