"""`parallel.shard=full` against one process, and what it holds meanwhile."""

import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardwright.launch.local import run_ranks
from shardwright.models.ffn import dense
from shardwright.models.language_model import LanguageModel
from shardwright.parallel import fsdp
from shardwright.verify.parity import randomised_trainer
from tests import options as every
from tests.observe import assert_parity, observe, observe_all, share_of_batch
from tests.options import MIXTRAL, RETRO, RETRO_CHOICES, covering, name
from tests.support import GPT2, LLAMA, assert_identical, small_config

FULL, SEQUENCE = {"shard": "full"}, {"tensor": 2, "sequence": True}
MODELS = {
    "gpt2": GPT2,
    "moe": LLAMA | MIXTRAL | {"moe_frequency": 2, "position_embedding_type": "kerple", "freeze_embedding": True},
    "recomputed": GPT2 | every.FULL | {"activations_checkpoint_num_layers": 3},
    "retro": LLAMA | RETRO | every.FULL,
}


def act_only_when_waited_for():
    """Make a collective's result NaN until it is waited for. Over gloo, a missing wait would not show."""

    def gather(whole, shard, group, async_op):
        kept = shard.clone()
        whole.fill_(torch.nan)
        return SimpleNamespace(wait=lambda: dist.all_gather_into_tensor(whole, kept, group))

    def reduce(shard, whole, group, async_op):
        kept = whole.clone()
        whole.fill_(torch.nan)
        return SimpleNamespace(wait=lambda: dist.reduce_scatter_tensor(shard, kept, group=group))

    fsdp.dist = SimpleNamespace(all_gather_into_tensor=gather, reduce_scatter_tensor=reduce, all_reduce=dist.all_reduce)


def with_dirty_buffers_and_layers_that_run_twice_or_never():
    allocate = fsdp._Bucket._allocate_gradients

    def allocate_nans(bucket):
        is_new = not bucket._gradients.untyped_storage().nbytes()
        allocate(bucket)
        if is_new:
            bucket._gradients.fill_(torch.nan)

    def forward(mlp, x, dropout_seeds=None):
        mlp.fc2(mlp.activate(mlp.fc1(x)))  # This result is not used.
        return mlp.fc1(mlp.fc1(x)[..., :32])[..., :32] + x @ mlp.fc1.weight[:32]

    fsdp._Bucket._allocate_gradients = allocate_nans
    dense.FeedForward.forward = forward


@pytest.mark.parametrize(
    "train", [{}, {"deterministic": True}, pytest.param({"compile": True}, marks=pytest.mark.slow)], ids=name
)
def test_a_matmul_that_clears_its_own_gradient_may_run_any_number_of_times(train):
    model, tamper = LLAMA | {"num_layers": 2}, with_dirty_buffers_and_layers_that_run_twice_or_never
    ours = observe(small_config(model, FULL | {"data": 2}, train), tamper)
    assert not ours.gradients[0]["decoder.layers.0.mlp.fc2.weight"].any()
    assert_parity(ours, observe(small_config(model), tamper))


@cache
def one_process(model):
    return observe(small_config(MODELS[model]))


@pytest.mark.parametrize(
    ("models", "layout", "tamper"),
    [
        (list(MODELS), {}, None),
        (list(MODELS), {"data": 2}, act_only_when_waited_for),
        (["gpt2", "moe"], {"data": 4, "shard_size": 2}, None),
        (["gpt2", "retro"], SEQUENCE | {"data": 2}, None),
        (["moe"], {"expert": 2, "data": 2, "tensor": 2}, None),
        (["gpt2", "moe"], {"context": 2, "pipeline": 2, "virtual_pipeline": 2}, act_only_when_waited_for),
    ],
    ids=lambda value: name(value) if isinstance(value, dict) else "+".join(value) if isinstance(value, list) else "",
)
def test_a_layout_matches_one_process(models, layout, tamper):
    configs = [small_config(MODELS[model], FULL | layout) for model in models]
    for model, ours in zip(models, observe_all(configs, tamper), strict=True):
        assert_identical(ours.before, one_process(model).before)
        assert_parity(ours, one_process(model))


@pytest.mark.slow
def test_so_does_every_option():
    choices = every.FUNCTION | every.COMPUTATION | every.EMBEDDING | {"layers": [{}], "mask": RETRO_CHOICES["mask"]}
    models = covering(choices, random.Random(0)) + covering(RETRO_CHOICES, random.Random(1))[:4]
    models = [
        {"max_position_embeddings": None if "position_embedding_type" in model else 16} | model for model in models
    ]
    ours, references = (
        observe_all([small_config(model, layout, {"micro_batch_size": 4}) for model in models], steps=2)
        for layout in (FULL | {"data": 2}, {})
    )
    for observed, reference in zip(ours, references, strict=True):
        assert_parity(observed, reference)


@pytest.mark.slow
def test_so_do_compiled_and_recomputed_blocks():
    model = LLAMA | every.FULL | {"activations_checkpoint_method": "block"}
    ours = observe(small_config(model, FULL | {"data": 2}, {"compile": True}), act_only_when_waited_for)
    assert_parity(ours, observe(small_config(model)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_give_the_first_step_of_whole_weights(precision):
    ours, whole = (observe(small_config(GPT2, layout, {"precision": precision})) for layout in (FULL | {"data": 2}, {}))
    assert ours.losses[0] == pytest.approx(whole.losses[0], rel=1e-6)
    assert ours.norms[0] == pytest.approx(whole.norms[0], rel=1e-5)
    assert ours.losses == pytest.approx(whole.losses, rel=2**-7)


def without_the_sum_across_groups():
    fsdp.FullySharded.finish_grad_sync = lambda self, **_: None


def with_the_final_norm_in_the_first_segment():
    segments = LanguageModel.segments

    def wrong(self):
        weights = segments(self)
        weights[self].append(weights[self.decoder.final_norm].pop(0))
        return weights

    LanguageModel.segments = wrong


@pytest.mark.parametrize("fault", [without_the_sum_across_groups, with_the_final_norm_in_the_first_segment])
def test_parity_notices_a_fault(fault):
    with pytest.raises(AssertionError):
        assert_parity(observe(small_config(GPT2, FULL | {"data": 2, "shard_size": 1}), fault), one_process("gpt2"))


def whole_blocks(world, config):
    """List the blocks with whole weights, and those with whole gradients, whenever a pass goes through an MLP."""
    trainer, seen = randomised_trainer(world, config), []
    (stage,) = trainer.pipeline.wrapped
    buckets = [bucket for (bucket,) in stage._segments[1:-1]]

    def look(*_):
        sizes = [
            [flat.untyped_storage().nbytes() for flat in (bucket._weights, bucket._gradients)] for bucket in buckets
        ]
        seen.append(tuple([n for n, size in enumerate(sizes) if size[kind]] for kind in (0, 1)))

    def look_in_both_passes(module, inputs, y):
        look()
        y.register_hook(look)

    for block in trainer.stages[0].decoder.layers:
        block.mlp.register_forward_hook(look_in_both_passes)
    look()
    trainer.compute_gradients(1, share_of_batch(world, config, 1))
    look()
    return seen


def test_a_block_is_whole_only_while_it_or_its_neighbour_runs():
    config = small_config(LLAMA, FULL | {"data": 2}, {"micro_batch_size": 4})
    forward = [([0, 1], [0]), ([1, 2], [1]), ([2, 3], [2]), ([3], [3])]
    backward = [([2, 3], [3]), ([1, 2], [2, 3]), ([0, 1], [1, 2]), ([0], [0, 1])]
    assert run_ranks(config.parallel, whole_blocks, config) == [[([], []), *forward, *backward, ([], [])]] * 2
