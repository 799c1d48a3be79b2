"""Dropout's masks. test_options.py compares every layout with one process while they are on."""

import pytest
import torch

from shardwright.kernels.dropout import DropoutMask, dropout_mask
from shardwright.launch.local import run_ranks
from shardwright.parallel.randomness import sample_seeds
from tests.observe import assert_parity, observe_all, randomised_trainer, share_of_batch
from tests.options import RETRO, TOP_2, dropouts_of, name
from tests.support import GPT2, small_config

DROPOUTS = ("hidden_dropout", "attention_dropout", "ffn_dropout")
EXPERTS = GPT2 | TOP_2 | {"moe_frequency": 2, "moe_shared_experts": 1}
MODELS = [model | dropouts_of(model) for model in (EXPERTS | {"mtp_num_layers": 2}, GPT2 | RETRO)]


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_elements_are_dropped_independently_and_the_mean_stays(probability):
    size = 1000
    kept = dropout_mask(probability, sample_seeds(0, 1, torch.arange(size)), size).apply(torch.ones(size, size))
    assert kept.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert kept.mean().item() == pytest.approx(1, abs=4 / size)

    def correlations(x):
        """Return the correlations of all pairs of rows, in standard deviations."""
        x = (x - 1) / (probability / (1 - probability)) ** 0.5
        return (x @ x.T / size**0.5)[~torch.eye(size, dtype=torch.bool)]

    torch.manual_seed(0)
    pytorchs = correlations(torch.nn.functional.dropout(torch.ones(size, size), probability))
    for ours in map(correlations, (kept, kept.T)):
        assert ours.std().item() == pytest.approx(pytorchs.std().item(), abs=0.02)
        assert ours.abs().max() < pytorchs.abs().max() + 1


def keys_of_all_rows(world, config):
    rows, apply = [], DropoutMask.apply
    DropoutMask.apply = lambda mask, x: rows.append(mask.rows.flatten()) or apply(mask, x)
    trainer = randomised_trainer(world, config)
    for step in (1, 2):
        trainer.compute_gradients(step, share_of_batch(world, config, 0))
    return torch.cat(rows)


@pytest.mark.parametrize("model", MODELS, ids=["moe with mtp", "retro"])
def test_no_two_steps_samples_layers_heads_or_tokens_share_a_mask(model):
    config = small_config(model)
    (keys,) = run_ranks(config.parallel, keys_of_all_rows, config)
    by_chance = len(keys) ** 2 / 2**33
    assert len(keys) > 5000
    assert len(keys) - len(keys.unique()) <= 3 + 3 * by_chance


@pytest.mark.parametrize("layout", [{}, {"data": 2, "tensor": 2}], ids=name)
def test_the_micro_batch_size_changes_no_mask(layout):
    ours = observe_all([small_config(model, layout, {"micro_batch_size": 2}) for model in MODELS], steps=2)
    whole = observe_all([small_config(model, {}, {"micro_batch_size": 8}) for model in MODELS], steps=2)
    for observed, expected in zip(ours, whole, strict=True):
        assert_parity(observed._replace(metrics=()), expected._replace(metrics=()))  # the experts' losses depend on it


def losses(world, configs):
    results = []
    for config in configs:
        trainer, batch = randomised_trainer(world, config), share_of_batch(world, config, 0)
        evaluated, _ = trainer.evaluate([batch.map(torch.Tensor.numpy)])
        results.append((evaluated, trainer.compute_gradients(1, batch).loss))
    return results


def test_each_dropout_acts_in_training_only():
    configs = [small_config(GPT2), *(small_config(GPT2 | {name: 0.5}) for name in DROPOUTS)]
    ((plain, *with_dropout),) = run_ranks(configs[0].parallel, losses, configs)
    assert plain[0] == pytest.approx(plain[1], rel=1e-6)
    for evaluated, trained in with_dropout:
        assert evaluated == plain[0]
        assert trained != pytest.approx(plain[1], rel=1e-4)
