"""Calls on a card, against the runtime's mock driver. It needs a process of its own."""

import ctypes
import sys
from typing import NamedTuple

import pytest

import gemmc

driver = ctypes.CDLL(sys.argv[1])
driver.mock_take_calls.restype = ctypes.c_char_p


class Tensor(NamedTuple):
    """The mock runs nothing, so any address will do."""

    address: int
    dtype: str
    shape: list
    card: int = 0


class Library:
    """It stands for `gemmc._tensors`, which needs a torch that was built for CUDA."""

    def __init__(self):
        self.stream, self.workspaces, self.result = 2, [], 3 << 30

    def describe(self, name, tensor):
        return tensor.address, tensor.dtype, tensor.shape, [tensor.shape[1], 1], tensor.card, True

    def empty(self, shape, dtype, card):
        return Tensor(self.result, dtype, shape, card), self.result

    def current_stream(self, card):
        return self.stream

    def was_written(self, tensor):
        pass

    def workspace(self, size, zeroed, card):
        self.workspaces.append((size, zeroed))
        driver.mock_add_node()
        return None, 4 << 30


library = gemmc._arrays._libraries[Tensor] = Library()
kernel = gemmc.Program("""
kernel product(x: f16[M, K], const w: f16[N, K]) -> f32[M, N] { dot(x, w) }
schedule product { all { tile = [64, 64, 64]; stages = 2; unit = fma; split_k = 4; } }
""").kernel("product")
x, w = Tensor(1 << 30, "float16", [2, 512]), Tensor(2 << 30, "float16", [8, 512])


def calls(stream):
    library.stream = stream
    driver.mock_take_calls()
    assert kernel(x, w) == (3 << 30, "float32", (2, 8), 0)
    return driver.mock_take_calls().decode().splitlines()


# Each stream gets a workspace once. After that a call only launches, and never fetches early.
calls(2)
assert calls(4).count("allocate") == 1
for stream in 2, 4:
    first, *others = calls(stream)
    assert all(it.startswith("launch") and f" on {stream}" in it for it in [first, *others])
    assert "overlap 1" not in first
assert not library.workspaces

# A graph's workspace comes from the graph's own pool.
driver.mock_capture(6)
captured = calls(6)
assert captured and all(it.startswith("launch") and " captured" in it for it in captured)
((size, zeroed),) = library.workspaces
assert size > zeroed > 0

program = gemmc.Program("""
kernel product(x: f16[M, K], const w: f16[N, K]) -> f16[M, N] { dot(x, w) }
kernel doubled(x: f16[M, K]) -> f16[M, K] { 2 * x }
kernel stored(const x: f16[M, K], mut w: f16[N, K]) { w[index(M)] = x; }
""")


def starts_early(name, *args):
    library.result += 1 << 20
    driver.mock_take_calls()
    program.kernel(name)(*args)
    launches = driver.mock_take_calls().decode().splitlines()
    return "overlap 1" in next(it for it in launches if it.startswith("launch"))


# In a graph, a launch may start during one of gemmc's own that has not written its weights.
driver.mock_add_node()
assert [starts_early("product", x, w) for _ in range(3)] == [False, True, True]
assert not starts_early("product", x, w._replace(address=library.result - (1 << 20)))
assert starts_early("stored", x, w)
assert not starts_early("product", x, w)

# Any other node may be copying them, and a launch that did not wait for it does not hide it.
for between in [], [("doubled", x)]:
    driver.mock_add_node()
    assert all(starts_early(*it) for it in between)
    assert [starts_early("product", x, w) for _ in range(2)] == [False, True]

with pytest.raises(ValueError, match="`w` is on cuda:1, but `x` is on cuda:0"):
    kernel(x, w._replace(card=1))
