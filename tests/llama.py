"""Runs examples/llama on a tiny random model of each kind, and compares its tokens with those worked out here.

usage: python3 tests/llama.py PROGRAM DEVICE..
"""

import math
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, HIDDEN, HEADS, GROUPS, HEAD, LAYERS, BASE, EPS = 64, 96, 4, 2, 8, 2, 100.0, 1e-5
PIECES = [*"abcdefghijklmnopqrstuvwxyz", "Ġ", "th", "the", "Ġc", "at", "<|mark|>"]
MERGES = ["t h", "th e", "Ġ c", "a t"]
PROMPT, PROMPT_PIECES = "the cat<|mark|>sat", ["the", "Ġc", "at", "<|mark|>", "s", "at"]
COUNT = 8
# A choice between logits that are closer than this could go either way in f16.
MARGIN = 0.03


def matrix(rng, rows, columns, kind):
    """Gives GGUF's type, the dimensions, the bytes and the values. Each value is exact in f16."""
    codes = [[rng.randint(-100, 100) for _ in range(columns)] for _ in range(rows)]
    values = [[code / 256 for code in row] for row in codes]
    if kind == "f16":
        return (
            1,
            [columns, rows],
            b"".join(struct.pack(f"<{columns}e", *row) for row in values),
            values,
        )
    blocks = [
        struct.pack("<e32b", 1 / 256, *row[k : k + 32])
        for row in codes
        for k in range(0, columns, 32)
    ]
    return 8, [columns, rows], b"".join(blocks), values


def vector(rng, length):
    values = [rng.randint(32, 96) / 64 for _ in range(length)]
    return 0, [length], struct.pack(f"<{length}f", *values), values


def invent(architecture, rng):
    tensors = {
        "token_embd": matrix(rng, len(PIECES), WIDTH, "q8_0"),
        "output_norm": vector(rng, WIDTH),
    }
    if architecture == "llama":
        tensors["output"] = matrix(rng, len(PIECES), WIDTH, "f16")
        tensors["rope_freqs"] = vector(rng, HEAD // 2)
    for layer in range(LAYERS):
        own = {
            "attn_norm": vector(rng, WIDTH),
            "attn_q": matrix(rng, HEADS * HEAD, WIDTH, "q8_0"),
            "attn_k": matrix(rng, GROUPS * HEAD, WIDTH, "q8_0"),
            "attn_v": matrix(rng, GROUPS * HEAD, WIDTH, "f16"),
            "attn_output": matrix(rng, WIDTH, HEADS * HEAD, "q8_0"),
            "ffn_norm": vector(rng, WIDTH),
            "ffn_gate": matrix(rng, HIDDEN, WIDTH, "q8_0"),
            "ffn_up": matrix(rng, HIDDEN, WIDTH, "q8_0"),
            "ffn_down": matrix(rng, WIDTH, HIDDEN, "f16"),
        }
        if architecture == "qwen3":
            own |= {"attn_q_norm": vector(rng, HEAD), "attn_k_norm": vector(rng, HEAD)}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    return tensors


def encoded(value):
    """GGUF's number for a value's type, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [encoded(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(
            item for _, item in items
        )
    return (
        (6, struct.pack("<f", value))
        if isinstance(value, float)
        else (4, struct.pack("<I", value))
    )


def gguf(architecture, tensors):
    settings = {
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
        "attention.head_count_kv": GROUPS,
        "attention.key_length": HEAD,
        "attention.layer_norm_rms_epsilon": EPS,
        "rope.freq_base": BASE,
    }
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()} | {
        "general.architecture": architecture,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": PIECES,
        "tokenizer.ggml.token_type": [
            3 if piece.startswith("<") else 1 for piece in PIECES
        ],
        "tokenizer.ggml.merges": MERGES,
    }
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), b""
    for key, value in metadata.items():
        header += (
            encoded(key)[1] + struct.pack("<I", encoded(value)[0]) + encoded(value)[1]
        )
    for name, (kind, dims, stored, _) in tensors.items():
        header += encoded(f"{name}.weight")[1] + struct.pack(
            f"<I{len(dims)}QIQ", len(dims), *dims, kind, len(data)
        )
        data += stored + bytes(-len(stored) % 32)
    return header + bytes(-len(header) % 32) + data


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def times(weights, x):
    return [dot(row, x) for row in weights]


def add(a, b):
    return [x + y for x, y in zip(a, b, strict=True)]


def norm(x, gain):
    return [
        v * g / math.sqrt(dot(x, x) / len(x) + EPS)
        for v, g in zip(x, gain, strict=True)
    ]


def logits(architecture, w, caches, token, position):
    def heads(values, gain=None, turns=True):
        all_heads = [values[at : at + HEAD] for at in range(0, len(values), HEAD)]
        all_heads = [norm(head, gain) if gain else head for head in all_heads]
        for head in all_heads if turns else []:
            for pair in range(HEAD // 2):
                angle = (
                    position
                    * BASE ** (-2 * pair / HEAD)
                    / w.get("rope_freqs", [1] * HEAD)[pair]
                )
                i, j = (
                    (2 * pair, 2 * pair + 1)
                    if architecture == "llama"
                    else (pair, pair + HEAD // 2)
                )
                turned = complex(head[i], head[j]) * complex(
                    math.cos(angle), math.sin(angle)
                )
                head[i], head[j] = turned.real, turned.imag
        return all_heads

    x = w["token_embd"][token]
    for layer, cache in enumerate(caches):
        own = {
            name.split(".")[2]: value
            for name, value in w.items()
            if name.startswith(f"blk.{layer}.")
        }
        h, mixed = norm(x, own["attn_norm"]), []
        keys = heads(times(own["attn_k"], h), own.get("attn_k_norm"))
        cache.append((keys, heads(times(own["attn_v"], h), turns=False)))
        for number, query in enumerate(
            heads(times(own["attn_q"], h), own.get("attn_q_norm"))
        ):
            group = number * GROUPS // HEADS
            shares = [
                math.exp(dot(query, keys[group]) / math.sqrt(HEAD)) for keys, _ in cache
            ]
            mixed += [
                dot(shares, [values[group][d] for _, values in cache]) / sum(shares)
                for d in range(HEAD)
            ]
        x = add(x, times(own["attn_output"], mixed))
        h = norm(x, own["ffn_norm"])
        pairs = zip(times(own["ffn_gate"], h), times(own["ffn_up"], h), strict=True)
        x = add(
            x,
            times(
                own["ffn_down"],
                [gate / (1 + math.exp(-gate)) * up for gate, up in pairs],
            ),
        )
    return times(w.get("output", w["token_embd"]), norm(x, w["output_norm"]))


def continuation(architecture, tensors):
    """The text that follows the prompt; None if any choice is close, or the tokens hardly vary."""
    w, caches = (
        {name: tensor[3] for name, tensor in tensors.items()},
        [[] for _ in range(LAYERS)],
    )
    tokens = [PIECES.index(piece) for piece in PROMPT_PIECES]
    for position in range(len(tokens) + COUNT - 1):
        scores = logits(architecture, w, caches, tokens[position], position)
        if position + 1 == len(tokens):
            second, best = sorted(scores)[-2:]
            if best - second < MARGIN:
                return None
            tokens.append(scores.index(best))
    made = [PIECES[token] for token in tokens[-COUNT:]]
    return "".join(made).replace("Ġ", " ") if len(set(made)) > COUNT // 2 else None


def main():
    program, *devices = sys.argv[1:]
    for architecture in ["llama", "qwen3"]:
        rng, expected = random.Random(architecture), None
        while expected is None:
            tensors = invent(architecture, rng)
            expected = continuation(architecture, tensors)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            path.write_bytes(gguf(architecture, tensors))
            for device in devices:
                command = [
                    program,
                    path,
                    "--device",
                    device,
                    "--count",
                    str(COUNT),
                    PROMPT,
                ]
                found = subprocess.run(
                    command, check=True, stdout=subprocess.PIPE, text=True
                ).stdout
                assert found == expected + "\n", (
                    f"{architecture} on {device} gave {found!r}, not {expected!r}"
                )
                print(f"{architecture} on {device}: {expected!r}")


if __name__ == "__main__":
    main()
