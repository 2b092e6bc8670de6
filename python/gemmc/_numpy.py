"""numpy's arrays, as the compiled module takes and makes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def describe(name: str, array: Any) -> tuple[int, str, Sequence[int], list[int], None, bool]:
    """Address, type, shape, strides in elements, CUDA card, and whether it may be written."""
    if not array.flags.aligned:
        raise ValueError(f"`{name}` is not aligned to its elements")
    strides = [stride // (array.itemsize or 1) for stride in array.strides]
    return array.ctypes.data, str(array.dtype), array.shape, strides, None, array.flags.writeable


def empty(shape: Sequence[int], dtype: str, card: None) -> tuple[Any, int]:
    if dtype.startswith(("bfloat", "float8")):
        try:
            import ml_dtypes  # noqa: F401
        except ImportError:
            raise TypeError(f"numpy has no {dtype}: install ml_dtypes, or pass tensors") from None
    array = np.empty(shape, dtype)
    return array, array.ctypes.data


def was_written(array: Any) -> None:
    pass


def as_bytes(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def to_host(array: Any) -> Any:
    return array


def host_floats(array: Any) -> Any:
    """Contiguous, and in a type that the quantizer reads."""
    is_read = str(array.dtype) in ("float16", "bfloat16")
    return np.require(
        array if is_read else array.astype(np.float32, casting="same_kind"), None, ["C", "A"]
    )


def like(array: Any, other: Any) -> Any:
    return array
