"""Programs that together reach every GPU schedule. As a script, it runs those named on the default device."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tinsmith import Context, Tensor, Variable, _core


@dataclass
class Case:
    function: Callable
    shapes: tuple
    dtype: str = "float32"
    tf32: bool = False
    tensor_cores: bool = False  # of interest only on CUDA

    def run(self, device, dtype=None):
        """The results as arrays. With a `dtype`, computes in that from the same rounded inputs."""
        generator = np.random.default_rng(0)
        arrays = [generator.standard_normal(shape, dtype=np.float32) for shape in self.shapes]
        inputs = [Tensor(x, device=device).cast(self.dtype).cast(dtype or self.dtype).contiguous() for x in arrays]
        Tensor.realize(*inputs)
        with Context(ALLOW_TF32=int(self.tf32)):
            results = self.function(*inputs)
            results = [x.contiguous() for x in (results if isinstance(results, (tuple, list)) else [results])]
            Tensor.realize(*results)
        return [x.float().numpy() for x in results]


def with_gradients(function):
    """Takes one more input, the gradient of the result."""

    def both(*inputs):
        result = function(*inputs[:-1])
        return [result, *result.gradient(*inputs[:-1], gradient=inputs[-1])]

    return both


def indices(x, count):
    return (x.float().abs() * 1000).cast("int32") % count


def attention(
    batch, heads, key_heads, queries, keys, width, value_width, dtype="bfloat16", mask=None, tf32=False, **options
):
    def attend(q, k, v):
        visible = None
        if mask:
            rows, columns = (Tensor.arange(n).to(q.device) for n in (queries, keys))
            pattern = (rows.reshape(-1, 1) * 7 + columns * 3) % 5
            visible = pattern > 0 if mask == "bool" else pattern.cast(q.dtype)
        return q.scaled_dot_product_attention(k, v, visible, enable_gqa=heads != key_heads, **options)

    shapes = [
        (heads, queries, width),
        (key_heads, keys, width),
        (key_heads, keys, value_width),
        (heads, queries, value_width),
    ]
    return Case(
        with_gradients(attend),
        tuple((batch, *shape) for shape in shapes),
        dtype,
        tf32,
        tensor_cores=tf32 or dtype != "float32",
    )


def learned_bias(batch, heads, key_heads, queries, keys, width, bias_batch=1, dtype="bfloat16", dropout=0.0):
    def attend(q, k, v, bias):
        Tensor.manual_seed(0)
        with Context(TRAINING=1):
            return q.scaled_dot_product_attention(k, v, bias, dropout, is_causal=dropout > 0, enable_gqa=True)

    query, key = (batch, heads, queries, width), (batch, key_heads, keys, width)
    shapes = query, key, key, (bias_batch, heads if bias_batch == 1 else 1, queries, keys), query
    return Case(with_gradients(attend), shapes, dtype, tensor_cores=True)


def padded_and_causal(q, k, v):
    positions = Tensor.arange(q.shape[2]).to(q.device)
    real = positions >= Tensor([0, 150], device=q.device).reshape(2, 1, 1, 1)
    return q.scaled_dot_product_attention(k, v, real & (positions <= positions.unsqueeze(1)))


def symbolic_attention(q, k, v, bias, d_out):
    """With a band, and with a bias. The sums along the queries give results a constant shape."""
    queries, keys = Variable("queries", 1, 300).bind(141), Variable("keys", 1, 400).bind(333)
    inputs = q, k, v, bias
    q, k, v = q[:, :, :queries].contiguous(), k[:, :, :keys], v[:, :, :keys].contiguous()
    banded = q.scaled_dot_product_attention(k, v, is_causal=True, enable_gqa=True)
    biased = q.scaled_dot_product_attention(k, v, bias[:queries, :keys], enable_gqa=True)
    decoded = inputs[0][:, :, :2].scaled_dot_product_attention(k, v, enable_gqa=True)
    result = banded + biased
    return [result.sum(2), decoded, *result.gradient(*inputs, gradient=d_out[:, :, :queries])]


def packed_heads(qkv):
    q, k, v = (part.reshape(2, 192, 3, 64).transpose(1, 2) for part in qkv.chunk(3, -1))
    return q.scaled_dot_product_attention(k, v, is_causal=True).transpose(1, 2).reshape(2, 192, 192)


def paged(query, keys, values, rows):
    return query.paged_attention(keys, values, indices(rows, 520) - 10, out_of_range="ignore")


def two_convolutions(x, first, second):
    return x.conv2d(first, padding=1).gelu().conv2d(second, stride=2, padding=1)


def stored_and_summed(x):
    stored = x.exp().contiguous()
    return stored, stored.sum(1)


def depthwise(batch, height, width, channels, window, stride, dtype="float32"):
    def convolve(x, weight):
        y = x.permute(0, 3, 1, 2).conv2d(weight, stride=stride, padding=window // 2, groups=channels)
        return y.permute(0, 2, 3, 1)

    result = (batch, -(-height // stride), -(-width // stride), channels)
    return Case(
        with_gradients(convolve), ((batch, height, width, channels), (channels, 1, window, window), result), dtype
    )


def channels_last(function):
    """For a function of an image and weights."""
    return lambda x, *weights: function(x.permute(0, 3, 1, 2), *weights).permute(0, 2, 3, 1)


def grouped(batch, height, width, groups, inputs, outputs, stride=1, dtype="bfloat16"):
    convolve = channels_last(lambda x, w, b: x.conv2d(w, b, stride=stride, padding=1, groups=groups))
    result = batch, -(-height // stride), -(-width // stride), groups * outputs
    shapes = (batch, height, width, groups * inputs), (groups * outputs, inputs, 3, 3), (groups * outputs,), result
    return Case(with_gradients(convolve), shapes, dtype, tf32=dtype == "float32", tensor_cores=True)


def symbolic_groups(x, weight):
    part = x[: Variable("batch", 1, 4).bind(3), : Variable("height", 3, 12).bind(9)].contiguous()
    y = channels_last(lambda x, w: x.conv2d(w, padding=1, groups=8))(part, weight).contiguous()
    return y.relu().sum((0, 1)), *y.gradient(x, weight, gradient=part)


def groups_beside_infinities(x, weight):
    """What is not finite must stay in its own group."""
    x = (x > 3.25).where(float("inf"), (x < -3.5).where(float("nan"), x)).contiguous()
    y = channels_last(lambda x, w: x.conv2d(w, padding=1, groups=16))(x, weight).contiguous()
    return y.isnan().where(-50, y.clip(-40, 40))


def relative_scores(q, k, table, distances):
    """Each score also takes two elements of a table, one of them across the rows."""
    index = indices(distances, table.shape[-1]).expand(*table.shape[:-1], -1)
    return (q @ k + table.gather(2, index) + table.gather(2, index).transpose(1, 2)).softmax()


def symbolic_products(a, b):
    """One product each with a symbolic M, N and K."""
    size = Variable("size", 1, 264).bind(141)
    return (a[:size] @ b).relu().sum(0), (a @ b[:, :size]).relu().sum(1), a[:, :size] @ b[:size]


def symbolic_batch(a, b):
    """Whole blocks leave early, and of the others most threads store nothing."""
    size = Variable("size", 1, 6).bind(5)
    a, b = a[:, :size], b[:size]
    return [x.contiguous().sum(1) for x in ((a.unsqueeze(-1) * b).sum(2), a.softmax(0), a.cumsum(0))]


def symbolic_sort(x):
    size = Variable("size", 1, 7000).bind(4500)
    return (x[:, :size].sort(1)[0] * x[:, :size]).sum(1)


def byte_products(dtype, wide, tf32=False):
    """With each operand in either layout."""

    def multiply(a, b):
        a, b = ((indices(x, 256) if wide == "int32" else x).cast(dtype).contiguous().realize() for x in (a, b))
        return a.matmul(b.T, dtype=wide), a[:208].T.matmul(b[:208, :77], dtype=wide)

    return Case(multiply, ((300, 1040), (264, 1040)), tf32=tf32, tensor_cores=True)


BLOCKS = {"Q4_0": (32, 18), "Q5_1": (32, 24), "Q8_0": (32, 34), "IQ4_NL": (32, 18), "Q2_K": (256, 84)}
BLOCKS |= {"Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210)}


def random_blocks(kind, shape, device, seed=1):
    """GGUF blocks. Odd bytes lack their second bit, which keeps float16 scales under 2."""
    length, size = BLOCKS[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (*shape[:-1], shape[-1] // length * size), np.uint8)
    blocks[..., 1::2] &= 0xBF
    return Tensor(blocks, device=device).realize()


def quantized(kind, vectors, rows, depth, dtype="bfloat16", experts=()):
    def multiply(x, picks):
        blocks = random_blocks(kind, (*experts, rows, depth), x.device)
        weights = _core.dequantize(blocks.embedding(indices(picks, 6), "ignore") if experts else blocks, kind).cast(
            x.dtype
        )
        return x.matmul(weights.transpose(-1, -2), dtype="float32").relu()

    return Case(multiply, ((vectors, depth), (3,)), dtype, tensor_cores=True)


def quantized_projections(kinds, vectors, widths, depth, dtype="bfloat16", join=list):
    def project(x):
        blocks = [random_blocks(kind, (widths[i], depth), x.device, i) for i, kind in enumerate(kinds)]
        weights = [_core.dequantize(each, kind).cast(x.dtype) for each, kind in zip(blocks, kinds, strict=True)]
        return join([x.matmul(weight.T, dtype="float32") for weight in weights])

    return Case(project, ((vectors, depth),), dtype)


def gate(both):
    return (both[0] / 1e4).silu() * both[1]


def gated_experts(x, scales, picks):
    """Each product has the vector in a scale of its own."""
    stacks = [random_blocks("Q4_0", (5, 150, 512), x.device, seed) for seed in range(2)]
    weights = [_core.dequantize(stack.embedding(indices(picks, 5), "ignore"), "Q4_0") for stack in stacks]
    return gate([x.float() * scale.float() @ w.transpose(1, 2) for scale, w in zip(scales, weights, strict=True)])


def projections(rows, depth, widths, dtype="float32"):
    def project(x, *parts):
        return [(x @ weight.T + bias).relu() for weight, bias in zip(parts[::2], parts[1::2], strict=True)]

    shapes = [shape for width in widths for shape in ((width, depth), (width,))]
    return Case(project, ((rows, depth), *shapes), dtype, tensor_cores=dtype != "float32")


def grouped_heads(x, *weights):
    """Results whose heads come before their symbolic rows."""
    rows = x[:, : Variable("rows", 1, 90).bind(41)]
    heads = [(rows @ weight.T).reshape(2, rows.shape[1], -1, 32).transpose(1, 2).contiguous() for weight in weights]
    return [each.square().sum(2) for each in heads]


def symbolic_projections(x, *weights):
    rows = x[: Variable("rows", 1, 90).bind(41)]
    return [(rows @ weight).contiguous().square().sum(0) for weight in weights]


def projections_between_writes(x, a, b, c, d):
    """Like products that cannot all run together: one needs another, and their shared factor changes between them."""
    first = (x @ a).contiguous()
    second, third = x @ (first @ b).contiguous(), (x @ c).contiguous()
    x.assign(first + third)
    return first, second, third, x @ d


def linearly_quantized(x, codes, scales, zeros):
    """Groups of 64 nibbles with zero points, and bytes with a scale for each row."""
    codes, zeros = (indices(y, n).cast("uint8").contiguous().realize() for y, n in ((codes, 256), (zeros, 16)))
    by_group = codes.unpack_bits(4).dequantize_linear(scales, zeros, group=64)
    return x @ by_group.T, x[:, :320] @ codes.bitcast("int8").dequantize_linear(scales[:, 0], axis=0).T


def skewed_scatters(x, i, y):
    """Segments of every length from thousands down to none, and thousands of writes that fall outside."""
    index = (i * 3).square().cast("int32") - 1
    index_of_first = index[:1].expand(3, -1)
    return [x.scatter_reduce(1, at, y, how, True, "ignore") for at, how in ((index, "sum"), (index_of_first, "amax"))]


CASES = {
    "map_vectors": Case(lambda x, y: (x * y + 1).tanh(), ((64, 1024), (1024,))),
    "map_odd": Case(lambda x, y: x.pad((1, 2)) - y, ((301, 1001), (301, 1))),
    "map_halves": Case(lambda x, y: (x + y, x > y), ((40, 512), (40, 512)), "float16"),
    "map_doubles": Case(lambda x: x.exp(), ((1030,),), "float64"),
    "transpose": Case(lambda x, y: x.transpose(1, 2) + y, ((3, 100, 72), (3, 72, 100))),
    "transpose_odd": Case(lambda x: x.T, ((131, 67),), "bfloat16"),
    "sum_all": Case(lambda x: x.abs().sum(), ((1_200_000,),)),
    "sum_rows": Case(lambda x: (x.sum(1), x.max(1)), ((37, 1003),)),
    "sum_columns": Case(lambda x: (x.sum(0), x.square().sum(0)), ((9000, 24),)),
    "sum_columns_of_halves": Case(lambda x: x.sum(0), ((700, 264),), "bfloat16"),
    "sum_around": Case(lambda x: x.sum((0, 2)), ((50, 7, 196),)),
    "argmax": Case(lambda x: x.argmax(1), ((9, 5000),)),
    "matrix_vector": Case(lambda a, x: a @ x, ((70, 2048), (2048,)), "bfloat16"),
    "softmax_short": Case(lambda x: x.softmax(), ((301, 10),)),
    "softmax_held": Case(with_gradients(lambda x: x.softmax()), ((65, 1000), (65, 1000))),
    "softmax_long": Case(lambda x: x.log_softmax(), ((40, 50001),)),
    "softmax_long_aligned": Case(lambda x: x.log_softmax(), ((40, 40000),), "bfloat16"),
    "sum_peeled": Case(lambda x, y: (x[:, 1:] * y).sum(1), ((3, 100_004), (100_003,)), "bfloat16"),
    "sum_and_store": Case(lambda x, y: [*stored_and_summed(x), *stored_and_summed(y)], ((2, 65_001), (34, 40_000))),
    "softmax_down": Case(lambda x: x.softmax(0), ((100, 333),)),
    "layernorm": Case(with_gradients(lambda x, w: x.layernorm() * w), ((70, 768), (768,), (70, 768)), "bfloat16"),
    "scan_short": Case(lambda x: x.cumsum(1), ((500, 20),)),
    "scan_rows": Case(lambda x: x.cumsum(1), ((11, 3001),)),
    "scan_in_parts": Case(lambda x: indices(x, 100).cumsum(0), ((100_000,),)),
    "scan_down": Case(lambda x: x.cummax(0)[0], ((50, 9000),)),
    "sort_short": Case(lambda x: x.sort(1), ((77, 13),)),
    "sort_ties": Case(lambda x: indices(x, 50).sort(1, descending=True), ((3, 1500),)),
    "sort_merged": Case(lambda x: x.sort(1), ((2, 9001),), "float64"),
    "sort_pairs": Case(lambda x: x.sort(1), ((700, 2),)),
    "sort_many": Case(lambda x: indices(x, 999).sort(1), ((41, 14_001),)),
    "sort_nan": Case(lambda x: x.log().sort(1)[1], ((3, 4097),)),
    "sort_symbolic": Case(symbolic_sort, ((3, 7000),)),
    "scatter_crowded": Case(lambda x, i, y: x.scatter_reduce(0, indices(i, 3), y, "sum"), ((5,), (9001,), (9001,))),
    "embedding": Case(lambda t, i, g: t[indices(i, 50)].gradient(t, gradient=g), ((50, 24), (5000,), (5000, 24))),
    "scatter_skewed": Case(skewed_scatters, ((3, 40), (3, 9001), (3, 9001))),
    "scatter_last_wins": Case(lambda x, i, y: x.scatter(1, indices(i, 40), y), ((5, 40), (5, 300), (5, 300))),
    "scatter_short_rows": Case(
        lambda x, i, y: x.scatter_reduce(1, indices(i, 10), y, "sum"), ((9001, 10), (9001, 7), (9001, 7))
    ),
    "scatter_short": Case(lambda x, i, y: x.scatter_reduce(0, indices(i, 9), y, "sum"), ((9, 70), (20, 70), (20, 70))),
    "product": Case(lambda a, b, c: (a @ b + c).relu(), ((130, 72), (72, 200), (200,))),
    "product_odd": Case(lambda a, b: a.transpose(1, 2) @ b.transpose(1, 2), ((3, 37, 65), (3, 19, 37))),
    "product_deep": Case(lambda a, b: a.T @ b, ((5000, 12), (5000, 20))),
    "symbolic_batch": Case(symbolic_batch, ((15, 6, 2), (6, 2, 4))),
    "product_symbolic": Case(symbolic_products, ((264, 264), (264, 264))),
    "product_of_integers": Case(lambda a, b: indices(a, 100) @ indices(b, 100), ((33, 40), (40, 50))),
    "product_of_int8": byte_products("int8", "int32"),
    "product_of_uint8": byte_products("uint8", "int32"),
    "product_of_e4m3": byte_products("fp8e4m3", "float32", tf32=True),
    "product_of_e4m3_exactly": byte_products("fp8e4m3", "float32"),
    "product_of_e5m2": byte_products("fp8e5m2", "float32", tf32=True),
    "quantized_vector": quantized("Q4_K", 1, 300, 4608),
    "quantized_vector_of_sixes": quantized("Q6_K", 1, 50, 2304, "float16"),
    "quantized_vectors": quantized("Q4_K", 16, 4000, 512, "float16"),
    "quantized_float32": quantized("Q4_K", 13, 70, 1024, "float32"),
    "quantized_skewed": quantized("Q6_K", 3, 37, 9984),
    "quantized_bytes": quantized("Q8_0", 40, 130, 576),
    "quantized_experts": quantized("Q4_0", 1, 100, 768, experts=(5,)),
    **{f"quantized_{kind}": quantized(kind, 2, 129, 768, "float32") for kind in ("Q5_1", "IQ4_NL", "Q2_K", "Q5_K")},
    "quantized_linearly": Case(linearly_quantized, ((2, 640), (250, 320), (250, 10), (250, 10)), tensor_cores=True),
    "siblings": projections(37, 72, [50] * 3),
    "siblings_of_five": projections(16, 4096, [24] * 5),
    "siblings_symbolic": Case(symbolic_projections, ((90, 40), (40, 24), (40, 24))),
    "siblings_between_writes": Case(projections_between_writes, ((32, 32),) * 5),
    "siblings_with_gradients": Case(
        with_gradients(lambda x, q, k, v: ((x @ q) @ (x @ k).T / 999).softmax() @ (x @ v)),
        ((40, 48), *[(48, 32)] * 3, (40, 32)),
    ),
    "siblings_bfloat16": projections(200, 328, [264] * 4, "bfloat16"),
    "siblings_packed": projections(131, 77, [203] * 2, "float16"),
    "siblings_streamed": projections(5, 512, [200] * 3, "bfloat16"),
    "siblings_quantized": quantized_projections(["Q4_K", "Q6_K", "Q4_K"], 9, [260] * 3, 512, "float32"),
    "siblings_quantized_vector": quantized_projections(["Q4_K"] * 3, 1, [260] * 3, 512),
    "siblings_unequal": projections(37, 192, [64, 192, 64, 128]),
    "siblings_unequal_bfloat16": projections(200, 512, [512, 128, 128], "bfloat16"),
    "siblings_unequal_packed": projections(131, 77, [192, 320], "float16"),
    "siblings_unequal_streamed": projections(5, 512, [768, 256, 256], "bfloat16"),
    "siblings_unequal_vector": projections(1, 256, [256, 128, 64]),
    "siblings_unequal_quantized": quantized_projections(["Q4_K"] * 3, 1, [256, 1024, 256], 1024),
    "siblings_unequal_skewed": quantized_projections(["Q6_K"] * 2, 3, [384, 128], 768, "float32"),
    "siblings_unequal_heads": Case(grouped_heads, ((2, 90, 72), (256, 72), (64, 72), (64, 72)), "float16"),
    "siblings_unequal_rows": Case(lambda a, b, w: [a @ w, b @ w], ((64, 40), (192, 40), (40, 50))),
    "gated": quantized_projections(["Q4_K"] * 2, 1, [700] * 2, 3584, join=gate),
    "gated_float32": quantized_projections(["Q6_K"] * 2, 1, [130] * 2, 2304, "float32", join=gate),
    "gated_bytes": quantized_projections(["Q8_0"] * 2, 1, [4300] * 2, 1152, "float16", join=gate),
    "gated_experts": Case(gated_experts, ((1, 512), (2, 512), (3,)), "bfloat16"),
    "product_of_doubles": Case(lambda a, b: a @ b, ((70, 40), (40, 90)), "float64"),
    "convolutions": Case(
        with_gradients(two_convolutions), ((2, 3, 13, 13), (8, 3, 3, 3), (12, 8, 3, 3), (2, 12, 7, 7))
    ),
    "depthwise": depthwise(2, 14, 14, 64, 7, 1, "bfloat16"),
    "depthwise_ragged": depthwise(3, 45, 37, 100, 3, 2),
    "depthwise_row_major": Case(
        with_gradients(lambda x, w: x.conv2d(w, padding=(5, 2), dilation=(1, 2), groups=12)),
        ((3, 12, 29, 33), (12, 1, 11, 3), (3, 12, 29, 33)),
    ),
    "thin_groups": Case(lambda x, w: x.conv2d(w, padding=1, groups=2).relu(), ((7, 4, 51, 53), (10, 2, 3, 3))),
    "thin_phases": Case(
        lambda x, w: x.conv_transpose2d(w, stride=2, padding=1), ((5, 2, 121, 115), (2, 3, 4, 4)), "bfloat16"
    ),
    "thin_pointwise": Case(lambda x, w: x.conv2d(w), ((5, 24, 90, 91), (10, 24, 1, 1)), "bfloat16"),
    "thin_gradients": Case(
        with_gradients(lambda x, w: x.conv2d(w, padding=(1, 0), groups=3)),
        ((5, 12, 61, 29), (9, 4, 3, 2), (5, 9, 61, 28)),
        "bfloat16",
    ),
    "thin_channels_last": Case(
        with_gradients(lambda x, w: x.permute(0, 3, 1, 2).conv2d(w, padding=1, groups=6).permute(0, 2, 3, 1)),
        ((3, 30, 23, 24), (42, 4, 3, 3), (3, 30, 23, 42)),
        "bfloat16",
    ),
    "phases": Case(lambda x, w: x.conv_transpose2d(w, stride=2), ((3, 24, 17, 20), (24, 40, 4, 4)), "bfloat16"),
    "narrow_groups": Case(
        lambda x, w: x.permute(0, 3, 1, 2).conv2d(w, padding=1, groups=5).permute(0, 2, 3, 1),
        ((3, 19, 21, 40), (80, 8, 3, 3)),
        "bfloat16",
    ),
    "bundles_of_4": grouped(2, 13, 11, 32, 4, 4),
    "bundles_strided": grouped(3, 15, 18, 16, 8, 8, stride=2, dtype="float16"),
    "bundles_uneven": grouped(2, 9, 10, 9, 8, 16),
    "bundles_tf32": grouped(2, 12, 7, 8, 8, 8, dtype="float32"),
    "bundles_symbolic": Case(symbolic_groups, ((4, 12, 10, 64), (64, 8, 3, 3)), "bfloat16", tensor_cores=True),
    "bundles_not_finite": Case(
        groups_beside_infinities, ((2, 14, 15, 128), (128, 8, 3, 3)), "bfloat16", tensor_cores=True
    ),
    "patches": Case(
        with_gradients(channels_last(lambda x, w: x.conv2d(w, stride=2))),
        ((3, 15, 12, 24), (40, 24, 2, 2), (3, 7, 6, 40)),
        "bfloat16",
    ),
    "patches_row_major": Case(
        with_gradients(lambda x, w: x.conv2d(w, stride=2)),
        ((3, 24, 20, 29), (72, 24, 2, 2), (3, 72, 10, 14)),
        "bfloat16",
    ),
    "long_rows_transposed": Case(lambda x, y: (x * y.T).layernorm(), ((130, 8200), (8200, 130))),
    "group_norm": Case(
        channels_last(lambda x: x.reshape(5, 8, -1).layernorm().reshape(x.shape)), ((5, 67, 66, 48),), "bfloat16"
    ),
    "scales_of_groups": Case(
        channels_last(lambda x, w, scales: (x.conv2d(w, padding=1).reshape(2, 4, -1) * scales).reshape(2, 24, 9, 10)),
        ((2, 9, 10, 16), (24, 16, 3, 3), (2, 4, 1)),
        "bfloat16",
    ),
    "relative_scores": Case(
        with_gradients(relative_scores), ((8, 364, 8), (8, 8, 364), (8, 364, 50), (364, 364), (8, 364, 364))
    ),
    "scatter_far_apart": Case(
        lambda x, i, y: x.scatter_reduce(2, indices(i, 1500).expand(y.shape), y, "sum"),
        ((12, 9, 1500), (9, 20_100), (12, 9, 20_100)),
    ),
    "sum_after_one_term": Case(
        lambda x, w, y: (x * (x.unfold(0, 2, 3) * w).sum(1).gradient(x, gradient=y)[0]).sum(), ((11,), (2,), (4,))
    ),
    "stack_many": Case(lambda *xs: Tensor.stack(*xs, dim=1) * 2, ((70, 16),) * 29, "bfloat16"),
    "cat_ragged": Case(
        lambda *xs: (y := Tensor.cat(*xs, dim=1), y.softmax()), tuple((50, 1 + i % 7) for i in range(70))
    ),
    "attention_float32": attention(2, 4, 2, 70, 90, 24, 40, "float32", is_causal=True),
    "attention_float32_masked": attention(1, 2, 2, 130, 67, 64, 64, "float32", mask="bool"),
    "attention_float32_wide": attention(1, 2, 2, 100, 150, 128, 128, "float32"),
    "attention_paged_long": Case(
        paged, ((1, 1, 14, 96), (500, 2, 96), (500, 2, 96), (1, 3001)), "float16", tensor_cores=True
    ),
    "attention_paged_many": Case(
        paged, ((70, 1, 2, 256), (500, 2, 256), (500, 2, 256), (70, 37)), "bfloat16", tensor_cores=True
    ),
    "attention_paged": Case(paged, ((3, 1, 8, 128), (500, 2, 128), (500, 2, 128), (3, 300)), "bfloat16"),
    "attention_in_bands": attention(1, 3, 3, 16, 14_000, 64, 64, "float32", is_causal=True),
    "attention_causal": attention(2, 3, 3, 256, 256, 64, 64, is_causal=True),
    "attention_ragged": attention(1, 4, 2, 197, 333, 40, 72, "float16"),
    "attention_wide": attention(1, 2, 1, 130, 300, 128, 128, is_causal=True),
    "attention_widest": attention(1, 2, 1, 130, 200, 192, 256, is_causal=True),
    "attention_lopsided": attention(1, 2, 2, 130, 100, 40, 200, "float16"),
    "attention_unaligned": attention(1, 2, 2, 100, 50, 21, 13, is_causal=True),
    "attention_hidden": attention(2, 2, 2, 70, 150, 32, 32, mask="bool"),
    "attention_biased": attention(2, 2, 2, 128, 128, 64, 64, "float16", mask="bias"),
    "attention_many_tasks": attention(3, 10, 10, 600, 600, 72, 16, is_causal=True),
    "attention_few_keys": attention(2, 2, 2, 2100, 77, 32, 40),
    "attention_few_keys_wide": attention(1, 6, 1, 500, 200, 128, 64, "float16", mask="bool", is_causal=True),
    "attention_long": attention(1, 2, 1, 900, 1030, 64, 64),
    "attention_tf32": attention(2, 4, 2, 130, 200, 64, 64, "float32", tf32=True, is_causal=True),
    "attention_tf32_ragged": attention(1, 2, 2, 70, 90, 101, 72, "float32", mask="bias", tf32=True),
    "attention_decoding": attention(2, 8, 2, 1, 1000, 128, 128, mask="bool"),
    "attention_decoding_short": attention(3, 6, 1, 13, 77, 40, 24, "float16", is_causal=True),
    "attention_decoding_long": attention(1, 4, 4, 3, 9000, 64, 256, mask="bias"),
    **{
        f"attention_symbolic_{width}": Case(
            symbolic_attention,
            ((2, 4, 300, width), *[(2, 2, 400, width)] * 2, (300, 400), (2, 4, 300, width)),
            dtype,
            tensor_cores=True,
        )
        for width, dtype in ((24, "float32"), (64, "bfloat16"), (128, "float16"))
    },
    "attention_learned": learned_bias(6, 4, 2, 200, 328, 64),
    "attention_learned_short": learned_bias(512, 3, 3, 49, 49, 32, dtype="float16"),
    "attention_learned_odd": learned_bias(4, 3, 3, 197, 197, 64),
    "attention_hidden_odd": attention(2, 2, 1, 131, 203, 128, 128, "float16", mask="bool"),
    "attention_dropped": learned_bias(2, 2, 2, 256, 256, 128, bias_batch=2, dropout=0.2),
    "attention_skipping": Case(
        with_gradients(padded_and_causal), ((2, 2, 336, 64),) * 4, "bfloat16", tensor_cores=True
    ),
    "attention_strided": Case(
        with_gradients(packed_heads), ((2, 192, 576), (2, 192, 192)), "bfloat16", tensor_cores=True
    ),
}

# Each schedule starts its code with a note. The shapes of these cases force that schedule on small and large devices.
SCHEDULES = {
    "map_vectors": "map in order, by vectors of 4",
    "transpose": "map by transposed squares",
    "sum_all": "reduction in parts by adjacent teams",
    "sum_rows": "reduction by adjacent teams",
    "sum_columns": "reduction in parts by spread teams",
    "sum_columns_of_halves": "reduction by spread teams",
    "softmax_held": "rows in registers by adjacent teams",
    "softmax_long": "peeled rows",
    "softmax_long_aligned": "rows in sweeps",
    "sum_and_store": "reduction in parts",
    "depthwise": "windows in tiles of 7 results by 7 terms",
    "depthwise_ragged": "windows in tiles",
    "depthwise_row_major": "windows in tiles",
    "scan_short": "scan by threads",
    "scan_rows": "scan by blocks",
    "scan_in_parts": "totals of a scan's parts",
    "sort_short": "sort of runs",
    "sort_merged": "merge of sorted runs",
    "scatter_short_rows": "scatter in shared rows",
    "scatter_short": "scatter by threads",
    "embedding": "scatter by sorted segments",
    "scatter_crowded": "totals of runs of 1024 writes",
    "product": "GEMM with fma",
    "product_deep": "split-K",
    "siblings": "3 siblings",
    "siblings_of_five": "4 siblings",
    "siblings_symbolic": "2 siblings",
    "siblings_between_writes": "2 siblings",
    "siblings_with_gradients": "3 siblings",
    "siblings_bfloat16": "4 siblings",
    "siblings_packed": "2 siblings",
    "siblings_streamed": "3 siblings",
    "siblings_quantized": "2 siblings",
    "siblings_quantized_vector": "3 siblings",
    "siblings_unequal": "4 siblings",
    **{f"siblings_unequal_{name}": "3 siblings" for name in ("bfloat16", "streamed", "vector", "quantized", "heads")},
    **{f"siblings_unequal_{name}": "2 siblings" for name in ("packed", "skewed", "rows")},
    "thin_groups": "thin product",
    "thin_phases": "thin product",
    "thin_pointwise": "thin product",
    "thin_gradients": "windows in tiles",
    "thin_channels_last": "windows in tiles",
    "bundles_of_4": "bundles of 16 groups",
    "bundles_not_finite": "bundles of 8 groups",
    "group_norm": "reduction in parts by spread teams",
    "long_rows_transposed": "map by transposed squares",
    "relative_scores": "map by transposed squares",
    "scatter_far_apart": "scatter by sorted segments",
    "stack_many": "one piece of a join",
    "cat_ragged": "one piece of a join",
    "attention_float32": "attention with fma",
    "attention_paged": "paged attention",
}

PRODUCTS = {
    "nn": (lambda a, b: a @ b, (264, 328), (328, 136)),
    "nt": (lambda a, b, c: (a @ b.T + c).gelu(), (72, 256), (520, 256), (520,)),
    "tn": (lambda a, b: a.T @ b, (4104, 96), (4104, 40)),
    "tt": (lambda a, b: a.transpose(1, 2) @ b.transpose(1, 2), (3, 128, 192), (3, 24, 128)),
    "odd": (lambda a, b: a @ b, (131, 77), (77, 203)),
    "large": (lambda a, b, c, d: d + (a @ b.T + c), (512, 384), (640, 384), (640,), (512, 640)),
    "large_batch": (lambda a, b: (a.transpose(1, 2) @ b).relu(), (2, 320, 256), (2, 320, 512)),
    "convolutions": (with_gradients(two_convolutions), (3, 16, 14, 14), (32, 16, 3, 3), (64, 32, 3, 3), (3, 64, 7, 7)),
    "stem": (
        with_gradients(lambda x, w: x.conv2d(w, stride=2, padding=3)),
        (4, 3, 38, 38),
        (40, 3, 7, 7),
        (4, 40, 19, 19),
    ),
    "symbolic": (symbolic_products, (264, 264), (264, 264)),
    "deep_epilogue": (lambda a, b, c: (a.T @ b).gelu() * c, (2048, 256), (2048, 192), (256, 192)),
    "straddling": (lambda a, b: (a @ b).relu(), (1030, 72), (72, 1048)),
    "many_tiles": (lambda a, b, c: a @ b + c, (2700, 136), (136, 3080), (2700, 3080)),
    "pointwise": (lambda x, w, b: x.conv2d(w, b), (3, 40, 24, 25), (72, 40, 1, 1), (72,)),
    "wide_sums": (lambda a, b, c, d: (a @ b.T + c * d).float() * (d > 0), (520, 64), (1000, 64), (1000,), (520, 1000)),
    "few_rows": (lambda a, b: a @ b.T, (5, 4096), (1000, 4096)),
    "odd_columns": (lambda a, b: a @ b.T, (1500, 64), (2051, 64)),
    "experts": (
        lambda x, w, i: x @ w.embedding(indices(i, 6), "ignore").transpose(1, 2),
        (7, 40, 192),
        (5, 136, 192),
        (7,),
    ),
    "tails": (lambda a, b: (a.T @ b).relu(), (6144, 504), (6144, 1400)),
    "vast": (lambda a, b: (a @ b.T).relu(), (2048, 1024), (2048, 1024)),
}
for name, (function, *shapes) in PRODUCTS.items():
    for kind in ("bfloat16", "tf32", *(("float16", "float32") if name in ("nn", "large", "large_batch") else ())):
        dtype = "float32" if kind == "tf32" else kind
        CASES[f"{name}_{kind}"] = Case(function, tuple(shapes), dtype, kind == "tf32", tensor_cores=True)

if __name__ == "__main__":
    for name in CASES if sys.argv[1:] in ([], ["--list"]) else sys.argv[1:]:
        if "--list" not in sys.argv:
            CASES[name].run(None)
        print(name, flush=True)
