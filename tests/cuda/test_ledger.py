"""The ledger's FLOPs, bytes and overlap, against figures worked out by hand."""

import pytest

from shardwright.launch.machine import fit_to_machine
from shardwright.plan.cluster import Cluster
from shardwright.plan.command import completed
from shardwright.verify.rehearsal.command import on_mock
from tests.launch.test_plan import H100S, composed

pytestmark = [pytest.mark.cuda, pytest.mark.newest]
TWO_LAYERS = ["+exp=llama_1b", "model.num_layers=2", "train.global_batch_size=48"]
TOKENS, LENGTH, HIDDEN = 6 * 8192, 8192, 2048  # of a GPU's step
TABLE, LAYER = 128256 * HIDDEN, HIDDEN * (2 * HIDDEN + 2 * 512 + 3 * 8192)


def priced(call, mock, *arguments):
    cluster = Cluster(8, 8, "h100", H100S.device, 80, 0.1)
    config = fit_to_machine(completed(composed(call, [*TWO_LAYERS, *arguments]), cluster), 8, 8)
    return on_mock(mock, config, cluster, 0).price


def test_a_step_with_zero_1_and_flex_attention(call, h100):
    price = priced(call, h100, "model.sliding_window=2048", "model.global_layer_every=2")
    matmuls = price.total("matmul")
    assert matmuls.flops == pytest.approx(6 * TOKENS * (TABLE + 2 * LAYER), rel=1e-3)
    assert matmuls.seconds == pytest.approx(matmuls.flops / (0.65 * 989e12), rel=0.01)
    keys = LENGTH / 2 + (2048 - 2048**2 / (2 * LENGTH))  # that a query sees on average, in the two layers
    assert price.total("attention").flops == pytest.approx(3.5 * 4 * HIDDEN * keys * TOKENS, rel=1e-3)

    gathers, sums = (price.costs["collective", name] for name in ("all-gather", "reduce-scatter"))
    assert (gathers.size, sums.size) == pytest.approx([size * (TABLE + 2 * LAYER) * 7 / 8 for size in (2, 4)], rel=1e-3)
    # The tied table is needed first, and has its gradient last, so nothing hides its collectives. Buckets join it to
    # the first layer, whose gradients come with the end of its compiled backward pass. The second layer's are hidden.
    for cost in (gathers, sums):
        assert TABLE <= cost.exposed / cost.seconds * (TABLE + 2 * LAYER) <= TABLE + 1.2 * LAYER


def test_a_step_with_tensor_parallelism_and_sdpa(call, h100):
    price = priced(call, h100, "model.reset_attention_mask=false", "parallel.tensor=2", "train.compile=false")
    assert price.total("attention").flops == pytest.approx(3.5 * 4 * HIDDEN * LENGTH * TOKENS, rel=1e-3)
    # The forward pass waits for its all-reduces: two in a layer, and the embedding's. A matmul hides the layers' two in
    # the backward pass, and nothing hides the output layer's.
    sums = price.costs["collective", "all-reduce"]
    assert sums.size == pytest.approx(10 * 2 * TOKENS * HIDDEN * 2, rel=0.01)
    assert 0.6 <= sums.exposed / sums.seconds < 0.75
