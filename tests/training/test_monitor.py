"""Health metrics, against plain PyTorch and transformers, and on other layouts."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from shardwright.tools import convert
from shardwright.training.step_samples import samples_of_step
from tests.data.support import json_lines
from tests.support import FOUR_LAYERS, FOUR_MICRO_BATCHES, column, make_documents, rows, stored_tensors

KINDS = ("grad_norm", "weight_norm", "update_norm", "activation_rms", "attention_logit", "loss")


@pytest.fixture
def settings(text, tokenizer, call):
    Path("other.jsonl").write_text(json_lines(make_documents(40, seed=1)))
    data = [f"data.path=[{text},other.jsonl]", f"data.tokenizer={tokenizer}", "model.init_method_std=0.2"]
    return [*data, "train.steps=2", "train.health_every=2", "checkpoint.every=1"]


def health(run):
    return {key: x for key, x in rows(run)[-1].items() if "/" in key and key.partition("/")[0] in KINDS}


def test_they_are_what_transformers_and_the_checkpoints_give(train, call, settings, monkeypatch):
    train("run", *settings, FOUR_LAYERS)
    assert call(convert.main, "run/checkpoints/step_00000001", "hf", "--to", "hf", "--dtype", "float32").code == 0
    model = AutoModelForCausalLM.from_pretrained("hf", attn_implementation="eager")
    samples, logits, outputs = list(samples_of_step(Path("run"), 2)), [], []
    attend = modeling_llama.eager_attention_forward

    def spy(module, query, key, *rest, scaling, **options):
        scores = query[0] @ key[0].repeat_interleave(2, 0).mT * scaling
        logits.append(scores[:, torch.ones(16, 16, dtype=torch.bool).tril()].max().item())
        return attend(module, query, key, *rest, scaling=scaling, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", spy)
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, y: outputs.append(y[0].square().mean().sqrt().item()))
    tokens = torch.tensor([sample.tokens for sample in samples])
    losses = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:], reduction="none").mean(1)
    losses.mean().backward()

    def norm(tensors):
        return torch.cat([each.flatten() for each in tensors]).norm().item()

    wanted, (old, new) = {}, (stored_tensors("run", step) for step in (1, 2))
    for source in {sample.source for sample in samples}:
        wanted[f"loss/{source}"] = losses[[sample.source == source for sample in samples]].mean().item()
    for n, layer in enumerate(model.model.layers):
        names = [name for name in new if re.match(rf"weight.decoder\.layers\.{n}\.", name)]
        wanted |= {f"activation_rms/{n}": outputs[n], f"attention_logit/{n}": logits[n]}
        wanted[f"grad_norm/{n}"] = norm(each.grad for each in layer.parameters())
        wanted[f"weight_norm/{n}"] = norm(new[name] for name in names)
        wanted[f"update_norm/{n}"] = norm(new[name] - old[name] for name in names)
    found = health("run")
    assert len(wanted) == 22
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
    parts = torch.tensor([x for key, x in found.items() if key.startswith("grad_norm/")])
    assert parts.norm().item() == pytest.approx(column("run", "grad_norm")[-1], rel=1e-5)
    assert not any("/" in key for key in rows("run")[0])


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (["model.sliding_window=5", "model.reset_attention_mask=true"], "tensor=2 sequence=true context=2"),
        (
            ["moe=deepseek", "model.num_moe_experts=8", FOUR_LAYERS, FOUR_MICRO_BATCHES],
            "pipeline=2 virtual_pipeline=2 data=2 expert=2 shard=full",
        ),
    ],
    ids=["tensor", "pipeline"],
)
def test_they_are_equal_on_every_layout_and_change_no_step(train, settings, model, layout):
    train("one", *settings, *model)
    train("split", *settings, *model, *(f"parallel.{each}" for each in layout.split()))
    train("unwatched", *settings, *model, "train.health_every=0")
    assert {key.partition("/")[0] for key in health("one")} == set(KINDS)
    assert health("split") == pytest.approx(health("one"), rel=1e-4)
    assert not health("unwatched")
    assert column("unwatched", "val_loss") == column("one", "val_loss")


def slow_down_rank_1(world):
    from shardwright.training import monitor

    class Clock:
        """Each reading is a second after the last, and on rank 1 three."""

        now = 0

        def perf_counter(self):
            self.now += 3 if world.rank == 1 else 1
            return self.now

    monitor.time = Clock()


def test_the_slowest_rank_is_named(train, tamper):
    tamper(slow_down_rank_1)
    train("run", "parallel.data=2", "train.steps=2", "train.health_every=2")
    assert (column("run", "slowest_rank"), column("run", "slowest_rank_ratio")) == ([None, 1], [None, 3])
