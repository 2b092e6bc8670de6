"""Formats, and tensors that are stored in one."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ._arrays import Array, adopt

if TYPE_CHECKING:
    from ._core import _Layout
    from ._kernel import Kernel
    from ._program import Program

# A graph of torch's can hold only text, so there a format goes by its key.
_formats: dict[str, Format] = {}
_NOTHING = np.empty(0)


class Format:
    """How a matrix is stored. `Program.format` and `gemmc.format` give one."""

    def __init__(self, program: Program, spec: str) -> None:
        self._core = program._core.format(spec)
        self._spec = spec
        self.program = program
        self.name = self._core.name
        self.buffers = tuple(self._core.buffers)
        self._key = f"{self.name}@{self._core.fingerprint:016x}"
        _formats.setdefault(self._key, self)

    def quantize(self, weights: Array, importance: Array | None = None) -> Packed:
        """The nearest that it holds to `weights`, which are `[..., N, K]`, in the same library and
        on the same device. `importance` says how much each of the K columns' squared error counts.
        """
        weights, library = adopt("weights", weights)
        floats = library.host_floats(weights)
        if importance is not None:
            importance = adopt("importance", importance)[0].reshape(-1).tolist()
        buffers, error = self._core.quantize(floats, importance)
        packed = Packed(self, weights.shape, _arrays_like(buffers, weights))
        packed.error = error
        return packed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self._core.fingerprint == other._core.fingerprint

    def __hash__(self) -> int:
        return self._core.fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        return Format, (self.program, self._spec)

    def __repr__(self) -> str:
        return f"<gemmc.Format {self.name}>"


class Packed:
    """A tensor of `shape`, which is `[..., N, K]`, in a format.

    `buffers` are the format's, by name or in order: arrays or tensors of any type and shape that
    hold its bytes. They are kept by name as flat `uint8`, and contiguous ones are not copied.
    """

    #: `|decoded - weights| / |weights|`, if `Format.quantize` made it.
    error: float | None = None
    #: The name and version of its layout, if `Kernel.repack` made it.
    layout: _Layout | None = None
    _repacker: tuple[Kernel, int] | None = None

    def __init__(
        self, format: Format, shape: Sequence[int], buffers: Mapping[str, Array] | Sequence[Array]
    ) -> None:
        self.format = format
        self.shape = tuple(map(operator.index, shape))
        if min(self.shape, default=0) < 0:
            raise ValueError(f"the shape {self.shape} has a negative size")
        if not isinstance(buffers, Mapping | Sequence):
            raise TypeError("`buffers` must be a list or a dict of arrays")
        if not isinstance(buffers, Mapping) and len(buffers) == len(format.buffers):
            buffers = dict(zip(format.buffers, buffers, strict=True))
        if not isinstance(buffers, Mapping) or set(buffers) != set(format.buffers):
            raise ValueError(f"{format.name} has the buffers {', '.join(format.buffers)}")
        self.buffers: dict[str, Array] = {}
        for name, wanted in zip(format.buffers, format._core.lengths(self.shape), strict=True):
            array, library = adopt(name, buffers[name])
            self.buffers[name] = flat = library.as_bytes(array)
            if len(flat) != wanted:
                raise ValueError(
                    f"{format.name} {list(self.shape)} needs {wanted} bytes in `{name}`, "
                    f"not {len(flat)}"
                )

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.buffers.values()))

    def dequantize(self) -> Array:
        """Its values as `float32`, decoded exactly on the host, and put where its buffers are."""
        host = self.declared()._on_host()
        values = np.empty(self.shape, np.float32)
        self.format._core.dequantize(list(host.buffers.values()), values)
        first, library = adopt("buffers", self._first)
        return library.like(values, first)

    def declared(self) -> Packed:
        """Itself in the format's own bytes, which undoes `Kernel.repack`."""
        if self._repacker is None:
            return self
        (kernel, param), host = self._repacker, self._on_host()
        buffers = kernel._core.unpack(param, host)
        return Packed(self.format, self.shape, _arrays_like(buffers, self._first))

    def to(self, device: Any) -> Packed:
        """The same, with torch's tensors on `device` for buffers."""
        import torch

        return self._with({k: torch.as_tensor(v, device=device) for k, v in self.buffers.items()})

    def __repr__(self) -> str:
        kind = "repacked " if self.layout else ""
        return f"<gemmc.Packed {kind}{self.format.name}{list(self.shape)}>"

    @property
    def _kind(self) -> str:
        """Its format and layout, as text."""
        key, layout = self.format._key, self.layout
        return key if layout is None else f"{key};{layout[0]};{layout[1]}"

    @staticmethod
    def _of_kind(kind: str, shape: Sequence[int], buffers: Sequence[Array]) -> Packed:
        """Enough of one for a launch, which checks it."""
        packed = Packed.__new__(Packed)
        packed.format, packed.layout = _parse(kind)
        packed.shape, packed.buffers = tuple(shape), {str(k): v for k, v in enumerate(buffers)}
        return packed

    @property
    def _first(self) -> Array:
        return next(iter(self.buffers.values()), _NOTHING)

    def _with(self, buffers: dict[str, Array]) -> Packed:
        other = Packed.__new__(Packed)
        other.__dict__.update(self.__dict__, buffers=buffers)
        return other

    def _on_host(self) -> Packed:
        return self._with({k: adopt(k, v)[1].to_host(v) for k, v in self.buffers.items()})

    def _parts(self) -> tuple[object, tuple[int, ...], _Layout | None, Iterable[Array]]:
        """What a kernel reads of it."""
        return self.format._core, self.shape, self.layout, self.buffers.values()


@cache
def _parse(kind: str) -> tuple[Format, _Layout | None]:
    key, *layout = kind.split(";")
    return _formats[key], (layout[0], int(layout[1])) if layout else None


def _arrays_like(buffers: list[bytearray], other: Array) -> list[Array]:
    other, library = adopt("buffers", other)
    return [library.like(np.frombuffer(buffer, np.uint8), other) for buffer in buffers]
