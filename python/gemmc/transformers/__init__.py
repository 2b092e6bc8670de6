"""Loads a GGUF, GPTQ or AWQ checkpoint into a model of transformers', with its weights packed."""

import glob
import os
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from . import _gguf, _safetensors

__all__ = ["from_pretrained"]


def from_pretrained(
    source: str | os.PathLike[str],
    gguf_file: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Any = "cpu",
    revision: str | None = None,
    **options: Any,
) -> Any:
    """A causal language model, ready to generate.

    `source` is a GGUF file, a folder, or the name of a model on the hub; `gguf_file` picks a file of
    the last two. `dtype` is that of the activations and of what is not quantized: by default the
    checkpoint's own, or `bfloat16` for GGUF. `options`, such as `attn_implementation`, go to
    `AutoModelForCausalLM.from_config`.
    """
    path = Path(source)
    if not path.exists():
        if not isinstance(source, str) or source.endswith(".gguf") or source.startswith((".", "/")):
            raise FileNotFoundError(f"there is no file or folder {path}")
        shards = re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(gguf_file or ""))
        wanted = [shards] if gguf_file else ["*.json", "*.safetensors"]
        path = Path(snapshot_download(source, revision=revision, allow_patterns=wanted))
    if gguf_file or not path.is_dir():
        model = _gguf.load(path / (gguf_file or ""), dtype or torch.bfloat16, options)
    else:
        model = _safetensors.load(path, dtype, options)
    return model.to(device).eval()
