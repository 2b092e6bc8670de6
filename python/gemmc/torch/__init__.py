"""Layers on packed weights, and kernels as operators that `torch.compile` can trace."""

from ._layers import Embedding, Experts, Linear, quantize
from ._operator import operator
from ._weight import Weight

__all__ = ["Embedding", "Experts", "Linear", "Weight", "operator", "quantize"]
