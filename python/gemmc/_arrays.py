"""Which library an array belongs to. torch is never imported unless the caller needs it."""

import importlib
import sys
from typing import Any

import numpy as np

from . import _numpy

# A `numpy.ndarray` or a `torch.Tensor`.
Array = Any

_DLPACK_CUDA = 2
_libraries: dict[type, Any] = {np.ndarray: _numpy}


def adopt(name: str, value: Any) -> tuple[Array, Any]:
    """`value` as an array or a tensor that shares its memory, and the module that handles it."""
    if library := _libraries.get(type(value)):
        return value, library
    if isinstance(value, np.ndarray):
        return np.asarray(value), _numpy
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        library = importlib.import_module("._tensors", __package__)
        return value, _libraries.setdefault(type(value), library)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"`{name}` must be an array or a tensor, not {type(value).__name__}")
    is_on_card = value.__dlpack_device__()[0] == _DLPACK_CUDA
    return adopt(
        name, importlib.import_module("torch" if is_on_card else "numpy").from_dlpack(value)
    )
