"""Whole runs of mixtures: across layouts, from a dense checkpoint, and with what a checkpoint must keep."""

from pathlib import Path

import pytest
import torch

from shardwright.models.ffn.moe.router import Router
from tests.support import (
    FOUR_LAYERS,
    FOUR_MICRO_BATCHES,
    ROOT,
    assert_identical,
    assert_tensors_agree,
    column,
    python,
    rows,
    stored_tensors,
)

MIXTRAL = ["moe=mixtral", "model.num_moe_experts=4"]
DEEPSEEK = [
    "moe=deepseek",
    "model.num_moe_experts=8",
    "model.moe_ffn_hidden_size=12",
    "model.moe_bias_update_rate=0.02",
]
EIGHT_RANKS = ["parallel.tensor=2", "parallel.pipeline=2", "parallel.expert=2"]


@pytest.mark.parametrize("style", [MIXTRAL, DEEPSEEK], ids=["mixtral", "deepseek"])
@pytest.mark.slow
def test_eight_ranks_follow_one_process_which_resumes_their_checkpoint(train, style):
    style = [*style, FOUR_LAYERS, FOUR_MICRO_BATCHES]
    train("one", *style)
    assert "8 × CPU rank: data 2 with expert 2" in train("many", *style, *EIGHT_RANKS, "train.stop_at=3").out
    train("many", *style, "train.stop_at=4")
    train("many", *style, "parallel.expert=4", "train.stop_at=5")
    train("many", *style, "parallel.context=2", "model.activations_checkpoint_granularity=full")
    for key in ("loss", "grad_norm", "moe_aux_loss/3", "moe_z_loss/0", "moe_imbalance/2"):
        assert column("many", key) == pytest.approx(column("one", key), rel=1e-5)
    assert column("many", "val_loss")[-1] == pytest.approx(column("one", "val_loss")[-1], rel=1e-5)
    assert_tensors_agree(stored_tensors("many", 6), stored_tensors("one", 6))


@pytest.mark.parametrize("layout", [["parallel.expert=2", "parallel.tensor=2"], ["parallel.context=2"]], ids=" ".join)
def test_a_resume_with_dropout_is_exact(train, layout):
    settings = [*DEEPSEEK, *layout, *(f"model.{name}_dropout=0.1" for name in ("hidden", "attention", "moe"))]
    train("whole", *settings)
    train("halves", *settings, "train.stop_at=3")
    train("halves", *settings)
    assert column("halves") == column("whole")
    assert_identical(stored_tensors("halves", 6), stored_tensors("whole", 6))


def test_frozen_and_shared_tensors_resume_in_another_split(train):
    model = ["model.position_embedding_type=relative", "model.freeze_embedding=true", "model.output_bias=true"]
    train("one", *model)
    train("many", *model, "parallel.pipeline=2", "parallel.data=2", "train.stop_at=2")
    train("many", *model, "parallel.tensor=2", "model.embedding_split=hidden", "train.stop_at=4")
    train("many", *model, "parallel.tensor=2", "model.embedding_split=replicated")
    tensors = stored_tensors("many", 6)
    assert_tensors_agree(tensors, stored_tensors("one", 6))
    assert [name for name in tensors if "embedding" in name] == ["weight/embedding.words.weight"]

    thawed = [model[0], model[2], "train.steps=8"]
    assert "was frozen" in train("fork", *thawed, "resume_from=one", ok=False).err
    train("anew", *thawed, "init_from=one", "train.stop_at=1")
    assert "exp_avg/embedding.words.weight" in stored_tensors("anew", 1)


def test_documents_end_at_the_tokenizers_end_token(train):
    """With the mask, the first step differs only because some of its samples span two documents."""
    for name, value in (("open", "false"), ("masked", "true")):
        train(name, f"model.reset_attention_mask={value}", "train.steps=1", "train.seq_length=64")
    assert column("masked") != pytest.approx(column("open"), rel=1e-6)


@pytest.mark.parametrize(
    ("model", "mixture"),
    [
        ([], [*MIXTRAL, "parallel.expert=2", "parallel.tensor=2"]),
        (
            ["model.bias=true", "model.transformer_block_type=normformer"],
            ["moe=deepseek", "model.num_moe_experts=5", "model.moe_frequency=2", "parallel.data=2"],
        ),
    ],
    ids=["mixtral", "deepseek"],
)
def test_an_upcycled_mixture_starts_at_the_dense_loss_and_its_experts_part(train, trained, model, mixture):
    trained("dense", *model)
    train("continued", "init_from=dense", "train.stop_at=1")
    upcycle = ["recipe=upcycle", "init_from=dense", *mixture]
    train("mixture", *upcycle, "train.stop_at=3")
    assert column("mixture")[0] == pytest.approx(column("continued")[0], rel=1e-6)
    assert column("mixture")[0] < column("dense")[0] - 0.3

    assert "Resuming from" in train("mixture", *upcycle).out
    experts = stored_tensors("mixture", 6)["weight/decoder.layers.1.mlp.experts.fc2.weight"].split(32)
    assert not any(expert.equal(experts[0]) for expert in experts[1:])


def send_every_token_to_one_expert(world):
    logits = torch.tensor([9.0, 0, 0, 0])
    choose = Router.choose
    Router.choose = lambda self, own, *arguments: choose(self, own + logits, *arguments)


def test_a_router_that_has_collapsed_is_warned_of_once(train, tamper):
    settings = [*MIXTRAL, "model.num_layers=1", "train.steps=2"]
    assert "Warning" not in train("even", *settings).out
    tamper(send_every_token_to_one_expert)
    out = train("run", *settings, "parallel.expert=2").out
    assert column("run", "moe_imbalance/0") == [2, 2]
    assert out.count("one expert got every token in layer 0") == 1


def test_upcycling_needs_a_dense_checkpoint_and_its_recipe(train, trained):
    trained("dense", "train.steps=1")
    train("mixture", *MIXTRAL, "train.steps=1")
    assert "add recipe=upcycle" in train("run", *MIXTRAL, "init_from=dense", ok=False).err
    assert "init_from=" in train("run", *MIXTRAL, "recipe=upcycle", ok=False).err
    assert "is an MoE model already" in train("run", *MIXTRAL, "recipe=upcycle", "init_from=mixture", ok=False).err
    assert "model.num_moe_experts is 4 there" in train("run", "moe=mixtral", "init_from=mixture", ok=False).err
    assert not Path("run").exists()


def test_a_mixture_keeps_its_balancing_loss_when_a_run_starts_from_it(train):
    train("mixture", *MIXTRAL, "model.moe_aux_loss_coeff=0.5", "train.steps=1")
    train("run", "init_from=mixture", "train.steps=1")
    assert "moe_aux_loss_coeff: 0.5" in Path("run/config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_the_tiny_mixture_learns_and_stays_balanced(tmp_path):
    result = python(ROOT / "train.py", "+exp=tiny_moe", "parallel.expert=2", "eval.every=1000", cwd=tmp_path)
    assert (result.code, result.err) == (0, "")
    assert "busiest expert" in result.out
    steps = rows(tmp_path / "runs/tiny_moe")
    assert steps[-1]["val_loss"] < steps[0]["loss"] - 3.5
    for layer in range(4):  # 4 is the worst, with all tokens at two of eight experts
        assert sum(step[f"moe_imbalance/{layer}"] for step in steps[-100:]) / 100 < 1.6


def test_the_layout_does_not_choose_a_micro_batch_size_that_changes_results(train):
    settings = [*MIXTRAL, "model.moe_aux_loss_coeff=1", "train.micro_batch_size=null", "model.num_layers=1"]
    train("one", *settings, "train.stop_at=2")
    train("two", *settings, "train.stop_at=2", "parallel.expert=2")
    assert column("two") == pytest.approx(column("one"), rel=1e-6)
    assert (
        "train.micro_batch_size was 1 and is now 2" in train("two", *settings, "train.micro_batch_size=2", ok=False).err
    )
