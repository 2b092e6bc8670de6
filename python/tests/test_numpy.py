import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from programs import PROGRAM, TEXT, assert_is_product, normal
from safetensors.numpy import load_file

import gemmc

ROOT = Path(__file__).parents[2]
LINEAR, SCALED = PROGRAM.kernel("linear"), PROGRAM.kernel("scaled")
X, W = normal(3, 128), PROGRAM.format("three_bit").quantize(normal(24, 128))


def gemmc_program(*args):
    command = [sys.executable, "-m", "gemmc", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_manuals_first_lines_run_without_torch():
    page = (ROOT / "docs/python.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    code += "import sys; assert y.shape == (4, 64) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_quantizing_gives_the_declared_bytes_and_their_error():
    weights, values = normal(24, 128).astype(np.float32), W.dequantize()
    assert (W.shape, list(W.buffers), W.nbytes) == ((24, 128), ["blocks"], 24 * 2 * 28)
    error = np.linalg.norm(values - weights) / np.linalg.norm(weights)
    assert W.error == pytest.approx(error, rel=1e-3) and error < 0.2


def test_a_stack_is_quantized_a_matrix_at_a_time():
    stack, format = normal(3, 8, 64), gemmc.format("awq<32>")
    each = [format.quantize(matrix).dequantize() for matrix in stack]
    assert np.array_equal(format.quantize(stack).dequantize(), each)


def test_an_important_column_comes_nearer():
    weights, importance = normal(64, 32), np.r_[1000, np.ones(31)]
    plain, weighted = (gemmc.format("q4_0").quantize(weights, it) for it in (None, importance))
    errors = [np.linalg.norm((it.dequantize() - weights)[:, 0]) for it in (plain, weighted)]
    assert errors[1] < errors[0] / 2


def test_another_librarys_bytes_are_decoded_and_not_copied():
    file = load_file(ROOT / "tests/vectors/q4_k.safetensors")
    wanted, (blocks,) = file.pop("dequant"), file.values()
    packed = gemmc.Packed(gemmc.format("q4_k"), wanted.shape, [blocks])
    assert np.shares_memory(packed.buffers["blocks"], blocks)
    np.testing.assert_array_equal(packed.dequantize(), wanted)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "x",
    [X, X[:0], X[1:2], normal(6, 200)[::2, 3:131], np.broadcast_to(X[0], (5, 128))],
    ids=["plain", "empty", "one row", "strided", "broadcast"],
)
def test_sizes_and_strides_come_from_the_arguments(x):
    assert_is_product(LINEAR(x, W), x, W.dequantize())


def test_arguments_may_be_named_or_come_by_dlpack():
    assert np.array_equal(LINEAR(w=W, x=Foreign(X)), LINEAR(X, W))


def test_threads_share_a_kernel():
    inputs = [normal(rows, 128) for rows in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(lambda x: LINEAR(x, W), inputs), strict=True):
            assert_is_product(y, x, W.dequantize())


def test_repacking_is_required_and_loses_nothing():
    w = gemmc.format("awq<32>").quantize(normal(24, 128))
    with pytest.raises(TypeError, match="`w` is `repacked`"):
        SCALED(X, w, 2)
    repacked = SCALED.repack("w", w)
    assert_is_product(SCALED(X, repacked, 2), X, 2 * w.dequantize())
    for name, buffer in repacked.declared().buffers.items():
        assert np.array_equal(buffer, w.buffers[name])


def test_formats_are_equal_by_their_declarations():
    renamed = gemmc.Program("\n\n" + TEXT.replace("three_bit", "other")).format("other")
    assert np.array_equal(LINEAR(X, gemmc.Packed(renamed, W.shape, W.buffers)), LINEAR(X, W))
    changed = gemmc.Program(TEXT.replace("+ low", "- low")).format("three_bit")
    with pytest.raises(TypeError, match="not another format of that name"):
        LINEAR(X, gemmc.Packed(changed, W.shape, W.buffers))


def test_kernels_and_weights_can_be_pickled():
    kernel, w = pickle.loads(pickle.dumps((LINEAR, W)))
    assert np.array_equal(kernel(X, w), LINEAR(X, W))


Q4_0, AWQ = gemmc.format("q4_0"), gemmc.format("awq<32>")
MISTAKES = {
    "`x` must be float16, not float32": (TypeError, lambda: LINEAR(X.astype("f4"), W)),
    "`x` must be float16, not >f2": (TypeError, lambda: LINEAR(X.astype(">f2"), W)),
    "`x` must be an array or a tensor, not list": (TypeError, lambda: LINEAR([1], W)),
    "`x` must be [M, K], but is [128]": (ValueError, lambda: LINEAR(X[0], W)),
    "K is 64 in `x`, but 128 in `w`": (ValueError, lambda: LINEAR(X[:, :64], W)),
    "`x` has the strides [1, 3]": (ValueError, lambda: LINEAR(np.asfortranarray(X), W)),
    "`x` has the strides [-128, 1]": (ValueError, lambda: LINEAR(X[::-1], W)),
    "`w` must be a Packed of three_bit, not ndarray": (TypeError, lambda: LINEAR(X, X)),
    "`w` must be three_bit, not q4_0": (TypeError, lambda: LINEAR(X, Q4_0.quantize(X))),
    "`by` must be a number, not str": (
        TypeError,
        lambda: SCALED(X, AWQ.quantize(normal(8, 128)), "2"),
    ),
    "`w` is missing": (TypeError, lambda: LINEAR(X)),
    "got `x` twice": (TypeError, lambda: LINEAR(X, W, x=X)),
    "no repacked parameter `w`": (ValueError, lambda: LINEAR.repack("w", W)),
    "needs 18 bytes in `blocks`, not 768": (ValueError, lambda: gemmc.Packed(Q4_0, (1, 32), [X])),
    "q4_0 has the buffers blocks": (ValueError, lambda: gemmc.Packed(Q4_0, (1, 32), {"a": X})),
    "a format holds matrices": (ValueError, lambda: Q4_0.quantize(X[0])),
    "cannot quantize `weights`": (ValueError, lambda: Q4_0.quantize(X * np.nan)),
    "importance": (ValueError, lambda: Q4_0.quantize(X, np.ones(5))),
    "did you mean `linear`": (gemmc.Error, lambda: PROGRAM.kernel("linaer")),
    "unknown device `tpu`": (gemmc.Error, lambda: gemmc.set_device("tpu")),
    "absent.bundle": (gemmc.Error, lambda: gemmc.load("absent.bundle")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    kind, mistake = MISTAKES[message]
    with pytest.raises(kind, match=re.escape(message)):
        mistake()


def test_a_language_error_reads_as_in_the_terminal(tmp_path):
    (path := tmp_path / "wrong.gemm").write_text(TEXT.replace("+ low", "+ lwo"))
    with pytest.raises(gemmc.Error) as raised:
        gemmc.Program.open(path)
    checked = gemmc_program("check", path)
    assert (checked.returncode, checked.stderr.strip()) == (1, str(raised.value).strip())


def test_the_program_in_the_package_builds_a_bundle_that_loads(tmp_path):
    (path := tmp_path / "own.gemm").write_text(TEXT)
    arch = re.search(r"sim:(\w+)", gemmc.get_device())
    target = ["--target", arch[1]] if arch else []
    built = gemmc_program("build", path, "--kernel", "linear", *target, "--out", tmp_path)
    assert built.returncode == 0, built.stderr
    bundle = gemmc.load(tmp_path / "own.bundle")
    assert bundle.kernels == ["linear"]
    assert np.array_equal(bundle.kernel("linear")(X, W), LINEAR(X, W))
