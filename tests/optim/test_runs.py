"""Update rules and shardings in whole runs: what they store, and where that resumes."""

import re
from functools import partial
from pathlib import Path

import pytest

from shardwright.registry import OPTIMIZERS
from tests.support import (
    FOUR_LAYERS,
    FOUR_MICRO_BATCHES,
    ROOT,
    SMALL_RUN,
    assert_identical,
    assert_tensors_agree,
    column,
    stored_tensors,
)

MUON, FULL = "optim.name=muon", "parallel.shard=full"
PLUGIN = re.findall(r"```python\n(.*?)```", (ROOT / "docs/optimizers.md").read_text(), re.DOTALL)[0]


def assert_same_run(ours, theirs):
    assert column(ours) == pytest.approx(column(theirs), rel=1e-5)
    assert column(ours, "val_loss")[-1] == pytest.approx(column(theirs, "val_loss")[-1], rel=1e-5)
    assert_tensors_agree(stored_tensors(ours, 6), stored_tensors(theirs, 6))


def test_a_muon_run_resumes_on_other_layouts_and_shardings(train):
    train = partial(train, settings=[*SMALL_RUN, FOUR_LAYERS])
    assert "Muon with fused AdamW" in train("one", MUON).out
    train("many", MUON, "parallel.tensor=2", "parallel.data=2", "train.stop_at=2")
    assert "Stages  of 3, 1 layers" in train("many", MUON, "parallel.pipeline=2", "train.stop_at=3").out
    in_groups = [FULL, "parallel.data=4", "parallel.shard_size=2", FOUR_MICRO_BATCHES]
    assert "fully sharded over 2" in train("many", MUON, *in_groups, "train.stop_at=5").out
    train("many", MUON)
    assert_same_run("many", "one")
    kinds = {key for key in stored_tensors("one", 6) if key.endswith(("0.attention.qkv.weight", "words.weight"))}
    assert kinds == {
        *(f"{kind}/decoder.layers.0.attention.qkv.weight" for kind in ("weight", "momentum")),
        *(f"{kind}/embedding.words.weight" for kind in ("weight", "exp_avg", "exp_avg_sq")),
    }

    for flags in ([], ["run.allow_changes=true"]):
        refusal = train("one", *flags, "train.steps=8", ok=False).err
        assert "has the state of optim.name=muon, and not of adamw" in refusal
    assert "optim.name=muon" in train("fork", "resume_from=one", "train.steps=8", ok=False).err
    train("anew", "train.steps=1", *refusal.split()[-2:])
    assert column("anew")[0] < column("one")[0] - 0.3


def test_a_resume_with_both_is_exact_in_bf16_with_dropout(train):
    settings = [MUON, FULL, "parallel.data=2", "train.precision=bf16", "model.hidden_dropout=0.1", FOUR_MICRO_BATCHES]
    train("whole", *settings)
    train("halves", *settings, "train.stop_at=3")
    train("halves", *settings)
    assert_identical(stored_tensors("halves", 6), stored_tensors("whole", 6))


def test_a_plugins_rule_is_sharded_and_stored_like_ours(train, monkeypatch, tmp_path):
    Path("plain_sgd.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(OPTIMIZERS, "_entries", dict(OPTIMIZERS))  # so that later tests do not find it
    settings = ["plugins=[plain_sgd]", "optim.name=sgd", "+optim.options.momentum=0.5"]
    train("one", *settings)
    train("many", *settings, FULL, "parallel.data=2", "train.stop_at=3")
    assert "optim.options.momentum was 0.5 and is now 0.9" in train("many", *settings[:2], ok=False).err
    train("many", *settings, "parallel.tensor=2")
    assert_same_run("many", "one")
    assert stored_tensors("many", 6)["velocity/decoder.final_norm.weight"].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optim.name=moun", "optim.name must be adamw or muon, not"),
        ("+optim.options.momentum=0.9", "has no optim.options.momentum"),
        ("optim.name=muon +optim.options.momentum=1", "optim.options.momentum must be"),
        ("parallel.shard_size=2", "has no effect with parallel.shard=optimizer"),
        ("parallel.shard=full parallel.data=4 parallel.shard_size=3", "2 or 4 would work"),
    ],
)
def test_a_mistake_is_named(train, settings, message):
    assert message in train("run", *settings.split(), ok=False).err
