"""`train.deterministic` on real ranks: every layout against one process, bit for bit."""

from functools import cache

import pytest
import torch

from shardwright.models.decoder import DTYPES
from tests.observe import assert_parity, observe_all
from tests.options import DEEPSEEK, FULL, MIXTRAL, RETRO, dropouts_of, name
from tests.support import GPT2, LLAMA, assert_identical, small_config

MUON, ODD = {"name": "muon"}, {"hidden_size": 24, "ffn_hidden_size": 44}  # so that shards end within a vector's lanes
RUNS = [
    (GPT2 | ODD | {"mtp_num_layers": 1}, {}, {"clip_grad": 0.1}),
    (LLAMA | ODD | MIXTRAL, {}, MUON),
    (LLAMA | DEEPSEEK | FULL | {"qk_layernorm": True}, {"precision": "bf16"}, MUON),
    (GPT2 | RETRO | {"dec_cross_attention": [0, 1, 2, 3]}, {}, {}),
    (LLAMA | {"layer_pattern": ["gated_delta_net", "kda", "gqa", "gqa"], "qk_clip": 0.01}, {}, MUON),
    (LLAMA, {"precision": "fp16"}, {"z_loss": 0.01}),
]
SEQUENCE = {"tensor": 2, "sequence": True}


def runs_on(layout):
    return [run for run in RUNS if "expert" not in layout or "num_moe_experts" in run[0]]


def observed(layout, runs=None, is_exact=True):
    train = {"deterministic": is_exact, "micro_batch_size": 2}
    runs = runs or runs_on(layout)
    configs = [
        small_config(model | dropouts_of(model), layout, train | settings, optim) for model, settings, optim in runs
    ]
    return observe_all(configs, steps=2)


@cache
def reference(*kept):
    layout = dict(kept)
    return observed(layout | {"data": layout.get("expert", 1)})


def assert_same_bits(ours, theirs, dtype=torch.float32):
    for actual, expected in zip(ours.gradients, theirs.gradients, strict=True):
        assert_identical(actual, expected)
    assert (ours.losses, ours.norms, ours.metrics) == (theirs.losses, theirs.norms, theirs.metrics)
    assert all(change.any() for name, change in theirs.change.items() if "mlp" in name)
    # With FSDP, the weights that are observed have not been rounded to the model's dtype.
    assert_identical(*({name: x.to(dtype) for name, x in observation.after.items()} for observation in (ours, theirs)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kept", "changed"),
    [
        ({}, {"data": 2, "pipeline": 2, "virtual_pipeline": 2}),
        ({}, {"data": 4, "shard": "full", "shard_size": 2}),
        slow({}, {"data": 4}),
        slow({}, {"data": 2, "pipeline": 2, "shard": "full"}),
        slow(SEQUENCE, {"data": 2, "pipeline": 2}),
        slow({"expert": 2}, {"data": 4}),
    ],
    ids=name,
)
def test_a_layout_has_the_bits_of_the_smallest(kept, changed):
    for run, ours, theirs in zip(runs_on(kept), observed(kept | changed), reference(*kept.items()), strict=True):
        assert_same_bits(ours, theirs, DTYPES[run[1].get("precision", "fp32")])


def test_it_is_the_default_modes_run_to_rounding():
    runs = [run for run in RUNS if not run[1]]
    exact = [observation for observation, run in zip(reference(), RUNS, strict=True) if not run[1]]
    for ours, theirs in zip(exact, observed({}, runs, is_exact=False), strict=True):
        assert_parity(ours, theirs)


def test_the_default_mode_does_not_give_the_same_bits():
    one, two = (observed({"data": size}, RUNS[1:2], is_exact=False)[0] for size in (1, 2))
    assert_parity(one, two)
    with pytest.raises(AssertionError):
        assert_same_bits(one, two)
