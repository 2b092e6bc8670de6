"""Small random models, as checkpoints that gemmc had no part in writing.

Each writer leaves the decoded weights in the model that it is given, which is then the twin.
"""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

HEAD = 16
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
KINDS = {
    "llama": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3": {"head_dim": HEAD},
    "qwen3_moe": {**_EXPERTS, "head_dim": HEAD, "norm_topk_prob": True},
}


def random_model(kind, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(kind, **{**sizes, **heads, **KINDS[kind], **settings})
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(float("norm" in name), 0.15)
    return model


def write_gguf(model, path):
    config, kind = model.config, model.config.model_type
    architecture = "llama" if kind == "mixtral" else kind.replace("_", "")
    number = next(it for it, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    file = gguf.GGUFWriter(path, architecture)
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if "num_experts_per_tok" in KINDS[kind]:
        file.add_expert_count(4)
        file.add_expert_used_count(2)
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, HEAD, 2) / HEAD)
        file.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())

    tensors = dict(model.named_parameters())
    for name in [it for it in tensors if it.endswith("gate_up_proj")]:
        gate, up = tensors.pop(name).chunk(2, 1)
        tensors |= {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    for name, tensor in tensors.items():
        name += ".weight" * name.endswith("_proj")
        data, ty = tensor.contiguous().numpy(), None
        if tensor.dim() > 1 and not name.endswith("gate.weight"):
            ty = gguf.GGMLQuantizationType.Q8_0
            data = gguf.quantize(data, ty)
            tensor.copy_(torch.from_numpy(gguf.dequantize(data, ty)))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, HEAD // 2, data.shape[-1]).swapaxes(1, 2).reshape(data.shape)
        file.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=ty)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _words(codes, bits, order=None):
    """Packs the last axis into 32-bit words, from the lowest bit."""
    codes = codes.reshape(len(codes), -1, 32 // bits).astype(np.uint32)[..., order or slice(None)]
    return (codes << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def write_safetensors(model, folder, settings):
    """With random codes, in groups of 32. It gives the twin."""
    model.save_pretrained(folder)
    decoded, packed = load_file(folder / "model.safetensors"), {}
    random, bits = np.random.default_rng(0), settings["bits"]
    for name, weight in decoded.items():
        module = name.removesuffix(".weight")
        if module == name or not module.endswith(("_proj", ".w1", ".w2", ".w3")):
            packed[name] = weight
            continue
        (n, k), order = weight.shape, np.arange(weight.shape[1], dtype=np.int32) // 32
        order = random.permutation(order) if settings.get("desc_act") else order
        codes = random.integers(0, 2**bits, (k, n))
        zeros = random.integers(2 ** (bits - 1) - 1, 2 ** (bits - 1) + 1, (k // 32, n))
        scales = (random.uniform(0.3, 0.6, zeros.shape) / 2**bits).astype(np.float16)
        decoded[name] = torch.tensor(((codes - zeros[order]) * scales[order]).T.copy()).float()
        if settings["quant_method"] == "awq":
            qweight, qzeros = (_words(it, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for it in (codes, zeros))
            own = {"qweight": qweight, "qzeros": qzeros}
        else:
            qzeros = _words(zeros - (settings.get("checkpoint_format") != "gptq_v2"), bits)
            own = {"qweight": _words(codes.T, bits).T, "qzeros": qzeros, "g_idx": order}
        for part, array in {**own, "scales": scales}.items():
            packed[f"{module}.{part}"] = torch.from_numpy(array.copy())
    twin = type(model).from_pretrained(None, config=model.config, state_dict=decoded)
    save_file(packed, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {**settings, "group_size": 32}
    (folder / "config.json").write_text(json.dumps(config))
    return twin
