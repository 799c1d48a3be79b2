"""`optim.groups` against PyTorch's AdamW with parameter groups, and what is refused."""

from functools import cache
from pathlib import Path

import pytest
import torch

from tests.observe import assert_parity, observe, observe_all
from tests.options import name
from tests.support import GPT2, assert_tensors_agree, small_config, stored_tensors

GROUPS = [
    {"pattern": "decoder.layers.[01].*", "freeze": True},
    {"pattern": "decoder.layers.1.mlp.*", "freeze": False, "lr_scale": 3},
    {"pattern": "*.bias", "weight_decay": 0.5},
    {"pattern": "embedding.words.weight", "lr_scale": 0.25, "weight_decay": 0},
]


def rate_and_decay(key, tensor):
    if key == "embedding.words.weight":
        return 0.0025, 0
    return 0.03 if "layers.1.mlp." in key else 0.01, 0.5 if key.endswith(".bias") else 0.1 * (tensor.ndim > 1)


@cache
def one_process(rule):
    return observe(small_config(GPT2, optim={"name": rule, "groups": GROUPS}))


def test_each_parameter_gets_the_last_setting_that_matches_it():
    ours = one_process("adamw")
    frozen = {key for key in ours.before if "layers.0." in key or ("layers.1." in key and ".mlp." not in key)}
    assert ours.gradients[0].keys() == ours.before.keys() - frozen
    weights = {key: tensor.clone() for key, tensor in ours.before.items()}
    groups = [
        {"params": [tensor], **dict(zip(("lr", "weight_decay"), rate_and_decay(key, tensor), strict=True))}
        for key, tensor in weights.items()
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-3)
    for gradients, norm in zip(ours.gradients, ours.norms, strict=True):
        for key, gradient in gradients.items():
            weights[key].grad = gradient / max(norm, 1)
        adam.step()
    assert_tensors_agree(ours.change, {key: weights[key] - ours.before[key] for key in weights})


def test_muon_takes_a_groups_rate_and_decay():
    key, tuned = "decoder.layers.2.mlp.fc1.weight", [{"pattern": "*.2.mlp.*", "lr_scale": 3, "weight_decay": 0.5}]
    plain, ours = (
        observe_all([small_config(GPT2, optim={"name": "muon", "groups": groups})], steps=1)[0]
        for groups in (None, tuned)
    )
    direction = plain.change[key] + 0.01 * 0.1 * plain.before[key]
    assert_tensors_agree({key: ours.change[key]}, {key: 3 * direction - 0.03 * 0.5 * ours.before[key]})


@pytest.mark.parametrize("layout", [{"pipeline": 4}, {"shard": "full", "data": 2, "pipeline": 2}], ids=name)
def test_a_layout_matches_one_process(layout):
    assert_parity(observe(small_config(GPT2, layout, optim={"name": "muon", "groups": GROUPS})), one_process("muon"))


@pytest.mark.parametrize("shard", ["optimizer", "full"])
def test_the_first_stage_may_have_nothing_to_train(shard):
    optim = {"name": "muon", "groups": [{"pattern": "*", "freeze": True}, {"pattern": "*.3.mlp.*", "freeze": False}]}
    layout = {"pipeline": 2, "data": 2, "shard": shard}
    assert_parity(observe(small_config(GPT2, layout, optim=optim)), observe(small_config(GPT2, optim=optim)))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("[{pattern:decoder.layers.0.mlp.fc3.weight,lr_scale:2}]", "the nearest are decoder.layers.0.mlp.fc"),
        ("[{pattern:final_norm,lr_scale:2}]", "whole name; the nearest are decoder.final_norm.weight"),
        ("[{pattern:*,freeze:true}]", "freezes every parameter"),
        ("[{pattern:*.0.*,freeze:true},{pattern:*.0.mlp.*,lr_scale:2}]", "matches only parameters that are frozen"),
        ("[{pattern:*,freeze:true,lr_scale:2}]", "have no effect"),
        ("[{pattern:*}]", "changes nothing"),
        ("[{pattern:*,lr:2}]", "lr_scale: a number (at least 0)"),
        ("[embedding]", "each entry {pattern: text"),
    ],
)
def test_a_mistake_is_refused_before_the_run_has_a_folder(train, groups, message):
    assert message in train("run", f"optim.groups={groups}", ok=False).err
    assert not Path("run").exists()


def test_a_frozen_weight_has_no_state_and_thaws_only_in_a_new_run(train):
    frozen = "optim.groups=[{pattern:decoder.layers.0.*,freeze:true}]"
    train("run", frozen, "train.stop_at=2")
    assert {key.partition("/")[0] for key in stored_tensors("run", 2) if "layers.0." in key} == {"weight"}
    refusal = train("run", "run.allow_changes=true", ok=False).err
    assert f"goes on only with {frozen}" in refusal
    assert "init_from=run/checkpoints/step_00000002" in refusal
    train("run", frozen.replace(".0.", ".?."), "run.allow_changes=true")
    before, after = stored_tensors("run", 6), stored_tensors("run", 2)
    assert [
        key for key in before if key.startswith("weight/decoder.layers") and not before[key].equal(after[key])
    ] == []
