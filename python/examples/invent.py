"""Invents a format, quantizes SmolLM2 or the model that is named, and compares it with q4_k."""

import sys
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemmc.torch

# It has q4_k's 4.5 bits a weight. Weights are nearly normal, so its levels crowd round zero.
program = gemmc.Program("""
table bell[16]: i8 = [-127, -96, -75, -58, -44, -31, -19, -9, 1, 12, 23, 36, 50, 66, 85, 111];

format bell4 {
    split k = [b, g: 4, j: 16];
    blocks[n, b] { d: f16, scale[g]: i4, q[g, j]: u4 }
    value = d * scale * bell[q];
}
""")

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
text = AutoTokenizer.from_pretrained(name)(topics["execmodel"], return_tensors="pt")
tokens = text.input_ids[:, :256].to(device)
torch.set_grad_enabled(False)

for format in program.format("q4_k"), program.format("bell4"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    gemmc.torch.quantize(model, format).to(device)
    perplexity = model(tokens, labels=tokens).loss.exp().item()
    # The first run loads the variants that serve one row.
    for count in 2, 8:
        started = time.perf_counter()
        model.generate(tokens[:, :1], min_new_tokens=count, max_new_tokens=count).tolist()
        speed = count / (time.perf_counter() - started)
    print(f"{format.name}: perplexity {perplexity:.2f}, {speed:.1f} tokens a second")
