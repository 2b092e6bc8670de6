"""Reading a checkpoint's tensors, and building a model round them."""

# mypy: allow-untyped-calls

import re
from collections.abc import Container
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from .. import Error, Format, Packed, Program, _core
from .. import format as standard_format
from ..torch import Embedding, Experts, Linear, Weight

# By transformers' names. A stack of experts is `experts.gate_proj.weight`, and so on.
Tensors = dict[str, Any]


def read(file: _core.Checkpoint, path: Path) -> Tensors:
    tensors: Tensors = {}
    for name, ty, is_format, shape in file.tensors():
        data = torch.from_numpy(np.frombuffer(file.read(name), np.uint8))
        dtype = getattr(torch, {"i64": "int64", "f64": "float64"}.get(ty, ty), None)
        if is_format:
            tensors[name] = Packed(standard_format(ty), shape, [data])
        elif isinstance(dtype, torch.dtype):
            tensors[name] = data.view(dtype).view(shape) if len(data) else torch.empty(shape)
        else:
            raise Error(f"cannot load {path}: `{name}` has the type {ty}")
    return tensors


def build(
    config: Any,
    tensors: Tensors,
    dtype: Any,
    options: dict[str, Any],
    repack: bool = False,
    optional: Container[str] = (),
) -> Any:
    """It takes each of `tensors` out as it goes. Only the `optional` ones may be left over."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    # No checkpoint has buffers such as the rotary frequencies. transformers works them out.
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()

    wanted = model.state_dict(keep_vars=True)
    ties: dict[int, list[str]] = {}
    for name, tensor in wanted.items():
        ties.setdefault(id(tensor), []).append(name)
    for name, module in list(model.named_modules()):
        if f"{name}.down_proj" in wanted and f"{name}.down_proj.weight" in tensors:
            model.set_submodule(name, _experts(name, module, tensors, repack))
            for stack in ("gate_up_proj", "down_proj"):
                del ties[id(wanted[f"{name}.{stack}"])]
    for names in ties.values():
        # Tied layers share one tensor, unless the checkpoint has one for each.
        own = [name for name in names if name in tensors]
        if not own:
            raise Error(f"the checkpoint has nothing for `{names[0]}`")
        for name in own:
            sharers = [name, *(it for it in names if name == own[0] and it not in own)]
            _place(model, sharers, _checked(name, tensors.pop(name), wanted[name].shape), repack)
    if stray := [name for name in tensors if name not in optional]:
        raise Error(f"{type(model).__name__} has no place for `{stray[0]}`")
    if isinstance(model.get_input_embeddings(), Embedding):
        # Tied layers already share a `Weight`, and `tie_weights` would look for a parameter.
        model.config.tie_word_embeddings = False
    return model


def _checked(name: str, tensor: Any, shape: Any) -> Any:
    if tuple(tensor.shape) != tuple(shape):
        raise Error(f"`{name}` is {list(tensor.shape)}, but the model has {list(shape)}")
    return tensor


def _place(model: Any, names: list[str], tensor: Any, repack: bool) -> None:
    places = [name.rpartition(".")[::2] for name in names]
    modules = [model.get_submodule(path) for path, _ in places]
    old = getattr(modules[0], places[0][1])
    if isinstance(tensor, Packed) and all(type(it) in (nn.Linear, nn.Embedding) for it in modules):
        weight = Weight(tensor, repack and all(type(it) is nn.Linear for it in modules))
        for (path, _), module in zip(places, modules, strict=True):
            is_linear = isinstance(module, nn.Linear)
            layer = Linear(weight, module.bias) if is_linear else Embedding(weight, old.dtype)
            model.set_submodule(path, layer)
        return
    # Any other layer, such as a router, reads its weight itself.
    values = (tensor.dequantize() if isinstance(tensor, Packed) else tensor).to(old.dtype)
    new = nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values
    for (_, attribute), module in zip(places, modules, strict=True):
        setattr(module, attribute, new)


def _experts(name: str, module: Any, tensors: Tensors, repack: bool) -> Experts:
    is_plain = {it for it, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
    if not is_plain or not re.match("Mixtral|Qwen", type(module).__name__):
        raise Error(f"the experts of {type(module).__name__} cannot stay packed")
    count, k, n = module.down_proj.shape
    weights = []
    for part, shape in [("gate", (count, n, k)), ("up", (count, n, k)), ("down", (count, k, n))]:
        if (key := f"{name}.{part}_proj.weight") not in tensors:
            raise Error(f"the checkpoint has nothing for `{key}`")
        stack = _checked(key, tensors.pop(key), shape)
        if isinstance(stack, Packed):
            weights.append(Weight(stack, repack))
        else:
            stack = stack if stack.dtype in (torch.float16, torch.bfloat16) else stack.float()
            weights.append(Weight(Packed(_plain(stack.dtype), shape, [stack])))
    return Experts(weights[0], weights[1], weights[2], module.act_fn)


@cache
def _plain(dtype: Any) -> Format:
    """A format for experts that a checkpoint left as floats."""
    name = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}[dtype]
    program = Program("format plain<T> { values[n, k]: T; value = values; }")
    return program.format(f"plain<{name}>")
