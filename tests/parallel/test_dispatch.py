"""Expert dispatch: what goes over the wire, in which order, and under the most uneven loads."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.conf.model_schema import ModelConfig
from shardwright.launch.failures import report_of
from shardwright.launch.local import run_ranks
from shardwright.models.ffn.moe import experts, router
from shardwright.models.ffn.moe.loads import ranks_per_token
from shardwright.models.ffn.moe.permutation import permutation_of
from shardwright.verify.parity import randomised_trainer
from tests.observe import assert_parity, observe, share_of_batch
from tests.options import FULL, MIXTRAL, name
from tests.support import GPT2, LLAMA, small_config

EXPERT = {"expert": 2, "data": 2}
EIGHT = LLAMA | MIXTRAL | {"num_layers": 1, "num_moe_experts": 8, "moe_top_k": 4}
ONE_MICRO_BATCH = {"micro_batch_size": 4}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 9), st.integers(1, 5), st.integers(0, 3), st.integers(0, 999))
def test_a_permutation_equals_a_product_with_its_one_hot_matrix(tokens, destinations, spare, seed):
    torch.manual_seed(seed)
    goes_to = torch.rand(tokens, destinations) < torch.rand(())
    pairs = [(to, token) for to in range(destinations) for token in range(tokens) if goes_to[token, to]]
    spare *= tokens > 0
    if tokens and not pairs:
        spare += 1  # A caller with tokens always has a row.
    rows = permutation_of(goes_to, int(max(goes_to.sum(1), default=0)), torch.arange(len(pairs) + spare))
    one_hot = torch.zeros(len(pairs) + spare, tokens, dtype=torch.float64)
    for row, (_, token) in enumerate(pairs):
        one_hot[row, token] = 1
    x, y = (torch.randn(count, 3, dtype=torch.float64, requires_grad=True) for count in (tokens, len(one_hot)))
    poisoned = y.where(one_hot.any(1, keepdim=True), torch.nan)  # Spare rows may hold anything.

    assert rows.rows_per_destination.tolist() == [*goes_to.sum(0)[:-1], goes_to[:, -1].sum() + spare]
    assert torch.equal(rows.permute(x)[: len(pairs)], (one_hot @ x)[: len(pairs)])
    assert torch.allclose(torch.autograd.grad(rows.permute(x), x, poisoned)[0], one_hot.T @ y)
    assert torch.allclose(rows.combine(poisoned), one_hot.T @ y)
    assert torch.equal(torch.autograd.grad(rows.combine(poisoned), y, x)[0], one_hot @ x)
    values = torch.randn(tokens, destinations, 1)
    assert rows.permute_pairs(values).flatten().tolist() == [values[t, to].item() for to, t in pairs] + [0] * spare


def test_the_expected_copies_of_a_token_are_those_of_random_choices():
    torch.manual_seed(0)
    ranks = torch.rand(20_000, 128).topk(8).indices // 16
    copies = torch.zeros(20_000, 8).scatter(1, ranks, 1).sum(1).mean().item()
    shape = {"num_layers": 1, "hidden_size": 8, "ffn_hidden_size": 8, "num_attention_heads": 1}
    assert ranks_per_token(ModelConfig(**shape, num_moe_experts=128, moe_top_k=8), 8) == pytest.approx(
        copies, rel=0.005
    )


def events_of_a_step(world, config):
    """Return the starts and waits of the all-to-alls of hidden states and the experts' matmuls, and what was sent."""
    events, sent, chosen = [], [], []
    trainer = randomised_trainer(world, config)
    layer = trainer.stages[0].decoder.layers[0].mlp
    layer.router.register_forward_hook(lambda _, __, routing: chosen.append(routing.chosen))
    all_to_all, matmul = dist.all_to_all_single, experts.expert_matmul

    class Noted:
        def __init__(self, work, number):
            self.wait = lambda: events.append(f"wait {number}") or work.wait()

    def noted_all_to_all(output, rows, *args, **kwargs):
        work = all_to_all(output, rows, *args, **kwargs)
        if rows.shape[1:] != (config.model.hidden_size,):
            return work
        events.append(f"start {len(sent)}")
        sent.append(len(rows))
        return Noted(work, len(sent) - 1)

    def noted_matmul(x, weights, counts):
        y = matmul(x, weights, counts)
        if x.shape[1] == config.model.hidden_size:
            events.append("experts")
            if y.requires_grad:
                y.register_hook(lambda _: events.append("experts"))
        return y

    with (
        patch.object(dist, "all_to_all_single", noted_all_to_all),
        patch.object(experts, "expert_matmul", noted_matmul),
    ):
        trainer.compute_gradients(1, share_of_batch(world, config, 1))
    return events, sent, chosen[0]


def test_a_token_goes_once_to_each_rank_and_each_chunk_computes_while_the_other_travels():
    config = small_config(EIGHT, EXPERT, ONE_MICRO_BATCH)
    for events, sent, chosen in run_ranks(config.parallel, events_of_a_step, config):
        assert sum(sent[:2]) == chosen.unflatten(1, (2, 4)).any(2).sum() <= chosen.sum() / 2
        one_pass = (
            "start {0}, start {1}, wait {0}, experts, start {2}, wait {1}, experts, start {3}, wait {2}, wait {3}"
        )
        assert ", ".join(events) == f"{one_pass.format(0, 1, 2, 3)}, {one_pass.format(4, 5, 6, 7)}"


def test_recomputing_for_the_shared_experts_alone_leaves_no_all_to_all_in_flight():
    groups = [{"pattern": "*", "freeze": True}, {"pattern": "*shared*", "freeze": False}]
    config = small_config(EIGHT | FULL | {"moe_shared_experts": 1}, EXPERT, ONE_MICRO_BATCH, {"groups": groups})
    for events, _, _ in run_ranks(config.parallel, events_of_a_step, config):
        assert [sum(word in event for event in events) for word in ("start", "wait")] == [8, 8]


def with_all_tokens_at_the_last_expert():
    choose = router.Router.choose
    router.Router.choose = lambda self, logits, real: choose(self, logits + 99 * (torch.arange(4) == 3), real)


@pytest.mark.parametrize(
    ("layout", "compiled"),
    [
        ({"expert": 4, "data": 4, "shard": "full"}, False),
        (EXPERT | {"pipeline": 2}, False),
        pytest.param(EXPERT, True, marks=pytest.mark.slow),
    ],
    ids=name,
)
def test_with_every_token_at_one_expert_the_step_is_right(layout, compiled):
    model = GPT2 | {"num_layers": 2, "num_moe_experts": 4, "moe_router": "softmax", "moe_dropout": 0.2}
    model |= {"transformer_block_type": "normformer"}
    ours, reference = (
        observe(small_config(model, split, {"micro_batch_size": 2} | train), with_all_tokens_at_the_last_expert)
        for split, train in ((layout, {"compile": compiled}), ({}, {}))
    )
    idle, busy = reference.gradients[0]["decoder.layers.0.mlp.experts.fc1.weight"].tensor_split([3 * 48])
    assert (idle.any(), busy.any()) == (False, True)
    assert_parity(ours, reference)


def graphs_and_loads(world, config):
    trainer = randomised_trainer(world, config)
    seen = []
    for step in range(1, 5):
        trainer.update(trainer.compute_gradients(step, share_of_batch(world, config, step)), 0.1)
        load = trainer.stages[0].decoder.layers[0].mlp.dispatcher.latest_load.rows
        seen.append((torch._dynamo.utils.counters["stats"]["unique_graphs"], load))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [True, False])
def test_other_loads_compile_no_further_graph(is_fused):
    config = small_config(
        EIGHT | {"bias_activation_fusion": is_fused}, EXPERT, ONE_MICRO_BATCH | {"compile": True, "precision": "bf16"}
    )
    for seen in run_ranks(config.parallel, graphs_and_loads, config):
        graphs, loads = map(set, zip(*seen, strict=True))
        assert (len(graphs), len(loads) > 2) == (1, True)


def report_of_running_out(world, config):
    with_all_tokens_at_the_last_expert()
    trainer = randomised_trainer(world, config)
    with (
        patch.object(trainer.stages[0].output, "loss", side_effect=torch.OutOfMemoryError("CUDA out of memory.")),
        pytest.raises(torch.OutOfMemoryError) as raised,
    ):
        trainer.compute_gradients(1, share_of_batch(world, config, 1))
    return report_of(world.rank, raised.value).text


def test_running_out_of_memory_names_the_layer_and_its_load():
    model = LLAMA | {"num_layers": 2, "num_moe_experts": 4, "moe_router": "softmax", "moe_dense_layers": 1}
    config = small_config(model, EXPERT, ONE_MICRO_BATCH)
    idle, busy = run_ranks(config.parallel, report_of_running_out, config)
    assert "In MoE layer 1, this rank's experts got 128 rows in a micro-batch, which is 2.0 times an even load" in busy
    assert "MoE layer" not in idle
