"""The operators behind the layers. Each picks its kernel inside, so that sizes stay symbolic."""

# mypy: allow-untyped-decorators, allow-untyped-calls

from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from .._format import _parse
from .._kernel import Kernel
from .._program import Program

LIBRARY: Any = torch.library.Library("gemmc", "FRAGMENT")
LIBRARY.define(
    "linear(Tensor x, Tensor[] buffers, str kind, SymInt[] shape, Tensor? bias, Tensor? ids, "
    "bool transposed) -> Tensor"
)
LIBRARY.define(
    "embedding(Tensor ids, Tensor[] buffers, str kind, SymInt[] shape, ScalarType dtype) -> Tensor"
)

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}


@cache
def _layers(program: Program, is_repacked: bool) -> Program:
    text = resources.files(__package__).joinpath("layers.gemm").read_text("utf-8")
    return program._extended(text.replace(": W[", ": repacked W[") if is_repacked else text)


@cache
def kernel_for(name: str, kind: str, dtype: torch.dtype, repacked: bool = False) -> Kernel:
    if dtype not in _TYPES:
        raise TypeError(f"a packed layer works in float16, bfloat16 or float32, not {dtype}")
    format, layout = _parse(kind)
    layers = _layers(format.program, repacked or layout is not None)
    return layers.kernel(f"gemmc_{name}<{format._spec}, {_TYPES[dtype]}>")


@cache
def _has_layout(kernel: Kernel, kind: str) -> bool:
    _, layout = _parse(kind)
    return layout is None or layout == kernel._core.layout(1)[0]


def _packed(buffers: Sequence[Tensor], kind: str, shape: Sequence[int]) -> Any:
    format, layout = _parse(kind)
    return format._core, shape, layout, buffers


def linear(
    x: Tensor,
    buffers: Sequence[Tensor],
    kind: str,
    shape: Sequence[int],
    bias: Tensor | None,
    ids: Tensor | None,
    transposed: bool,
) -> Any:
    """`x @ w.T + bias`, or `x @ w` if `transposed`. `ids` picks matrices of `w` for each row."""
    name, args = "linear", [x.contiguous(), _packed(buffers, kind, shape)]
    if ids is not None:
        name = "experts"
        args.append(_narrowed(ids))
    if bias is not None:
        name += "_bias"
        args.append(bias.contiguous())
    kernel = kernel_for(name + "_transposed" if transposed else name, kind, x.dtype)
    if transposed and ids is not None:
        args[1] = kernel_for("decoded", kind, x.dtype)._core.call((args[1],), False)
    elif transposed and not _has_layout(kernel, kind):
        # Columns that are sorted by group can be read only by a product along them.
        identity = torch.eye(shape[-1], dtype=x.dtype, device=x.device)
        return x @ linear(identity, buffers, kind, shape, None, None, False).T
    return kernel._core.call(tuple(args), True)


def embedding(
    ids: Tensor, buffers: Sequence[Tensor], kind: str, shape: Sequence[int], dtype: torch.dtype
) -> Any:
    args = _packed(buffers, kind, shape), _narrowed(ids)
    return kernel_for("embedding", kind, dtype)._core.call(args, True)


def _narrowed(ids: Tensor) -> Any:
    """As contiguous `int32`, in which an id that is out of range stays so."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"`ids` must be int32 or int64, not {ids.dtype}")
    return (ids if ids.dtype == torch.int32 else ids.clamp(-1, 2**31 - 1).int()).contiguous()


LIBRARY.impl("linear", linear, "CompositeExplicitAutograd")
LIBRARY.impl("embedding", embedding, "CompositeExplicitAutograd")


@torch.library.register_fake("gemmc::linear", lib=LIBRARY)
def _(x: Tensor, buffers: Any, kind: str, shape: Any, bias: Any, ids: Any, transposed: bool) -> Any:
    outer = x.shape[:-1] if ids is None else ids.shape
    return x.new_empty([*outer, shape[-1 if transposed else -2]])


@torch.library.register_fake("gemmc::embedding", lib=LIBRARY)
def _(ids: Tensor, buffers: Any, kind: str, shape: Any, dtype: torch.dtype) -> Any:
    return ids.new_empty([*ids.shape, shape[-1]], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, buffers, ctx.kind, ctx.shape, _, ids, ctx.transposed = inputs
    ctx.save_for_backward(ids, *buffers)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    (ids, *buffers), dx, dbias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        # Each of a row's matrices has a gradient of its own, and the row's is their sum.
        each = None if ids is None else ids.unsqueeze(-1)
        dx = torch.ops.gemmc.linear(
            dy, buffers, ctx.kind, ctx.shape, None, each, not ctx.transposed
        )
        dx = dx if ids is None else dx.sum((-3, -2))
    if ctx.needs_input_grad[4]:
        dbias = dy.reshape(-1, dy.shape[-1]).sum(0)
    return dx, [None] * len(buffers), None, None, dbias, None, None


torch.library.register_autograd("gemmc::linear", _gradients, setup_context=_save, lib=LIBRARY)
