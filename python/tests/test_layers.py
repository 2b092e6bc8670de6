"""Kernels with several results, stores, and shapes that name digits."""

import numpy as np
import pytest
import torch
from programs import normal

import gemmc
import gemmc.torch

PROGRAM = gemmc.Program("""
kernel peaks(x: f32[M, N]) -> (peak: f32[M, G], place: i32[M]) {
    split N = [G, J: 8];
    (amax(x, J), argmax(x, N))
}

kernel join(x: f32[M, G, J]) -> f32[M, N] {
    split N = [G, J: 8];
    x
}

kernel store(x: f32[M, K], slot: i32[M], mut cache: f32[L, K]) {
    cache[slot] = x;
}
""")
PEAKS, JOIN, STORE = map(PROGRAM.kernel, PROGRAM.kernels)
X, SLOT = normal(2, 20, dtype=np.float32), np.array([3, 0], np.int32)


def test_several_results_are_a_tuple():
    peak, place = PEAKS(X)
    assert np.array_equal(peak, np.maximum.reduceat(X, [0, 8, 16], axis=1))
    assert np.array_equal(place, X.argmax(1))


def test_a_size_that_no_argument_has_is_given_by_name():
    x = normal(2, 3, 8, dtype=np.float32)
    assert np.array_equal(JOIN(x, N=20), x.reshape(2, 24)[:, :20])
    with pytest.raises(TypeError, match="`N` is missing"):
        JOIN(x)
    with pytest.raises(ValueError, match="G is 3 in `x`, but must be 4"):
        JOIN(x, N=32)
    with pytest.raises(ValueError, match="`N` must be a size"):
        JOIN(x, N=-1)


def test_a_store_writes_only_its_rows_of_a_view():
    whole = np.ones((4, 30), np.float32)
    wanted = whole.copy()
    wanted[SLOT, 5:25] = X
    assert STORE(X, SLOT, whole[:, 5:25]) is None
    assert np.array_equal(whole, wanted)
    whole.flags.writeable = False
    with pytest.raises(ValueError, match="`cache` is `mut`, but cannot be written"):
        STORE(X, SLOT, whole[:, 5:25])


def test_each_is_an_operator():
    x, slot = torch.from_numpy(X), torch.from_numpy(SLOT)
    torch.library.opcheck(gemmc.torch.operator(PEAKS).op, (x,))
    torch.library.opcheck(gemmc.torch.operator(JOIN).op, (torch.ones(2, 3, 8), 20))
    torch.library.opcheck(gemmc.torch.operator(STORE).op, (x, slot, torch.ones(4, 20)))
