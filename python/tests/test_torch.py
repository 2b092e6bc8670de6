import copy
import io
import re

import pytest
import torch
from programs import PROGRAM, assert_is_product, normal
from torch import nn

import gemmc
from gemmc.torch import Embedding, Experts, Linear, Weight, operator, quantize

THREE_BIT = PROGRAM.format("three_bit")


def tensor(*shape, dtype=torch.float16):
    return torch.from_numpy(normal(*shape)).to(dtype)


W, STACK = THREE_BIT.quantize(tensor(24, 64)), THREE_BIT.quantize(tensor(3, 64, 64) / 8)
IDS = torch.tensor([[2, 0], [1, 2], [0, 1]])


def compiled(function):
    """It, and the list of the graphs that it has needed."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True), graphs


def test_tensors_in_give_tensors_out():
    y = PROGRAM.kernel("linear")(tensor(3, 64), W)
    assert isinstance(y, torch.Tensor) and isinstance(W.dequantize(), torch.Tensor)
    assert_is_product(y, tensor(3, 64), W.dequantize())


def test_a_bare_kernel_refuses_what_it_cannot_serve():
    with pytest.raises(ValueError, match="`x` requires a gradient"):
        PROGRAM.kernel("linear")(tensor(3, 64).requires_grad_(), W)
    with pytest.raises(ValueError, match="`x` is on meta"):
        PROGRAM.kernel("linear")(tensor(3, 64).to("meta"), W)
    with pytest.raises(TypeError, match="`x` must be a dense tensor"):
        PROGRAM.kernel("linear")(tensor(3, 64).to_sparse(), W)
    with pytest.raises(TypeError, match="`x` must be float16, not float64"):
        PROGRAM.kernel("linear")(tensor(3, 64).double(), W)
    with pytest.raises(ValueError, match="`x` is a negated view"):
        PROGRAM.kernel("linear")(torch._neg_view(tensor(3, 64)), W)


def test_any_kernel_is_an_operator_with_symbolic_rows():
    linear = operator(PROGRAM.kernel("linear"))
    flat = (tensor(3, 64), W._kind, W.shape, list(W.buffers.values()))
    torch.library.opcheck(linear.op, flat)
    function, graphs = compiled(lambda x: linear(x, W))
    for rows in (3, 17):
        assert_is_product(function(tensor(rows, 64)), tensor(rows, 64), W.dequantize())
    assert len(graphs) == 1


def test_the_layers_operators_pass_opcheck():
    def flat(w):
        return list(w.buffers.values()), w._kind, w.shape

    x, bias = tensor(2, 3, 64).requires_grad_(), tensor(24).requires_grad_()
    torch.library.opcheck(torch.ops.gemmc.linear, (x, *flat(W), bias, None, False))
    x = tensor(3, 64).requires_grad_()
    torch.library.opcheck(torch.ops.gemmc.linear, (x, *flat(STACK), None, IDS, False))
    torch.library.opcheck(torch.ops.gemmc.embedding, (IDS, *flat(W), torch.float16))


@pytest.mark.parametrize(
    ("dtype", "roundoff"),
    [(torch.float16, 2**-11), (torch.bfloat16, 2**-8), (torch.float32, 2**-24)],
)
def test_linear_works_in_the_type_of_its_input(dtype, roundoff):
    x = tensor(2, 64, 3, dtype=dtype).mT
    y = Linear(W).to(dtype)(x)
    assert y.dtype == dtype
    assert_is_product(y.float(), x.float(), W.dequantize(), roundoff)


def test_linear_follows_autocast():
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(Linear(W)(tensor(3, 64).float()), Linear(W)(tensor(3, 64)))


@pytest.mark.parametrize("repack", [False, True])
def test_the_input_and_the_bias_get_gradients(repack):
    layer = Linear(Weight(W, repack), tensor(24))
    x, dy = tensor(2, 3, 64).requires_grad_(), tensor(2, 3, 24)
    layer(x).mul_(2).backward(dy)
    assert_is_product(x.grad, 2 * dy, W.dequantize().T)
    torch.testing.assert_close(layer.bias.grad, 2 * dy.sum((0, 1)))


def test_layers_compile_to_one_graph_for_any_number_of_rows():
    model = nn.Sequential(Embedding(W, torch.float16), Linear(W, tensor(24)))
    function, graphs = compiled(model)
    for rows in (2, 5, 19):
        assert torch.equal(function(torch.arange(rows)), model(torch.arange(rows)))
    assert len(graphs) == 1


def test_an_embedding_decodes_its_rows_in_the_models_type():
    layer = Embedding(W).half()
    torch.testing.assert_close(layer(IDS), W.dequantize()[IDS].half())
    assert not layer(torch.tensor([-1, 24, 2**32])).any()


def test_experts_and_their_gradient_match_the_decoded_ones():
    def decoded(x, ids, weights):
        w = STACK.dequantize()[ids]
        up = torch.einsum("tk,tsnk->tsn", x, w)
        return torch.einsum("tsn,tskn,ts->tk", nn.functional.silu(up) * up, w, weights)

    outcomes = []
    for layer in (Experts(STACK, STACK, STACK), decoded):
        x = tensor(3, 64, dtype=torch.float32).requires_grad_()
        y = layer(x, IDS, tensor(3, 2, dtype=torch.float32))
        outcomes.append((y, torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("repack", [False, True])
def test_a_state_dict_has_the_declared_bytes_and_loads(repack):
    saved = Linear(Weight(W, repack), tensor(24))
    assert torch.equal(saved.state_dict()["weight.blocks"], W.buffers["blocks"])
    torch.save(saved.state_dict(), file := io.BytesIO())
    other = Linear(Weight(THREE_BIT.quantize(torch.ones(24, 64)), repack), torch.ones(24).half())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(other(tensor(3, 64)), saved(tensor(3, 64)))


def test_bytes_of_another_format_are_refused_even_at_the_same_length():
    q4_0, iq4_nl = (Linear(gemmc.format(it).quantize(tensor(4, 32))) for it in ("q4_0", "iq4_nl"))
    with pytest.raises(RuntimeError, match=re.escape("saved as [4, 32] q4_0, but is [4, 32] iq4")):
        iq4_nl.load_state_dict(q4_0.state_dict())


def test_a_layer_is_copied_pickled_and_moved():
    layer, x = Linear(W), tensor(3, 64)
    torch.save(layer, file := io.BytesIO())
    for other in copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert torch.equal(other(x), layer(x))
    assert layer.to("meta")(x.to("meta")).shape == (3, 24) and layer.weight.device.type == "meta"


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).half()


def test_one_call_quantizes_a_model():
    model = quantize(small_model(), THREE_BIT, keep=["2"])
    assert [type(it) for it in model] == [Linear, nn.ReLU, nn.Linear]
    wanted = THREE_BIT.quantize(small_model()[0].weight).dequantize()
    assert torch.equal(model[0].weight.packed.dequantize(), wanted)


def test_a_model_that_cannot_be_quantized_is_left_whole():
    model = small_model()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="`2`: cannot quantize"):
        quantize(model, "q4_0")
    with pytest.raises(ValueError, match="matches no linear layer"):
        quantize(model, "q4_0", keep=["head"])
    assert type(model[0]) is nn.Linear
