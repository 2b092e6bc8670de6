import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from programs import assert_is_product, normal

import gemmc
from gemmc.torch import Embedding, Linear, Weight

HERE, INCLUDE = Path(__file__).parent, Path(os.environ.get("GEMMC_TOOLS", ""), "include")
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.skipif(not (INCLUDE / "cuda.h").exists(), reason="needs cuda.h, in GEMMC_TOOLS")
def test_streams_workspaces_and_captures_against_a_mock_driver(tmp_path):
    source, driver = HERE / "../../runtime/tests/runtime/mock_cuda.c", tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{driver.name}", f"-I{INCLUDE}"]
    subprocess.run(["cc", *flags, source, "-o", driver], check=True)
    subprocess.run([sys.executable, HERE / "mock_card.py", driver], check=True)


@on_a_gpu
def test_two_threads_on_two_streams_with_weights_that_are_still_being_copied():
    def work(rows):
        x, w = normal(rows, 4096), gemmc.format("q4_k").quantize(normal(64 * rows, 4096))
        pinned = torch.from_numpy(w.buffers["blocks"]).pin_memory()
        with torch.cuda.stream(torch.cuda.Stream()):
            layer, on_card = Linear(w).cuda(), torch.from_numpy(x).cuda()
            results = []
            for _ in range(50):
                layer.weight.blocks.zero_().copy_(pinned, non_blocking=True)
                results.append(layer(on_card))
            assert all(torch.equal(it, results[0]) for it in results)
            assert_is_product(results[0].cpu(), x, w.dequantize())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [1, 16]))


@on_a_gpu
def test_a_graph_is_replayed_on_new_inputs():
    w = gemmc.format("q4_k").quantize(normal(64, 4096))
    layer, x = Linear(w).cuda(), torch.zeros(16, 4096, dtype=torch.float16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    for values in normal(3, 16, 4096):
        x.copy_(torch.from_numpy(values))
        graph.replay()
        assert_is_product(y.cpu(), values, w.dequantize())


@on_a_gpu
def test_a_graph_fetches_no_weights_that_it_is_still_writing():
    program = gemmc.Program("""
    kernel linear(x: f16[M, K], const w: f16[N, K]) -> f16[M, N] { dot(x, w) }
    kernel negated(const w: f16[N, K]) -> f16[N, K] { -w }
    """)
    linear, negated = program.kernel("linear"), program.kernel("negated")
    x, source = (torch.from_numpy(normal(rows, 4096)).cuda() for rows in (1, 2048))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        w = source.clone()
        ys = [linear(x, w), linear(x, w), linear(x, w), -linear(x, negated(w))]
    for _ in range(20):
        source.normal_()
        graph.replay()
        assert all(torch.equal(it, linear(x, source)) for it in ys)


@on_a_gpu
@pytest.mark.parametrize("repack", [False, True])
def test_layers_and_their_gradients_on_the_card_match_decoded_ones(repack):
    def on_card(*shape):
        return torch.from_numpy(normal(*shape)).cuda()

    w, stack = (gemmc.format("q4_0").quantize(on_card(*it)) for it in [(96, 64), (3, 96, 64)])
    x, bias, dy = on_card(5, 64).requires_grad_(), on_card(96), on_card(5, 96)
    y, values = Linear(Weight(w, repack), bias)(x), w.dequantize().cpu()
    (dx,) = torch.autograd.grad(y, x, dy)
    assert_is_product(dx.cpu(), dy.cpu(), values.T)
    x, ids = x.detach(), torch.tensor([2, 0, 1, 1, 2], device="cuda")
    ones = torch.ones(5, 1)
    biased = torch.cat([x.cpu(), ones], 1), torch.cat([values, bias.cpu()[:, None]], 1)
    assert_is_product(y.detach().cpu(), *biased)
    torch.testing.assert_close(Embedding(w, torch.float32)(ids).cpu(), values[ids.cpu()])
    routed = Weight(stack, repack)(x, ids=ids[:, None]).cpu()
    for row, own, matrix in zip(routed, x.cpu(), stack.dequantize()[ids].cpu(), strict=True):
        assert_is_product(row[0], own, matrix)
