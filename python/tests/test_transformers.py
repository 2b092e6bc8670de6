import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import KINDS, random_model, write_gguf, write_safetensors
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import gemmc
from gemmc.transformers import from_pretrained

ROOT = Path(__file__).parents[2]
TOKENS = torch.tensor([[5, 17, 90, 3, 44]])
GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq", "bits": 4}


def assert_twins(model, twin):
    floats = [name for name, it in model.named_parameters() if it.dim() > 1]
    assert not [name for name in floats if "_proj" in name]
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, twin(TOKENS).logits, rtol=0, atol=1e-4)


def gguf_twins(folder, kind="llama", **settings):
    write_gguf(twin := random_model(kind, **settings), folder / "model.gguf")
    return from_pretrained(folder, "model.gguf", dtype=torch.float32), twin


@pytest.mark.parametrize("kind", KINDS)
def test_a_gguf_file_matches_its_decoded_twin(kind, tmp_path):
    assert_twins(*gguf_twins(tmp_path, kind))


def test_tied_layers_share_their_bytes(tmp_path):
    model, _ = gguf_twins(tmp_path, "qwen2")
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_llama_3s_rotary_frequencies_come_from_the_file(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 16}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    assert_twins(*gguf_twins(tmp_path, rope_parameters=rope))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {**GPTQ, "desc_act": True}),
        ("qwen2_moe", {**GPTQ, "desc_act": True}),
        ("llama", {**GPTQ, "bits": 8, "checkpoint_format": "gptq_v2"}),
        ("llama", AWQ),
        ("mixtral", AWQ),
        ("qwen3_moe", GPTQ),
    ],
    ids=str,
)
def test_gptq_and_awq_match_their_decoded_twins(kind, settings, tmp_path):
    twin = write_safetensors(random_model(kind), tmp_path, settings)
    assert_twins(from_pretrained(tmp_path), twin)


def test_a_compiled_model_generates_with_a_static_cache(tmp_path):
    model, twin = gguf_twins(tmp_path, "qwen3_moe", num_hidden_layers=1)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    assert torch.equal(model.generate(TOKENS, **options), twin.generate(TOKENS, **options))


@pytest.mark.parametrize("settings", [None, {**GPTQ, "desc_act": True}], ids=["gguf", "gptq"])
def test_lora_gets_the_gradients_that_it_gets_on_the_twin(settings, tmp_path):
    if settings is None:
        twins = gguf_twins(tmp_path)
    else:
        twin = write_safetensors(random_model("qwen3_moe"), tmp_path, settings)
        twins = from_pretrained(tmp_path), twin
    gradients = []
    for model in twins:
        torch.manual_seed(0)
        model = get_peft_model(
            model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        )
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append([it.grad for it in model.parameters() if it.requires_grad])
    assert len(gradients[0]) == 4
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


def test_what_cannot_be_loaded_says_why(tmp_path):
    def refused(message, source=tmp_path, kind=gemmc.Error):
        with pytest.raises(kind, match=message):
            from_pretrained(source)

    refused("no file or folder", tmp_path / "absent.gguf", FileNotFoundError)
    refused("no config.json")
    refused("it is no GGUF model", ROOT / "tests/vectors/q4_0.safetensors")
    random_model("llama").save_pretrained(tmp_path)
    refused("is not quantized")
    write_safetensors(random_model("llama"), tmp_path, {**AWQ, "version": "gemv"})
    refused("in the layout gemv")
    write_safetensors(random_model("llama"), tmp_path, AWQ)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 1}))
    refused("has no place for `model.layers.1")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.scales"]
    save_file(tensors, tmp_path / "model.safetensors")
    refused("up_proj` of .*'model.layers.0.mlp.up_proj.scales' is missing")


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    random_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({"?": 0, "a": 3, "the": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["invent.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "python/examples/invent.py"))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines if "perplexity" in line] == ["q4_k", "bell4"]


@pytest.mark.skipif(
    "GEMMC_SMOLLM2" not in os.environ,
    reason="needs SmolLM2-135M-Instruct's Q4_K_M file, named by GEMMC_SMOLLM2",
)
def test_smollm2_continues_as_llama_cpp_does():
    prompt = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]
    model = from_pretrained(os.environ["GEMMC_SMOLLM2"])
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=7, do_sample=False)
    assert tokens[0, len(prompt) :].tolist() == [504, 3575, 282, 4649, 314, 7042, 30]
