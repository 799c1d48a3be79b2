"""examples/recurrent: a mixer that is no attention, alternating with attention."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from shardwright.launch import command
from shardwright.models.decoder import get_decoder_model
from shardwright.models.scope import KeyValueCache
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.plan.state import model_size
from shardwright.plugins import load_plugins
from shardwright.tools import convert, generate, verify
from tests.conf.test_flops import assert_flops_are_counted
from tests.launch.test_plan import assert_within_15_percent, configured
from tests.support import (
    ANY_LENGTH,
    FOUR_LAYERS,
    LLAMA,
    ROOT,
    assert_tensors_agree,
    column,
    python,
    small_config,
    stored_tensors,
)

HYBRID = LLAMA | {"layer_pattern": [{"attention": "recurrent", "options": {"expansion": 2}}, "gqa"]}
SETTINGS = ["plugins=[recurrent]", "model.layer_pattern=[recurrent,gqa]", "model.reset_attention_mask=true"]
SPLIT = ["parallel.tensor=2", "parallel.pipeline=2"]


@pytest.fixture(autouse=True)
def _plugin(forget):
    load_plugins(["recurrent"])


def build(**options):
    torch.manual_seed(0)
    return get_decoder_model(ModelParallelConfig(), **vars(small_config(HYBRID | options).model))


def test_it_is_short():
    assert sum(len(path.read_text().splitlines()) for path in Path("recurrent").glob("*.py")) < 80


def test_the_scan_equals_the_recurrence_token_by_token():
    decoder, x = build(), torch.randn(13, 2, 32)
    mixer = decoder.layers[0].attention
    state, states = 0, []
    for token in x.double():
        gate, value = (token @ mixer.gate_and_value.weight.double().T).chunk(2, -1)
        state = gate.sigmoid() * state + (1 - gate.sigmoid()) * value
        states.append(state @ mixer.proj.weight.double().T)
    context = decoder.new_context((13, 2), x.device).for_layer(mixer, 0, 0)
    assert torch.allclose(mixer(x, context).double(), torch.stack(states), atol=1e-5)


def test_packed_documents_equal_the_documents_run_one_at_a_time():
    lengths, decoder = [5, 1, 1, 9], build(reset_attention_mask=True)
    x, projection = torch.randn(16, 1, 32), torch.randn(16, 1, 32)

    def output_and_gradients(y):
        parameters = dict(decoder.named_parameters())
        gradients = torch.autograd.grad((y * projection).sum(), list(parameters.values()))
        return {"y": y.detach()} | dict(zip(parameters, gradients, strict=True))

    packed = decoder(x, documents=torch.arange(4).repeat_interleave(torch.tensor(lengths))[:, None])
    alone = [decoder(part, documents=torch.zeros(len(part), 1, dtype=int)) for part in x.split(lengths)]
    assert not torch.allclose(packed, decoder(x, documents=torch.zeros(16, 1, dtype=int)), atol=1e-2)
    assert_tensors_agree(output_and_gradients(packed), output_and_gradients(torch.cat(alone)))


def test_padding_on_the_left_changes_nothing():
    decoder, x = build(), torch.randn(9, 1, 32)
    assert torch.allclose(decoder(x, torch.arange(9)[:, None] >= 3)[3:], decoder(x[3:]), atol=1e-5)


@torch.no_grad()
def test_the_cache_gives_the_same_states_and_does_not_grow():
    decoder, x, cache = build(reset_attention_mask=True).eval(), torch.randn(12, 2, 32), KeyValueCache()
    documents = torch.tensor([[0] * 6 + [1] * 6, [0] * 3 + [1] * 5 + [2] * 4]).T
    parts = [decoder(x[a:b], documents=documents[:b], cache=cache) for a, b in [(0, 5), (5, 6), (6, 7), (7, 12)]]
    assert torch.allclose(torch.cat(parts), decoder(x, documents=documents), atol=1e-5)
    recurrent, attention = (cache.of(block).state for block in decoder.layers[:2])
    assert ([state.shape for state in recurrent], len(attention[0])) == ([(2, 64)], 12)


def test_it_is_verified_on_tensor_2_by_pipeline_2(call):
    result = call(verify.main, "+exp=tiny", *SETTINGS, *SPLIT, "parallel.sequence=true", "train.seq_length=16")
    assert (result.code, result.err) == (0, "")


def test_its_flops_parameters_and_memory_are_counted():
    assert_flops_are_counted(HYBRID)
    config = replace(configured(HYBRID, {"tensor": 2, "pipeline": 2}), plugins=["recurrent"])
    recurrent, attention, mlp, norms = 3 * 64 * 128 + 256, 2 * 64 * 64 + 2 * 64 * 32, 3 * 64 * 224, 2 * 64
    assert model_size(config)[0] == 2 * (recurrent + attention) + 4 * (mlp + norms) + 64 + 2 * 301 * 64
    assert_within_15_percent({"hybrid": config})


def test_a_run_with_stages_resumes_on_another_layout_and_generates(train, call):
    staged = [*SETTINGS, FOUR_LAYERS, "stages=[{steps:3},{steps:3,train:{seq_length:32},model:{rotary_base:500}}]"]
    train("whole", *staged, "train.health_every=2", settings=ANY_LENGTH)
    train("run", *staged, *SPLIT, "train.stop_at=2", settings=ANY_LENGTH)
    train("run", *staged, "parallel.data=2", "parallel.shard=full", settings=ANY_LENGTH)
    for key in ("loss", "grad_norm"):
        assert column("run", key) == pytest.approx(column("whole", key), abs=1e-5)
    assert_tensors_agree(stored_tensors("run", 6), stored_tensors("whole", 6))
    health = json.loads(Path("whole/metrics.jsonl").read_text().splitlines()[1])
    assert [key for key in health if key.startswith("attention_logit")] == ["attention_logit/1", "attention_logit/3"]
    stored = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["layer_pattern"]
    assert stored == [{"attention": "recurrent", "options": {"expansion": 1}}, {"attention": "gqa"}]
    assert call(generate.main, "run", "--plugins", "recurrent").code == 0
    assert "model.layer_pattern" in call(convert.main, "run", "out", "--to=hf").err


def test_a_checkpoint_asks_for_the_plugin_of_a_mixer_in_its_pattern(train, call, forget):
    train("run", *SETTINGS, "train.steps=1")
    forget()
    assert "needs a plugin for model.attention=recurrent" in call(generate.main, "run").err


def test_a_layout_that_it_does_not_support_is_refused_before_torch_is_imported():
    arguments = "+exp=tiny", *SETTINGS, "parallel.context=2"
    result = python("-X", "importtime", ROOT / "train.py", *arguments)
    assert result.code == 1
    advice = "does not support parallel.context; set parallel.context=1, and use parallel.tensor, parallel.sequence"
    assert advice in result.err
    assert not re.search(r"\| +torch$", result.err, re.MULTILINE)


def test_a_mixer_that_ignores_documents_is_refused_even_if_the_others_obey_them(call):
    mixed = "plugins=[parts]", "model.layer_pattern=[bare,gqa]"
    error = call(command.main, *mixed, "model.reset_attention_mask=true").err
    assert "the mixer bare does not keep documents apart" in error
    assert "has no document masks" in call(command.main, *mixed, "recipe=finetune").err
