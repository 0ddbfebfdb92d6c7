"""No size or layout is a cliff: each kind of work stays near what it has to cost."""

import pytest

from ruda import Autodiff, Tensor, nn
from tests.gpu import costs
from tests.gpu.costs import costs_of

pytestmark = pytest.mark.usefixtures("counts")


@pytest.mark.parametrize("size", [2**17, 131_101])  # the second is prime
def test_a_long_sum_is_shared_among_blocks(gpu, size):
    seen = costs_of(costs.long_sum(gpu, size))
    assert seen["launches"] == 2 and seen["most blocks"] >= 32 and seen["serial accesses"] < 64


def test_column_sums_read_whole_sectors(gpu):
    assert costs_of(costs.column_sums(gpu))["bytes requested"] < 1.1 * 10_007 * 32 * 4


def test_no_thread_adds_up_all_equal_tokens(gpu):
    few, many = (costs_of(costs.embedding(gpu, n))["serial accesses"] for n in (1024, 4096))
    assert many < 4096 / 3 and many < 2 * few


def test_a_strided_copy_moves_16_bytes_at_a_time(gpu):
    seen = costs_of(costs.sliced_copy(gpu))
    assert seen["bytes requested"] == seen["bytes moved"] == 16 * seen["accesses"]


def test_a_transposed_copy_asks_for_each_sector_once(gpu):
    assert costs_of(costs.transposed_copy(gpu))["bytes requested"] == 2 * 256 * 384 * 4


def test_top_k_reads_its_input_about_once(gpu):
    seen = costs_of(costs.top_k(gpu))
    assert seen["bytes moved"] < 4 * 2 * 50_257 * 4 and seen["peak bytes"] < 50_257 * 2


def test_attention_needs_memory_in_proportion_to_the_tokens(gpu):
    short, long, unmasked = (costs.attention(gpu, *x) for x in ([2048], [8192], [8192, False]))
    assert long["peak bytes"] < 4.3 * short["peak bytes"]
    assert long["bytes moved"] < 0.55 * unmasked["bytes moved"]


@pytest.mark.parametrize("shares_scores", [False, True])
def test_attention_layers_keep_nothing_of_their_blocks_for_each_other(gpu, shares_scores):
    def twice(x):
        y = nn.attention(x, x, x, causal=True, dropout=0.1)
        return nn.attention(*[x if shares_scores else y] * 2, y, causal=True, dropout=0.1)

    short, long = (costs.planned(gpu, twice, "float32", (4, 32, n, 64)) for n in (1024, 4096))
    assert long["peak bytes"] < 4.3 * short["peak bytes"]


def test_a_block_of_attention_shrinks_when_there_are_many_keys(gpu):
    shapes = (8, 32, 256, 16), (8, 32, 65_536, 16)
    seen = costs.planned(gpu, lambda q, k: nn.attention(q, k, k), "float32", *shapes)
    all_scores = 8 * 32 * 256 * 65_536 * 4  # of which a single block's gradient would need two
    assert seen["peak bytes"] < 1.5 * all_scores


def test_a_direct_product_reads_both_factors_in_whole_sectors(gpu):
    a = Tensor.ones((64, 64), gpu, "int32")
    for work, terms in [(costs.small_depthwise(gpu), 64 * 14 * 14 * 49), (lambda: a @ a, 64**3)]:
        assert costs_of(work)["bytes requested"] < 1.2 * terms * 2 * 4


@pytest.mark.parametrize(
    ("size", "stride", "channels"), [(7, 1, 256), (3, 2, 96), (31, 1, 3), (7, 1, 1)]
)
def test_a_depthwise_convolution_writes_no_patches(gpu, size, stride, channels):
    padded = 64 * (55 + size) ** 2 * channels * 4
    seen = costs.depthwise(gpu, size, stride, channels)
    assert seen["peak bytes"] < 5 * padded and seen["bytes moved"] < 12 * padded


def test_the_plan_of_a_scan_does_not_grow_with_its_length(gpu, counts):
    layer = nn.Gru(3, 5, backend=Autodiff(gpu))

    def plan_bytes(length):
        before = set(gpu._op_plans)
        layer(Tensor.ones((2, length, 3), gpu))[0].backward()
        return sum(gpu._op_plans[x].nbytes for x in set(gpu._op_plans) - before if "scan" in str(x))

    assert plan_bytes(7) == plan_bytes(43) > 0
