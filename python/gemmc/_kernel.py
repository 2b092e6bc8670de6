"""Calling a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._format import Packed, _arrays_like

if TYPE_CHECKING:
    from ._core import _Kind
    from ._program import Bundle, Program


class Param(NamedTuple):
    name: str
    #: Its elements' type as numpy and torch call it, or its format.
    type: str
    dims: list[str]
    kind: _Kind
    is_mut: bool


class Result(NamedTuple):
    name: str
    type: str
    dims: list[str]


class Kernel:
    """One instance of a kernel. `Program.kernel` and `Bundle.kernel` give one."""

    def __init__(self, source: Program | Bundle, spec: str) -> None:
        self._core: _core.Kernel = source._core.kernel(spec)
        self._origin = source, spec
        self.name = self._core.name
        self.params = tuple(Param(*param) for param in self._core.params())
        self.results = tuple(Result(*result) for result in self._core.results())

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        """Launches it. It gives its result, a tuple of several, or None if it has none.

        They are tensors if any argument is one. On a card it does not wait for them.
        """
        if named or len(args) != len(self.params):
            args = self._bind(args, named)
        return self._core.call(args, False)

    def repack(self, param: str, weights: Packed) -> Packed:
        """`weights` in the order that the `repacked` parameter called `param` takes."""
        kinds = {it.name: it.kind for it in self.params}
        if kinds.get(param) != "repacked":
            raise ValueError(f"`{self.name}` has no repacked parameter `{param}`")
        if not isinstance(weights, Packed):
            raise TypeError(f"`{param}` must be a Packed, not {type(weights).__name__}")
        index, host = list(kinds).index(param), weights.declared()._on_host()
        layout, names = self._core.layout(index)
        buffers = _arrays_like(self._core.repack(index, host), weights._first)
        repacked = weights._with(dict(zip(names, buffers, strict=True)))
        repacked.layout, repacked._repacker = layout, (self, index)
        return repacked

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, self._origin

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    def __repr__(self) -> str:
        params = ", ".join(param.name for param in self.params)
        return f"<gemmc.Kernel {self.name}({params})>"

    def _bind(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = [param.name for param in self.params]
        rest = names[len(args) :]
        if len(args) > len(names):
            problem = f"got {len(args)} arguments"
        elif stray := [name for name in named if name not in rest]:
            problem = f"got `{stray[0]}`" + (" twice" if stray[0] in names else "")
        elif missing := [name for name in rest if name not in named]:
            problem = f"`{missing[0]}` is missing"
        else:
            return (*args, *(named[name] for name in rest))
        raise TypeError(f"`{self.name}` takes {', '.join(names)}, but {problem}")
