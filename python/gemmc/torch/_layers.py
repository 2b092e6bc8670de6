"""torch's layers, on weights that stay packed."""

# mypy: allow-subclassing-any

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from .. import _program
from .._format import Format, Packed
from ._weight import Weight


def _weight(name: str, weight: Packed | Weight, rank: int) -> Any:
    weight = weight if isinstance(weight, Weight) else Weight(weight)
    if len(weight.shape) != rank:
        raise ValueError(f"`{name}` must have {rank} dimensions, but is {list(weight.shape)}")
    return weight


class Linear(nn.Linear):
    """`x @ weight.T + bias`, in the type of `x`. `x` and `bias` get gradients."""

    weight: Any
    _modules: dict[str, Any]

    def __init__(self, weight: Packed | Weight, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self.weight = _weight("weight", weight, 2)
        self.out_features, self.in_features = self.weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"`bias` must be [{self.out_features}], but is {list(bias.shape)}")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Any:
        # A module finds its members only after a failed lookup, which takes longer than this.
        return self._modules["weight"].forward(input, self.bias)


class Embedding(nn.Embedding):
    """Decodes the rows that it is asked for, to `dtype`. An id out of range gives zeros."""

    weight: Any
    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(self, weight: Packed | Weight, dtype: torch.dtype | None = None) -> None:
        nn.Module.__init__(self)
        self.weight = _weight("weight", weight, 2)
        self.num_embeddings, self.embedding_dim = self.weight.shape
        # Casting the model casts this, and so changes the type of the rows.
        like = torch.empty(0, dtype=dtype, device=self.weight.device)
        self.register_buffer("_like", like, persistent=False)

    def forward(self, input: Tensor) -> Any:
        return self.weight.rows(input, self._like.dtype)


class Experts(nn.Module):
    """A mixture of gated experts. `gate` and `up` are `[E, N, K]`, and `down` is `[E, K, N]`."""

    def __init__(
        self,
        gate: Packed | Weight,
        up: Packed | Weight,
        down: Packed | Weight,
        activation: Callable[[Tensor], Tensor] = nn.functional.silu,
    ) -> None:
        super().__init__()
        self.gate, self.up = _weight("gate", gate, 3), _weight("up", up, 3)
        self.down, self.activation = _weight("down", down, 3), activation

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        """Each row of `x`, `[T, K]`, goes through the experts in its row of `ids`, `[T, S]`, and
        their results are summed with `weights`.
        """
        ids = ids.int()
        hidden = self.activation(self.gate(x, ids=ids)) * self.up(x, ids=ids)
        each = self.down(hidden, ids=ids.unsqueeze(-1)).squeeze(-2)
        return (each * weights.unsqueeze(-1)).sum(-2).to(x.dtype)


def quantize(
    model: nn.Module, format: Format | str, keep: Iterable[str] = (), repack: bool = False
) -> Any:
    """Replaces each `nn.Linear` of `model` by one on `format`, and gives the model.

    It keeps those whose names match a pattern of `keep`, such as `"*.lm_head"`, and those whose
    weight another kind of layer shares. If one cannot be quantized, none is.
    """
    format = _program.format(format) if isinstance(format, str) else format
    modules = dict(model.named_modules(remove_duplicate=False))
    linears = {name: it for name, it in modules.items() if type(it) is nn.Linear}
    kept: set[str] = set()
    for pattern in [keep] if isinstance(keep, str) else keep:
        if not (matched := {name for name in linears if fnmatchcase(name, pattern)}):
            raise ValueError(f"`keep` has {pattern!r}, which matches no linear layer")
        kept |= matched
    others = (it for name, it in modules.items() if name in kept or name not in linears)
    shared = {id(it) for module in others for it in module.parameters(recurse=False)}
    weights: dict[int, Weight] = {}
    layers = {}
    for name, linear in linears.items():
        if id(linear.weight) in shared:
            continue
        try:
            if id(linear.weight) not in weights:
                weights[id(linear.weight)] = Weight(format.quantize(linear.weight), repack)
        except ValueError as error:
            raise ValueError(f"`{name}`: {error}") from None
        layers[name] = Linear(weights[id(linear.weight)], linear.bias).train(linear.training)
    if "" in layers:
        return layers[""]
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    return model
