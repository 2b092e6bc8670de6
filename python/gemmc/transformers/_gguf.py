"""GGUF files, whose metadata and tensors go by llama.cpp's names."""

import re
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from .. import Error, Packed, _core
from ._model import Tensors, build, read

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
}
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{it}": f"self_attn.{it}_proj" for it in "qkv"},
    **{f"attn_{it}_norm": f"self_attn.{it}_norm" for it in "qk"},
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{
        f"ffn_{it}{suffix}": f"mlp.{owner}{it}_proj"
        for it in ("gate", "up", "down")
        for suffix, owner in [("", ""), ("_exps", "experts."), ("_shexp", "shared_expert.")]
    },
}


def load(path: Path, dtype: Any, options: dict[str, Any]) -> Any:
    file = _core.Checkpoint(path)
    architecture = file.metadata("general.architecture")
    if architecture not in _MODEL_TYPES:
        found = f"its architecture is {architecture}" if architecture else "it is no GGUF model"
        raise Error(f"cannot load {path}: {found}; these are known: {', '.join(_MODEL_TYPES)}")
    tensors = read(file, path)
    divisors = tensors.pop("rope_freqs.weight", None)
    config = _config(file, architecture, tensors)
    for name, tensor in tensors.items():
        if architecture == "llama" and re.search(r"\.attn_[qk]\.", name):
            tensors[name] = _unpaired(tensor, config.head_dim)
        elif "ffn_gate_inp_shexp" in name and len(tensor.shape) == 1:
            tensors[name] = tensor[None]
    tensors = {_renamed(name): tensor for name, tensor in tensors.items()}
    model = build(config, tensors, dtype, options)
    # Llama 3.1 scales its rotary frequencies, and the file has only the factors that result.
    if divisors is not None:
        for frequencies in model.model.rotary_emb.buffers():
            frequencies /= divisors
    return model


def _renamed(name: str) -> str:
    module, _, last = name.rpartition(".")
    if (found := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and found[2] in _IN_A_LAYER:
        return f"model.layers.{found[1]}.{_IN_A_LAYER[found[2]]}.{last}"
    return f"{_OUTSIDE_LAYERS[module]}.{last}" if module in _OUTSIDE_LAYERS else name


def _unpaired(tensor: Any, head: int) -> Any:
    """llama.cpp rotates neighbouring rows of a head together, and transformers its two halves.
    Blocks do not cross rows, so this only moves bytes.
    """
    if tensor.shape[0] % head:
        raise Error(f"{tensor.shape[0]} rows of queries or keys are not heads of {head}")
    rows = tensor.buffers["blocks"] if isinstance(tensor, Packed) else tensor
    moved = rows.view(tensor.shape[0] // head, head // 2, 2, -1).transpose(1, 2).reshape(rows.shape)
    return Packed(tensor.format, tensor.shape, [moved]) if isinstance(tensor, Packed) else moved


def _config(file: _core.Checkpoint, architecture: str, tensors: Tensors) -> Any:
    def get(key: str, default: Any = None) -> Any:
        value = file.metadata(f"{architecture}.{key}")
        if value is None and default is None:
            raise Error(f"the file has no `{architecture}.{key}`")
        return default if value is None else value

    def rows(name: str) -> Any:
        if name not in tensors:
            raise Error(f"the file has no tensor `{name}`")
        return tensors[name].shape[-2]

    hidden, heads = get("embedding_length"), get("attention.head_count")
    head = get("attention.key_length", hidden // heads)
    if get("rope.dimension_count", head) != head:
        raise Error("the file rotates only a part of each head")
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", 10000.0)}
    scaling = get("rope.scaling.type", "linear")
    factor = get("rope.scaling.factor", get("rope.scale_linear", 1.0))
    if scaling != "none" and factor not in (0, 1):
        rope |= {"rope_type": scaling, "factor": factor}
        if scaling == "yarn":
            length = get("rope.scaling.original_context_length", get("context_length"))
            rope["original_max_position_embeddings"] = length
    ends = [file.metadata(f"tokenizer.ggml.{it}_token_id") for it in ("eos", "eot", "eom")]
    settings = {
        "vocab_size": rows("token_embd.weight"),
        "hidden_size": hidden,
        "intermediate_size": get("feed_forward_length"),
        "num_hidden_layers": get("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", heads),
        "head_dim": head,
        "max_position_embeddings": get("context_length"),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": file.metadata("tokenizer.ggml.bos_token_id"),
        "eos_token_id": list(dict.fromkeys(it for it in ends if it is not None)) or None,
        "pad_token_id": file.metadata("tokenizer.ggml.padding_token_id"),
    }
    model_type = _MODEL_TYPES[architecture]
    if experts := get("expert_count", 0):
        settings["num_experts_per_tok"] = get("expert_used_count")
        if architecture == "llama":
            model_type, settings["num_local_experts"] = "mixtral", experts
        else:
            settings["num_experts"] = experts
            settings["moe_intermediate_size"] = rows("blk.0.ffn_up_exps.weight")
            settings["norm_topk_prob"] = architecture == "qwen3moe"
        if architecture == "qwen2moe":
            settings["shared_expert_intermediate_size"] = rows("blk.0.ffn_up_shexp.weight")
    return AutoConfig.for_model(model_type, **settings)
