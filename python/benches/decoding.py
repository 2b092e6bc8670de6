"""Two ways to generate with a compiled model and a static cache. Each gives a function that makes so
many tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import Cache, StaticCache

CACHE_LENGTH = 256


def whole(model: Any, prompt: Any) -> Callable[[int], Any]:
    """`generate` compiles all layers into one CUDA graph, which takes minutes."""
    # Given a cache of the caller's, it would wait for each step before it starts the next.
    options = {"do_sample": False, "cache_implementation": "static", "max_cache_len": CACHE_LENGTH}
    return lambda count: model.generate(prompt, max_new_tokens=count, **options)


def by_layers(model: Any, prompt: Any) -> Callable[[int], Any]:
    """The layers share their compiled code, and a step through all of them is one CUDA graph."""
    cache = StaticCache(model.config, max_cache_len=CACHE_LENGTH)
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    compiled = torch.compile(type(model.model.layers[0]).forward, fullgraph=True)

    def forward(layer: Any, own: Any, *args: Any, **named: Any) -> Any:
        return compiled(layer, *args, **named | {"past_key_values": own})

    for layer, own in zip(model.model.layers, cache.layers, strict=True):
        # A layer that knew its number would be compiled by itself.
        layer.self_attn.layer_idx = 0
        layer.forward = partial(forward, layer, Cache(layers=[own]))
    places = torch.arange(CACHE_LENGTH, device=prompt.device).view(1, 1, 1, -1)

    def step() -> None:
        mask = places <= cache.get_seq_length()
        token.copy_(model(token, attention_mask=mask, past_key_values=cache).logits.argmax(-1))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def generate(count: int) -> None:
        cache.reset()
        for _ in range(count):
            graph.replay()
            token.item()

    return generate
