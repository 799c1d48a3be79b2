"""Mixtures and context parallelism: the ways in which other trainers got them wrong."""

from functools import cache

import pytest
import torch

from shardwright.launch.local import run_ranks
from shardwright.models import attention, language_model
from shardwright.models.ffn.moe import experts, router
from shardwright.models.output import OutputLayer
from shardwright.models.scope import KeyValueCache
from shardwright.parallel import layers, pipeline
from shardwright.training.trainer import Trainer
from shardwright.verify.parity import randomised_trainer, snapshot
from tests import observe as observing
from tests.observe import assemble, assert_parity, observe, share_of_batch
from tests.options import DEEPSEEK, FULL, MIXTRAL, TOP_2, name
from tests.support import LLAMA, assert_identical, assert_tensors_agree, small_config

SEQUENCE = {"tensor": 2, "sequence": True}
EXPERT = {"expert": 2, "data": 2}
SMALL = LLAMA | {"num_layers": 2}
MODELS = {
    "mixtral": SMALL | MIXTRAL,
    "unbalanced": SMALL | TOP_2,
    "deepseek": SMALL | DEEPSEEK | {"moe_aux_loss_coeff": 0.1},
    "dense": SMALL | {"qk_layernorm": True},
    "relative": SMALL | {"position_embedding_type": "relative"},
}
ROUTER = "decoder.layers.0.mlp.router.weight"


def config_of(model, layout=None, **train):
    return small_config(MODELS[model], layout, {"micro_batch_size": 4} | train)


@cache
def one_process(model, tamper=None):
    return observe(config_of(model), tamper)


def without_the_main_loss():
    loss = OutputLayer.loss
    OutputLayer.loss = lambda self, hidden, labels, expected: loss(self, hidden, labels, 0.0)


@pytest.mark.parametrize("layout", [{"tensor": 2}, SEQUENCE, {"context": 2}, {"pipeline": 2}, EXPERT], ids=name)
def test_the_balancing_losses_have_one_strength_on_every_layout(layout):
    reference = one_process("mixtral", without_the_main_loss)
    assert reference.gradients[0][ROUTER].norm() > 0.01
    assert_parity(observe(config_of("mixtral", layout), without_the_main_loss), reference)


def gradient_of_the_mean_balancing_loss(world, config):
    """Return the router's gradient, and the documented one: of the mean over micro-batches, whatever their labels."""
    trainer = randomised_trainer(world, config)
    batch = share_of_batch(world, config, 1)
    without_the_main_loss()
    trainer.compute_gradients(1, batch)
    actual = assemble([snapshot(trainer.optimizer.pieces("grad"))])[ROUTER]
    stage, losses = trainer.pipeline.stages[0], []
    for layer in stage.decoder.layers:
        layer.mlp.router.register_forward_hook(lambda module, inputs, output: losses.append(output.loss))
    for tokens in batch.tokens:
        stage.hidden(tokens)
    return actual, torch.autograd.grad(sum(losses) / len(batch.tokens), stage.get_parameter(ROUTER))[0]


def test_that_strength_is_the_coefficients_whatever_the_accumulation():
    config = config_of("mixtral", micro_batch_size=2)
    ((actual, expected),) = run_ranks(config.parallel, gradient_of_the_mean_balancing_loss, config)
    assert_tensors_agree({ROUTER: actual}, {ROUTER: expected})


@pytest.mark.parametrize("layout", [{"tensor": 2}, EXPERT], ids=name)
def test_the_router_learns_from_the_main_loss_alone(layout):
    assert one_process("unbalanced").gradients[0][ROUTER].norm() > 0.01
    assert_parity(observe(config_of("unbalanced", layout)), one_process("unbalanced"))


def with_idle_experts():
    """Send all tokens to the first two experts, and so none to the second of two expert ranks."""
    choose = router.Router.choose
    router.Router.choose = lambda self, logits, is_real: choose(self, logits + torch.tensor([99, 99, 0, 0]), is_real)


def state_after_a_step(world, config):
    trainer = randomised_trainer(world, config)
    for step in (1, 2):
        trainer.update(trainer.compute_gradients(step, share_of_batch(world, config, step)), 0.01)
        with_idle_experts()
    return [snapshot(trainer.optimizer.pieces(kind)) for kind in ("weight", "grad", "exp_avg", "exp_avg_sq")]


@pytest.mark.parametrize("layout", [EXPERT, EXPERT | SEQUENCE], ids=name)
def test_an_expert_without_tokens_gets_a_zero_gradient_and_its_update(layout):
    ours, reference = (
        [assemble(kind) for kind in zip(*run_ranks(config.parallel, state_after_a_step, config), strict=True)]
        for config in (config_of("mixtral", layout), config_of("mixtral"))
    )
    key = "decoder.layers.1.mlp.experts.fc1.weight"
    (busy, idle), momentum = reference[1][key].chunk(2), reference[2][key].chunk(2)[1]
    assert (busy.any(), idle.any(), momentum.any()) == (True, False, True)
    for actual, expected in zip(ours, reference, strict=True):
        assert_tensors_agree(actual, expected)


def norm_of_ones(world, config):
    trainer = Trainer(world, config)
    for stage in trainer.pipeline.wrapped:
        for buffer in stage.buffers + stage.expert_parallel_buffers:
            buffer.grad_data.fill_(1)
    return float(trainer.optimizer.squared_norm().sum())


@pytest.mark.parametrize("layout", [{}, {"expert": 2, "data": 4}, EXPERT | {"tensor": 2, "context": 2}], ids=name)
def test_the_norm_counts_each_expert_once(layout):
    layer = 32 * 64 + 32 * 32 + 2 * 32 + 4 * 32 + 4 * 3 * 32 * 48
    config = config_of("mixtral", layout, micro_batch_size=2)
    assert sum(run_ranks(config.parallel, norm_of_ones, config)) == pytest.approx(
        2 * layer + 2 * 37 * 32 + 32, abs=0.01
    )


def with_labels_on_the_first_context_rank_only():
    observing.COUNTED[:] = [8, 8, 8, 8, 8, 8, 7, 3]  # as many as before


def test_a_context_rank_may_have_no_counted_token():
    tamper = with_labels_on_the_first_context_rank_only
    assert_parity(observe(config_of("dense", {"context": 2}), tamper), one_process("dense", tamper))


@pytest.mark.parametrize("layout", [{}, EXPERT | {"tensor": 2}], ids=name)
def test_recomputation_repeats_the_masks_and_counts_no_token_twice(layout):
    dropout = dict.fromkeys(("hidden_dropout", "attention_dropout", "moe_dropout"), 0.2)
    selective = {"activations_checkpoint_granularity": "selective"}
    configs = [
        small_config(MODELS["deepseek"] | dropout | recomputation, layout, {"micro_batch_size": 4})
        for recomputation in ({}, FULL, selective)
    ]
    plain, *recomputed = observing.observe_all(configs)
    assert plain.change["decoder.layers.0.mlp.router.expert_bias"].any()
    for ours in recomputed:
        assert (ours.losses, ours.metrics) == (plain.losses, plain.metrics)
        assert_parity(ours, plain)


def tallies(world, config):
    trainer = randomised_trainer(world, config)
    biases = [layer.mlp.router.expert_bias for layer in trainer.pipeline.stages[0].decoder.layers]
    before = torch.stack(biases)
    trainer.evaluate([share_of_batch(world, config, 1).map(torch.Tensor.numpy)])  # which must leave no trace
    result = trainer.compute_gradients(1, share_of_batch(world, config, 1))
    trainer.update(result, 0.01)
    counts = torch.stack([trainer.statistics[f"moe_tokens_per_expert/{layer}"] for layer in range(len(biases))])
    return counts, result.metrics, torch.stack(biases) - before


def test_the_logged_load_and_the_bias_follow_the_counts():
    options = MODELS["deepseek"] | FULL | TOP_2 | {"moe_capacity_factor": 1.0}
    config = small_config(options, EXPERT | SEQUENCE, {"micro_batch_size": 4})
    counts, metrics, change = run_ranks(config.parallel, tallies, config)[-1]
    assert counts.sum(1).tolist() == [8 * 16 * 2] * 2
    assert metrics["moe_imbalance/1"] == counts[1].max() / 64 > 1
    assert 0 < (counts[1] - 64).clamp(min=0).sum() / 256 <= metrics["moe_dropped/1"] < 0.5
    assert torch.allclose(change, 0.05 * (64 - counts).sign().float(), atol=1e-6)


def with_experts_reduced_as_dense_weights():
    layers.expert_rows = experts.expert_rows = lambda config, *shape, **declared: layers._row_split_parameter(
        config, layers.expert_group(config), shape, **declared
    )


def without_the_sum_of_partial_gradients():
    layers.all_reduce_both_ways = lambda gradient, group: gradient


def with_a_load_for_each_rank():
    router.micro_batch_group = lambda config: None


def without_the_sum_over_stages():
    pipeline.Pipeline._sum_over_stages = lambda self: None


def with_attention_within_a_context_rank():
    attention.context_group = lambda config: None


def with_balancing_losses_not_weighed_by_tokens():
    enter = language_model.LanguageModel._enter
    language_model.LanguageModel._enter = lambda self, *inputs: enter(self, *inputs[:-1], loss_weight=32)


@pytest.mark.parametrize(
    ("fault", "model", "layout"),
    [
        (with_experts_reduced_as_dense_weights, "mixtral", {"tensor": 2}),
        (without_the_sum_of_partial_gradients, "mixtral", {"tensor": 2}),
        (without_the_sum_of_partial_gradients, "dense", {"tensor": 2}),
        (with_a_load_for_each_rank, "mixtral", {"context": 2}),
        (with_balancing_losses_not_weighed_by_tokens, "mixtral", {"context": 2}),
        (without_the_sum_over_stages, "relative", {"pipeline": 2}),
        (with_attention_within_a_context_rank, "dense", {"context": 2}),
    ],
    ids=name,
)
def test_parity_notices_a_fault(fault, model, layout):
    reference = one_process(model)
    with pytest.raises(AssertionError, match="differ"):
        assert_parity(observe(config_of(model, layout), fault), reference)


def test_frozen_tables_do_not_move_and_the_output_bias_does():
    options = {"freeze_embedding": True, "output_bias": True, "max_position_embeddings": 16, "num_layers": 2}
    result = observe(small_config(options, {"pipeline": 2, "data": 2}))
    frozen = {name for name, change in result.change.items() if not change.any()}
    assert (
        frozen == {"embedding.words.weight", "embedding.positions"} == result.change.keys() - result.gradients[0].keys()
    )
    assert_identical({key: result.before[key] for key in frozen}, {key: result.after[key] for key in frozen})


def decoded_one_by_one(world, config):
    stage, tokens = randomised_trainer(world, config).pipeline.stages[0].eval(), torch.arange(1, 6)[:, None]
    cache = KeyValueCache()
    with torch.no_grad():
        return torch.cat([stage.output(stage.hidden(tokens[:last], cache)) for last in (3, 4, 5)])


def test_tensor_ranks_share_out_any_number_of_tokens():
    ours, reference = (
        run_ranks(config.parallel, decoded_one_by_one, config)[-1]
        for config in (config_of("deepseek", EXPERT | {"tensor": 2}), config_of("deepseek"))
    )
    assert_tensors_agree({"logits": ours}, {"logits": reference})
