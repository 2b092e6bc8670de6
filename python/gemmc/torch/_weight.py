"""A packed tensor as a module, so that it moves, saves and loads with a model."""

# mypy: allow-subclassing-any

from typing import Any

import torch
from torch import Tensor

from .._format import Format, Packed
from . import _ops

_may_autocast = torch._C._is_any_autocast_enabled


class Weight(torch.nn.Module):
    """Its buffers are bytes, so casting a model leaves them alone. Layers may share one.

    With `repack`, they are kept in the order that the compiler derives. A state dict always has
    the format's own.
    """

    dtype = torch.uint8
    _buffers: dict[str, Any]

    def __init__(self, packed: Packed, repack: bool = False) -> None:
        super().__init__()
        if not isinstance(packed, Packed):
            raise TypeError(f"`weight` must be a Packed, not {type(packed).__name__}")
        if repack or packed.layout:
            packed = _repacked(packed)
        self.shape = torch.Size(packed.shape)
        self._empty, self._kind, self._sizes = packed._with({}), packed._kind, packed.shape
        # `register_buffer` would refuse a field whose name is also a method's, such as `half`.
        self._buffers.update({name: torch.as_tensor(it) for name, it in packed.buffers.items()})

    @property
    def packed(self) -> Packed:
        return self._empty._with(dict(self._buffers))

    @property
    def format(self) -> Format:
        return self._empty.format

    @property
    def device(self) -> Any:
        return self.packed._first.device

    def forward(self, x: Tensor, bias: Tensor | None = None, ids: Tensor | None = None) -> Any:
        """`x @ weight.T + bias`; or, of a stack, the products with the matrices that `ids` picks."""
        if _may_autocast() and torch.is_autocast_enabled(place := "cuda" if x.is_cuda else "cpu"):
            x = x.to(torch.get_autocast_dtype(place))
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)
        linear = _ops.linear if _is_plain(x, bias) else torch.ops.gemmc.linear
        return linear(x, [*self._buffers.values()], self._kind, self._sizes, bias, ids, False)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Any:
        """The rows that `ids` picks, decoded."""
        buffers = list(self._buffers.values())
        return torch.ops.gemmc.embedding(ids, buffers, self._kind, self._sizes, dtype)

    def extra_repr(self) -> str:
        return f"{'repacked ' if self._empty.layout else ''}{self.format.name}{list(self.shape)}"

    def _label(self) -> Tensor:
        """What its bytes mean. Other formats and shapes may have just as many."""
        text = f"{list(self.shape)} {self.format._core.declaration}"
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + k: v for k, v in self.packed.declared().buffers.items()})
        destination[prefix + "_format"] = self._label()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        _, missing, _, errors = rest
        label, names = state.pop(prefix + "_format", None), self.format.buffers
        if label is not None and not torch.equal(label.cpu(), self._label()):
            found, wanted = (bytes(it.tolist()).decode() for it in (label, self._label()))
            errors.append(f"`{prefix[:-1]}` was saved as {found}, but is {wanted}")
        elif absent := [prefix + name for name in names if prefix + name not in state]:
            missing.extend(absent)
        else:
            try:
                packed = Packed(self.format, self.shape, [state.pop(prefix + it) for it in names])
            except ValueError as error:
                errors.append(f"`{prefix[:-1]}`: {error}")
                return
            packed = _repacked(packed) if self._empty.layout else packed
            state.update({prefix + name: it for name, it in packed.buffers.items()})
            super()._load_from_state_dict(state, prefix, metadata, *rest)


def _repacked(packed: Packed) -> Packed:
    name = "linear" if len(packed.shape) == 2 else "experts"
    return _ops.kernel_for(name, packed.format._key, torch.float16, True).repack("w", packed)


def _is_plain(x: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing watches the call, so that it can skip the dispatcher's time on the host."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return False
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
