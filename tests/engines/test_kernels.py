"""Each kernel against the same mathematics in float64. Bits that agree between processors can still be wrong."""

from contextlib import closing

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize
from scipy.special import expit, softmax

from tests.engines.graphs import Graph, call

FLOATS = ("F32", "F16", "BF16")
QUANTS = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")
EPSILON = float(np.finfo(np.float32).eps)


@pytest.fixture
def graph():
    with closing(Graph()) as opened:
        yield opened


@pytest.fixture
def random():
    return np.random.default_rng(0)


def normal(random, *shape, scale=1):
    return (scale * random.standard_normal(shape)).astype(np.float32)


def stored_weights(random, kind, shape):
    """Quantised blocks are random bytes, or mostly the extreme ones, so that no field goes untried."""
    if kind.name in FLOATS:
        return quantize(normal(random, *shape), kind).view(np.uint8)
    weights, size = GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // weights
    blocks = random.integers(0, 256, (20 * count, size), np.uint8)
    for start, byte in enumerate((0x00, 0xFF, 0x80, 0x7F)):
        blocks[start::8][random.random(blocks[start::8].shape) < 0.9] = byte
    with np.errstate(all="ignore"):
        usable = blocks[abs(dequantize(blocks, kind)).max(axis=1) < 1e9]
    return usable[:count].reshape(*shape[:-1], -1)


def as_multiplied(inputs, kind):
    """Quantised weights meet inputs that are rounded to 255 steps, in blocks of the weights' own size."""
    if kind.name in FLOATS:
        return inputs.astype(np.float64)
    blocks = inputs.reshape(-1, GGML_QUANT_SIZES[kind][0])
    largest = np.maximum(abs(blocks).max(axis=1, keepdims=True), np.float32(1e-30))
    return (np.rint(blocks * (127 / largest)) * largest.astype(np.float64) / 127).reshape(inputs.shape)


def assert_product(result, weights, inputs):
    error = abs(result - inputs @ weights.T)
    assert (error <= 4 * EPSILON * (abs(inputs) @ abs(weights).T)).all()


@pytest.mark.parametrize("name", [*FLOATS, *QUANTS])
def test_a_product(graph, random, name):
    kind = GGMLQuantizationType[name]
    width = {1: 277, 32: 352, 256: 512}[GGML_QUANT_SIZES[kind][0]]  # The last step is short, where it can be.
    stored = stored_weights(random, kind, (75, width))
    inputs = normal(random, 200, width)
    inputs[:4] = np.array([0, 1, -1, 1e4])[:, None]  # Equal inputs make the largest sums.
    results = [
        graph.result(graph.node("mul_mat", graph.tensor(stored, kind), inputs[:count]), (count, 75), 1 + count % 2)
        for count in (200, *range(1, 14))
    ]
    assert_product(results[0], dequantize(stored, kind).astype(np.float64), as_multiplied(inputs, kind))
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0][: len(result)])


@pytest.mark.parametrize("name", ["F16", "Q4_K", "Q5_K", "Q6_K"])
def test_a_lone_token_takes_a_wide_row_in_stretches(graph, random, name):
    kind = GGMLQuantizationType[name]
    weights = graph.tensor(stored_weights(random, kind, (19, 35 * 256)), kind)
    inputs = normal(random, 17, 35 * 256)
    alone, among = (graph.result(graph.node("mul_mat", weights, inputs[:count]), (count, 19), 2) for count in (1, 17))
    np.testing.assert_array_equal(alone, among[:1])


@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("inputs_each", [1, 2])
def test_a_product_of_experts(graph, random, name, inputs_each):
    kind = GGMLQuantizationType[name]
    stored = stored_weights(random, kind, (5, 40, 256))
    inputs = normal(random, 30, inputs_each, 256)
    choices = np.array([random.permutation(4)[:2] for _ in inputs], np.int32)
    choices[3, 1] = -1
    result = graph.result(graph.node("mul_mat_id", graph.tensor(stored, kind), inputs, choices), (30, 2, 40), 2)
    experts = np.concatenate([dequantize(stored, kind), np.zeros((1, 40, 256))])
    for (token, choice), expert in np.ndenumerate(choices):
        assert_product(result[token, choice], experts[expert], as_multiplied(inputs[token, choice % inputs_each], kind))


def test_matrices_that_several_heads_share_and_inputs_in_float16(graph, random):
    weights, inputs = normal(random, 2, 9, 20), normal(random, 3, 6, 5, 20).astype(np.float16)
    result = graph.result(graph.node("mul_mat", weights, inputs), (3, 6, 5, 9), 2)
    for index in np.ndindex(3, 6):
        assert_product(result[index], weights[index[1] // 3].astype(np.float64), inputs[index].astype(np.float64))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K"])
def test_rounding_the_inputs_does_not_hide_a_nan(graph, random, name):
    kind = GGMLQuantizationType[name]
    inputs = normal(random, 2, 256)
    inputs[0, 77] = np.nan
    result = graph.result(
        graph.node("mul_mat", graph.tensor(stored_weights(random, kind, (3, 256)), kind), inputs), (2, 3)
    )
    assert np.isnan(result).tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize("extra", ["causal", "window", "no mask", "softcap", "alibi", "sinks"])
@pytest.mark.parametrize(("key_width", "value_width"), [(64, 64), (20, 20), (192, 72)])
def test_attention(graph, random, key_width, value_width, extra):
    heads, tokens, length = 6, 70, 203
    queries = normal(random, heads, tokens, key_width, scale=3)
    keys, values = (normal(random, 2, length, width).astype(np.float16) for width in (key_width, value_width))
    distances = np.arange(length - tokens, length)[:, None] - np.arange(length)
    seen = (distances >= 0) & (distances < (50 if extra == "window" else length)) | (extra == "no mask")
    mask = np.where(seen, -distances if extra == "alibi" else 0, -np.inf).astype(np.float16)
    scale, softcap, sinks = key_width**-0.5, 5.0 * (extra == "softcap"), normal(random, heads, scale=5)
    given = queries, keys, values, None if extra == "no mask" else mask, scale, 8.0 * (extra == "alibi"), softcap
    node = graph.node("flash_attn_ext", *given)
    if extra == "sinks":
        call("flash_attn_ext_add_sinks", node, graph.tensor(sinks))

    keys, values = (np.repeat(each, 3, axis=0).astype(np.float64) for each in (keys, values))
    scores = scale * queries.astype(np.float64) @ keys.transpose(0, 2, 1)
    slopes = 2.0 ** -np.array([2, 4, 6, 8, 1, 3])
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + slopes[:, None, None] * mask
    last = np.broadcast_to((sinks if extra == "sinks" else np.full(heads, -np.inf))[:, None, None], (heads, tokens, 1))
    expected = softmax(np.concatenate([scores, last], axis=2), axis=2)[..., :-1] @ values
    np.testing.assert_allclose(graph.result(node, (tokens, heads, value_width), 2), expected.swapaxes(0, 1), atol=2e-5)


def gelu(x):
    return x * expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


@pytest.mark.parametrize(
    ("operation", "arguments", "reference", "units"),
    [
        ("silu", (), lambda x: x * expit(x), 4),
        ("gelu", (), gelu, 100),  # Its exponent is rounded, and may be as large as 80.
        ("tanh", (), np.tanh, 0.501),
        ("sigmoid", (), expit, 2),
        ("exp", (), np.exp, 0.501),
        ("sin", (), np.sin, 0.501),
        ("cos", (), np.cos, 0.501),
        ("soft_max", (), lambda x: softmax(x, axis=1), 40),  # Likewise.
        ("rms_norm", (1e-5,), lambda x: x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5), 4),
    ],
)
def test_a_function_is_within_some_units_of_the_last_place(graph, random, operation, arguments, reference, units):
    values = normal(random, 6, 1003) * np.float32([1e-6, 0.01, 0.5, 2, 8, 16])[:, None]
    result = graph.result(graph.node(operation, values, *arguments), values.shape)
    np.testing.assert_allclose(result, reference(values.astype(np.float64)), rtol=units * EPSILON, atol=1e-30)


def test_logarithms_and_large_angles(graph, random):
    values = np.exp(random.uniform(-80, 17, 5000)).astype(np.float32)
    for name in ("log", "sin", "cos"):
        result = graph.result(graph.node(name, values), values.shape)
        np.testing.assert_allclose(result, getattr(np, name)(values.astype(np.float64)), rtol=0.51 * EPSILON)


@pytest.mark.parametrize(("operation", "reference"), [("swiglu_split", lambda x: x * expit(x)), ("geglu_split", gelu)])
def test_a_gated_activation(graph, random, operation, reference):
    values, gates = normal(random, 2, 3, 45, scale=2)
    values[0, :4] = 1e4, -1e4, 200, -200
    result = graph.result(graph.node(operation, values, gates), values.shape)
    np.testing.assert_allclose(result, reference(values.astype(np.float64)) * gates, rtol=4 * EPSILON, atol=1e-6)


def test_rope(graph, random):
    values, positions = normal(random, 4, 2, 64), np.array([0, 1, 17, 300], np.int32)
    node = graph.node("rope_ext", values, positions, None, 64, 0, 8192, 1e5, 1.0, 0.0, 1.0, 32.0, 1.0)
    turns = np.exp(1j * positions[:, None, None] * 1e5 ** (-np.arange(32) / 32))
    expected = (values.astype(np.float64).view(np.complex128) * turns).view(np.float64)
    np.testing.assert_allclose(graph.result(node, values.shape), expected, atol=1e-4)  # Angles are float32.
