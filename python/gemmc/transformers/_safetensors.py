"""GPTQ and AWQ checkpoints: a folder with a configuration, and several tensors for each matrix."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from .. import Error, Packed, _core
from .. import format as standard_format
from ._model import Tensors, build, read

# Where the settings are in checkpoints from before transformers kept them.
_OLD_SETTINGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# Mixtral's checkpoints keep the names that its classes once had.
_OLD_NAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}


def load(folder: Path, dtype: Any, options: dict[str, Any]) -> Any:
    if not (folder / "config.json").exists():
        raise Error(f"{folder} has no config.json; name a GGUF file in it with `gguf_file`")
    config = AutoConfig.from_pretrained(folder)
    settings = _settings(folder, vars(config).pop("quantization_config", None))
    tensors = read(_core.Checkpoint(folder), folder)
    for name in list(tensors):
        if name.endswith("rotary_emb.inv_freq"):
            del tensors[name]
        elif config.model_type == "mixtral":
            renamed = re.sub(
                "|".join(map(re.escape, _OLD_NAMES)), lambda it: _OLD_NAMES[it[0]], name
            )
            tensors[renamed] = tensors.pop(name)
    zero_biases = set()
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        try:
            tensors[f"{module}.weight"] = _matrix(module, tensors, settings)
        except (KeyError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise Error(f"cannot load `{module}` of {folder}: {cause}") from None
        # AutoGPTQ writes a bias of zeros for a layer that has none.
        if f"{module}.bias" in tensors and not tensors[f"{module}.bias"].any():
            zero_biases.add(f"{module}.bias")
    _stack_experts(tensors)
    dtype = dtype or config.dtype or torch.float16
    model = build(config, tensors, dtype, options, repack=True, optional=zero_biases)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _settings(folder: Path, settings: dict[str, Any] | None) -> dict[str, Any]:
    for name, implied in _OLD_SETTINGS.items():
        if (folder / name).exists():
            old = json.loads((folder / name).read_bytes())
            settings = {"quant_method": implied, **old, **(settings or {})}
    settings = settings or {}
    method = settings.get("quant_method")
    if method not in ("gptq", "awq"):
        found = f"is quantized by {method}" if method else "is not quantized"
        raise Error(f"{folder} {found}; GGUF, GPTQ and AWQ can be loaded")
    key = "version" if method == "awq" else "checkpoint_format"
    layout = str(settings.get(key) or settings.get("format") or method).lower()
    layout = "marlin" if settings.get("is_marlin_format") else layout
    if layout not in (("awq", "gemm") if method == "awq" else ("gptq", "gptq_v2")):
        raise Error(
            f"{folder} has {method} weights in the layout {layout}, which no format declares"
        )
    return {**settings, "layout": layout}


def _matrix(module: str, tensors: Tensors, settings: dict[str, Any]) -> Packed:
    """The width of the codes comes from the shapes, since it may differ from layer to layer."""
    own = {name: tensors.pop(f"{module}.{name}") for name in ("qweight", "qzeros", "scales")}
    order = tensors.pop(f"{module}.g_idx", None)
    (groups, n), rows = own["scales"].shape, len(own["qweight"])
    bits, is_awq = 32 * own["qzeros"].shape[-1] // n, settings["quant_method"] == "awq"
    if bits not in ((4,) if is_awq else (2, 3, 4, 8)):
        raise ValueError(f"no format declares its codes of {bits} bits")
    k = rows if is_awq else 32 * rows // bits
    group = settings.get("group_size", settings.get("q_group_size", -1))
    if group <= 0 or -(-k // group) != groups:
        group = -(-k // groups)
    scales = own["scales"].half()
    if (scales.isinf() != own["scales"].isinf()).any():
        raise ValueError("its scales are too large for float16")
    in_order, is_v2 = torch.arange(k, dtype=torch.int32) // group, settings["layout"] == "gptq_v2"
    order = in_order if order is None else order.int()
    if is_awq:
        spec = f"awq<{group}>"
    elif bits == 4:
        # Experts must share a format, even if one's order happens to be the plain one.
        is_ordered = not settings.get("desc_act") and torch.equal(order, in_order)
        ending = "_ordered" if is_ordered else ""
        spec = f"gptq{'_v2' if is_v2 else ''}{ending}<{group}>"
    else:
        spec = f"gptq_int{bits}<{group}, {0 if is_v2 else 1}>"
    format, buffers = standard_format(spec), {**own, "scales": scales, "g_idx": order}
    return Packed(format, (n, k), [buffers[name] for name in format.buffers])


def _stack_experts(tensors: Tensors) -> None:
    """Makes `experts.up_proj.weight` of `experts.0.up_proj.weight` and the others."""
    stacks: dict[str, dict[int, Any]] = {}
    for name in list(tensors):
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+\.weight)", name):
            stacks.setdefault(f"{found[1]}.{found[3]}", {})[int(found[2])] = tensors.pop(name)
    while stacks:
        name, numbered = stacks.popitem()
        if missing := set(range(len(numbered))) - set(numbered):
            raise Error(f"`{name}` is missing for the expert {min(missing)}")
        each = [numbered[index] for index in range(len(numbered))]
        if len({(getattr(it, "format", None), tuple(it.shape)) for it in each}) > 1:
            raise Error(f"the experts of `{name}` differ in format or shape")
        if isinstance(first := each[0], Packed):
            buffers = [torch.cat([it.buffers[key] for it in each]) for key in first.buffers]
            tensors[name] = Packed(first.format, (len(each), *first.shape), buffers)
        else:
            tensors[name] = torch.stack(each)
