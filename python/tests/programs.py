"""Kernels that several tests share, so that each is compiled once."""

import numpy as np

import gemmc

TEXT = """
format three_bit {
    split k = [b, h: 2, j: 32];
    blocks[n, b] { d: f16, low: f16, hi[j, h]: u1, lo[h, j]: u2 }
    value = d * (hi << 2 | lo) + low;
}

kernel linear(x: f16[M, K], const w: three_bit[N, K]) -> f32[M, N] { dot(x, w) }

kernel scaled(x: f16[M, K], const w: repacked awq<32>[N, K], by: f32) -> f32[M, N] {
    dot(x, w) * by
}
"""
PROGRAM = gemmc.Program(TEXT)


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_is_product(y, x, w, roundoff=2**-11):
    """Within the manual's promise: four roundings of each weight, and one of the result."""
    y, x, w = (np.asarray(it, np.float64) for it in (y, x, w))
    assert y.shape == (*x.shape[:-1], len(w))
    bound = (5 * roundoff + (50 + 2 * x.shape[-1]) * 2**-24) * (abs(x) @ abs(w).T)
    assert (abs(y - x @ w.T) <= bound).all()
