"""torch's tensors, as the compiled module takes and makes them."""

from __future__ import annotations

import math
import sys
from functools import lru_cache
from typing import Any

import torch

from . import _core

_core.use_torch(torch.Tensor, sys.modules[__name__])
_C: Any = torch._C
_TYPES = {name: it for name, it in vars(torch).items() if isinstance(it, torch.dtype)}

# The handle of the current stream, as torch's own compiler fetches it. A build for the CPU has none.
current_stream = getattr(_C, "_cuda_getCurrentRawStream", None)
was_written = torch.autograd.graph.increment_version
is_grad_enabled = torch.is_grad_enabled


@lru_cache(1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(filter(None, shape[axis + 1 :])) for axis in range(len(shape)))


def empty(shape: tuple[int, ...], dtype: str, card: int | None) -> tuple[Any, int]:
    if card is not None and card == _C._cuda_getDevice():
        # As torch's own compiler allocates, in a third of the time.
        tensor = _C._dynamo.guards._empty_strided_cuda(shape, _strides(shape), _TYPES[dtype])
    else:
        place = "cpu" if card is None else f"cuda:{card}"
        tensor = torch.empty(shape, dtype=_TYPES[dtype], device=place)
    return tensor, tensor.data_ptr()


def workspace(size: int, zeroed: int, card: int) -> tuple[Any, int]:
    """Memory for one launch of the graph that is being captured, which zeroes its start."""
    tensor, address = empty((size,), "uint8", card)
    tensor[:zeroed].zero_()
    return tensor, address


def as_bytes(tensor: Any) -> Any:
    flat = tensor.detach().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def to_host(tensor: Any) -> Any:
    return tensor.detach().cpu()


def host_floats(tensor: Any) -> Any:
    """Contiguous, and in a type that the quantizer reads."""
    if tensor.is_complex():
        raise TypeError("`weights` must be real")
    is_read = tensor.dtype in (torch.float16, torch.bfloat16)
    return (to_host(tensor) if is_read else to_host(tensor).float()).contiguous()


def like(array: Any, other: Any) -> Any:
    """An array of numpy's, as a tensor on the device of `other`."""
    return torch.from_numpy(array).to(other.device)
