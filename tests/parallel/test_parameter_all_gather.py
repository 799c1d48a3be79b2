"""Weights that arrive during the forward pass. Over gloo they are there so soon that a missing wait would not show."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardwright.launch.local import run_ranks
from shardwright.models.language_model import LanguageModel
from shardwright.parallel import mcore, parameter_all_gather
from shardwright.verify.parity import randomised_trainer, snapshot
from tests.observe import assemble, assert_parity, model_pieces, observe, share_of_batch
from tests.options import FULL, MIXTRAL, RETRO
from tests.support import GPT2, LLAMA, assert_identical, small_config

EVENTS = []
SIZE = {"micro_batch_size": 2}


def arrive_only_when_waited_for():
    """Make weights NaN until they are waited for. Each has a bucket of its own, so no wait brings in the next."""
    original = mcore.DistributedDataParallelConfig
    mcore.DistributedDataParallelConfig = lambda **options: original(**options | {"bucket_size": 1})

    def gather(whole, shard, group, async_op):
        kept = shard.clone()
        whole.data.fill_(torch.nan)
        EVENTS.append("start")
        return SimpleNamespace(
            wait=lambda: EVENTS.append("wait") or dist.all_gather_into_tensor(whole.data, kept, group)
        )

    mark_stale = parameter_all_gather.ParameterAllGather.mark_stale

    def mark_stale_and_spoil(self):
        mark_stale(self)
        for _, whole, group in self._buckets:
            for rank, part in enumerate(whole.data.chunk(group.size())):
                if rank != group.rank():
                    part.fill_(torch.nan)

    parameter_all_gather.dist = SimpleNamespace(all_gather_into_tensor=gather)
    parameter_all_gather.ParameterAllGather.mark_stale = mark_stale_and_spoil


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (GPT2 | {"num_layers": 2, "output_bias": True}, {"data": 2}),
        (LLAMA | RETRO | {"position_embedding_type": "kerple", "transformer_block_type": "post_ln"}, {"data": 2}),
        (LLAMA | MIXTRAL | FULL | {"num_layers": 2}, {"data": 2, "tensor": 2, "expert": 2}),
        (GPT2, {"data": 2, "pipeline": 2, "virtual_pipeline": 2}),
    ],
    ids=["tied", "retro", "mixture", "interleaved"],
)
def test_no_weight_is_read_before_it_has_arrived(model, layout):
    assert_parity(observe(small_config(model, layout), arrive_only_when_waited_for), observe(small_config(model)))


def with_the_embedding_named_as_late():
    arrive_only_when_waited_for()
    LanguageModel.segments = lambda self: {self.decoder.final_norm: list(self.parameters())}


def test_parity_notices_a_weight_that_is_read_too_early():
    with pytest.raises(AssertionError):
        observe(small_config(GPT2, {"data": 2}), with_the_embedding_named_as_late)


def after_a_step(world, config):
    arrive_only_when_waited_for()
    trainer, batch = randomised_trainer(world, config), share_of_batch(world, config, 1)
    for block in trainer.pipeline.stages[0].decoder.layers:
        block.register_forward_hook(lambda *_: EVENTS.append("block"))
    trainer.update(trainer.compute_gradients(1, batch), 0.01)
    saved = snapshot(trainer.optimizer.pieces("weight"))
    EVENTS.clear()
    losses = [trainer.evaluate([batch.map(torch.Tensor.numpy)]) for _ in range(2)]
    return saved, model_pieces(trainer), losses, EVENTS


def test_a_checkpoint_needs_no_gathering_and_an_evaluation_overlaps_it():
    config = small_config(LLAMA, {"data": 2}, {"micro_batch_size": 4})
    saved, used, losses, events = zip(*run_ranks(config.parallel, after_a_step, config), strict=True)
    assert_identical(assemble(saved), assemble(used))
    assert all(first == second for first, second in losses)
    before_blocks = " ".join(events[0]).split("block")
    assert ["wait" in part for part in before_blocks] == [True] * 5 + [False] * 4
    assert before_blocks[0].count("start") == before_blocks[0].count("wait") + 1  # one is under way during a block
