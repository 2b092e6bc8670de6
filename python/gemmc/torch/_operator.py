"""Any kernel as an operator."""

import itertools
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from .._format import Packed
from .._kernel import Kernel
from .._tensors import _TYPES
from ._ops import LIBRARY

_numbers = itertools.count()


@cache
def operator(kernel: Kernel) -> Callable[..., Any]:
    """A function that calls `kernel` through torch's dispatcher, and so can be compiled. Make it
    before compiling. A `Packed` that it is given must hold tensors. Its `op` is the operator itself.
    """
    # torch's caches on disk go by this name, and depend on nothing but the signature.
    name = re.sub(r"\W+", "_", kernel.name, flags=re.ASCII).strip("_")
    name = f"kernel_{name}_{kernel._core.fingerprint:016x}_{next(_numbers)}"
    LIBRARY.define(name + _schema(kernel))

    def gather(flat: tuple[Any, ...]) -> list[Any]:
        rest = iter(flat)
        return [
            Packed._of_kind(next(rest), next(rest), next(rest))
            if param.kind.endswith("packed")
            else next(rest)
            for param in kernel.params
        ]

    def fake(*flat: Any) -> Any:
        args = gather(flat)
        sizes: dict[str, Any] = {}
        for param, arg in zip(kernel.params, args, strict=True):
            sizes.update(zip(param.dims, getattr(arg, "shape", ()), strict=False))
            if param.kind == "size":
                sizes[param.name] = arg
        first = next(
            it._first if isinstance(it, Packed) else it for it in args if hasattr(it, "shape")
        )
        results = [
            first.new_empty(shape, dtype=_TYPES[result.type])
            for result, shape in zip(kernel.results, kernel._core.shapes(sizes), strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results) or None

    LIBRARY.impl(name, lambda *flat: kernel(*gather(flat)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmc::{name}", fake, lib=LIBRARY)
    op = getattr(torch.ops.gemmc, name).default

    def call(*args: Any, **named: Any) -> Any:
        flat: list[Any] = []
        for param, arg in zip(kernel.params, kernel._bind(args, named), strict=True):
            if param.kind.endswith("packed") != isinstance(arg, Packed):
                raise TypeError(f"`{param.name}` must be {param.type}, not {type(arg).__name__}")
            is_packed = isinstance(arg, Packed)
            flat += [arg._kind, arg.shape, list(arg.buffers.values())] if is_packed else [arg]
        return op(*flat)

    call.__dict__["op"] = op
    return call


def _schema(kernel: Kernel) -> str:
    params = []
    for index, param in enumerate(kernel.params):
        # torch's parser has keywords of its own, and reads only ASCII.
        name = re.sub(r"\W", "_", param.name, flags=re.ASCII) + f"_{index}"
        if param.kind == "scalar":
            params.append(f"float {name}")
        elif param.kind == "size":
            params.append(f"SymInt {name}")
        elif param.kind == "dense":
            params.append(f"Tensor(a{index}!) {name}" if param.is_mut else f"Tensor {name}")
        else:
            params.append(f"str {name}_kind, SymInt[] {name}_shape, Tensor[] {name}_buffers")
    return f"({', '.join(params)}) -> ({', '.join('Tensor' for _ in kernel.results)})"
