"""Every layout against one process. tests/models/test_transformers.py holds that one against transformers."""

import math
import sys
from functools import cache

import pytest
import torch

from shardwright.launch.local import run_ranks
from shardwright.models import loss
from shardwright.parallel import mcore, stage, tables
from shardwright.parallel.placement import placement_of
from shardwright.training.trainer import Trainer
from tests.observe import assert_parity, observe
from tests.support import GPT2, LLAMA, assert_identical, small_config

MODELS = {"gpt2": GPT2, "llama": LLAMA, "five_layers": GPT2 | {"num_layers": 5}}
MODELS["unusual"] = {
    "num_layers": 2,
    "position_embedding_type": "relative",
    "reset_attention_mask": True,
    "num_moe_experts": 4,
    "moe_top_k": 2,
    "moe_frequency": 2,
    "activations_checkpoint_granularity": "full",
}
MODELS["retro"] = LLAMA | {"arch": "retro", "num_layers": 2, "chunk_size": 4, "enc_num_layers": 1}
SEQUENCE = {"tensor": 2, "sequence": True}
INTERLEAVED = {"pipeline": 2, "virtual_pipeline": 2}
LAYOUTS = [
    {"data": 2},
    {"data": 4},
    {"tensor": 2},
    SEQUENCE,
    {"pipeline": 2},
    {"pipeline": 4},
    INTERLEAVED,
    SEQUENCE | {"pipeline": 2},
    {"pipeline": 2, "data": 2},
    {"tensor": 2, "data": 2},
    SEQUENCE | INTERLEAVED | {"data": 2},
]


def name(value):
    return ",".join(f"{key}={size}" for key, size in value.items()) if isinstance(value, dict) else None


@cache
def one_process(model):
    return observe(small_config(MODELS[model], train={"micro_batch_size": 8}))


@pytest.mark.parametrize("layout", LAYOUTS, ids=name)
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_layout_matches_one_process(model, layout):
    ours = observe(small_config(MODELS[model], layout))
    assert_identical(ours.before, one_process(model).before)
    assert_parity(ours, one_process(model))


@pytest.mark.parametrize("layout", [{"pipeline": 2}, {"pipeline": 3}], ids=name)
def test_layers_need_not_divide_among_stages(layout):
    assert_parity(observe(small_config(MODELS["five_layers"], layout)), one_process("five_layers"))


@pytest.mark.parametrize(
    ("size", "layout"),
    [(1, {}), (2, {}), (4, {}), (1, {"data": 2}), (1, INTERLEAVED), (8, {"pipeline": 2})],
    ids=name,
)
def test_the_micro_batch_size_changes_nothing(size, layout):
    assert_parity(observe(small_config(GPT2, layout, {"micro_batch_size": size})), one_process("gpt2"))


@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("multiple", [1, 128])  # at 128, the second rank holds nothing but padding
def test_vocabulary_padding_changes_nothing(multiple, tensor):
    config = small_config(GPT2 | {"make_vocab_size_divisible_by": multiple}, {"tensor": tensor})
    assert_parity(observe(config), one_process("gpt2"))


def use_small_buckets():
    original = mcore.DistributedDataParallelConfig
    mcore.DistributedDataParallelConfig = lambda **options: original(**options | {"bucket_size": 1000})


@pytest.mark.parametrize("layout", [{"data": 2}, SEQUENCE | INTERLEAVED | {"data": 2}], ids=name)
def test_reduction_overlapped_in_many_buckets_changes_nothing(layout):
    assert_parity(observe(small_config(GPT2, layout), use_small_buckets), one_process("gpt2"))


def finalizer():
    return sys.modules["megatron.core.distributed.finalize_model_grads"]


def without_data_reduction():
    buffers = sys.modules["megatron.core.distributed.param_and_grad_buffer"]
    buffers._ParamAndGradBucketGroup.start_grad_sync = lambda *_, **__: None
    buffers._ParamAndGradBucketGroup.finish_grad_sync = lambda *_, **__: None


def without_sequence_reduction():
    finalizer()._allreduce_non_tensor_model_parallel_grads = lambda *_: None


def without_tied_reduction():
    finalizer()._allreduce_word_embedding_grads = lambda *_: None


def without_a_bucket_for_the_tied_weight():
    tie = stage.Stage.tie_across_stages

    def tie_without_flag(self, weight, name):
        tie(self, weight, name)
        weight.shared_embedding = False

    stage.Stage.tie_across_stages = tie_without_flag


def with_the_tied_weight_counted_twice():
    place = stage.place_as_copy

    def place_as_original(weight, name):
        place(weight, name)
        object.__setattr__(placement_of(weight), "is_copy", False)

    stage.place_as_copy = place_as_original


def without_the_output_layers_reduction():
    tables.VocabParallelTable.enter = tables.EmbeddingTable.enter


def without_the_vocabulary_reduction():
    loss.all_gather_detached = lambda log_total, group: log_total


@pytest.mark.parametrize(
    ("fault", "layout"),
    [
        (without_data_reduction, {"data": 2}),
        (without_sequence_reduction, SEQUENCE),
        (without_tied_reduction, {"pipeline": 2}),
        (without_a_bucket_for_the_tied_weight, {"pipeline": 2, "data": 2}),
        (with_the_tied_weight_counted_twice, {"pipeline": 2}),
        (without_the_output_layers_reduction, {"tensor": 2}),
        (without_the_vocabulary_reduction, {"tensor": 2}),
    ],
    ids=name,
)
def test_parity_notices_a_fault(fault, layout):
    reference = one_process("gpt2")
    with pytest.raises(AssertionError, match="differ"):
        assert_parity(observe(small_config(GPT2, layout), fault), reference)


def norm_of_ones(world, config):
    trainer = Trainer(world, config)
    for wrapped in trainer.pipeline.wrapped:
        for buffer in wrapped.buffers:
            buffer.grad_data.fill_(1)
    return float(trainer.optimizer.squared_norm().sum()), trainer.count_parameters()


@pytest.mark.parametrize("layout", [{}, {"tensor": 2, "pipeline": 2}, SEQUENCE | INTERLEAVED | {"data": 2}], ids=name)
def test_the_norm_counts_each_parameter_once(layout):
    layer = (32 + 1) * 64 + (32 + 1) * 32 + (32 + 1) * 48 + (48 + 1) * 32 + 4 * 32
    expected = 4 * layer + 37 * 32 + 16 * 32 + 2 * 32
    config = small_config(GPT2, layout)
    shares, counts = zip(*run_ranks(config.parallel, norm_of_ones, config), strict=True)
    assert sum(shares) == pytest.approx(expected, abs=0.01)
    assert set(counts) == {expected}


@pytest.mark.parametrize(
    ("layout", "compiled"),
    [
        ({}, False),
        (SEQUENCE | {"pipeline": 2}, False),
        ({"data": 2}, False),
        pytest.param({"pipeline": 2, "data": 2}, True, marks=pytest.mark.slow),  # a GPU's defaults
    ],
    ids=name,
)
def test_bf16_follows_fp32_to_its_rounding(layout, compiled):
    ours, exact = observe(small_config(GPT2, layout, {"precision": "bf16", "compile": compiled})), one_process("gpt2")
    assert ours.losses == pytest.approx(exact.losses, rel=2**-7)
    assert ours.losses != pytest.approx(exact.losses, rel=1e-5)
    flat = [torch.cat([step[0][n].flatten() for n in exact.before]) for step in (ours.gradients, exact.gradients)]
    # bf16 keeps 8 bits, and a gradient has been through some 50 roundings.
    assert (flat[0] - flat[1]).norm() < math.sqrt(50) * 2**-8 * flat[1].norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", {}),
        ("gpt2", SEQUENCE),
        ("unusual", {"context": 2}),
        ("unusual", {"data": 2, "expert": 2}),
        ("retro", {}),
    ],
    ids=name,
)
def test_compiling_changes_nothing(model, layout):
    assert_parity(observe(small_config(MODELS[model], layout, {"compile": True})), observe(small_config(MODELS[model])))
