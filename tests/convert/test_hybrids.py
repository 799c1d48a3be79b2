"""Qwen3-Next, Qwen3.5, OLMo Hybrid and Kimi Linear in training: against transformers, and on every kind of layout."""

import json
from dataclasses import asdict, replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwright.convert.formats import describe_formats
from shardwright.convert.load import load_model
from shardwright.convert.source import fill, open_model
from shardwright.data.batch import IGNORED, Batch
from shardwright.inference.generation import cached_logits
from shardwright.models.language_model import LanguageModel
from shardwright.models.scope import KeyValueCache
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import pieces_of
from tests.convert.families import (
    FULL,
    HYBRIDS,
    LINEAR,
    TOKENS,
    difference,
    edit_config,
    our_logits,
    reload,
    their_logits,
)
from tests.convert.test_todays_models import CPU, SEQUENCE, as_ours, summed_loss
from tests.launch.test_plan import composed
from tests.observe import assert_parity, observe_two_steps
from tests.options import name
from tests.support import ANY_LENGTH, FOUR_MICRO_BATCHES, assert_tensors_agree, column, small_config

# The lengths of each sample's documents. Some are shorter than the convolution.
DOCUMENTS = [[64], [20, 1, 2, 41]]


@pytest.mark.parametrize("case", HYBRIDS)
def test_packed_documents_give_the_gradients_of_each_alone_in_transformers(case, original, tmp_path):
    labels = TOKENS.roll(-1, 1).index_fill(1, torch.tensor([5, 63]), IGNORED)
    theirs = reload(original(case)).requires_grad_(True)
    wanted = sum(
        summed_loss(theirs(document[None], use_cache=False).logits, targets)
        for tokens, sample_labels, lengths in zip(TOKENS, labels, DOCUMENTS, strict=True)
        for document, targets in zip(tokens.split(lengths), sample_labels.split(lengths), strict=True)
    )
    wanted.backward()

    stored = open_model(str(original(case)))
    module = LanguageModel(ModelParallelConfig(), replace(stored.model, moe_aux_loss_coeff=0))
    fill(pieces_of(module), stored.tensors)
    numbers = [torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)) for lengths in DOCUMENTS]
    (loss := module(Batch(TOKENS.T, labels.T, documents=torch.stack(numbers, 1)))).backward()
    gradients = {key: weight.grad[: stored.tensors[key].shape[0]] for key, weight in module.named_parameters()}
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    assert_tensors_agree(gradients, as_ours(theirs, original(case), tmp_path))


@pytest.mark.parametrize("case", HYBRIDS)
def test_generation_keeps_a_state_of_constant_size(case, original):
    module, cache, logits, sizes = load_model(open_model(str(original(case))), CPU), KeyValueCache(), [], set()
    for stop in (1, 30, 31, 32, 64):
        logits.append(module.output(module.hidden(TOKENS.T[:stop], cache)))
        sizes.add(sum(part.numel() for part in cache.of(module.decoder.layers[0]).state))
    assert difference(torch.cat(logits).transpose(0, 1), their_logits(original(case))) < 1e-4
    assert len(sizes) == 1


@cache
def models(original):
    common = {"vocab_size": 37, "init_method_std": 0.2, "reset_attention_mask": True}
    found = {case: asdict(open_model(str(original(case))).model) | common for case in HYBRIDS}
    found["qwen3_5"] |= {"mtp_num_layers": 1, "activations_checkpoint_granularity": "full"}
    found["kimi_linear"] |= {"qk_clip": 1.0}
    return found


def observed(original, cases, layout, size, references=None):
    optim = {"qwen3_next": {"name": "muon"}, "kimi_linear": {"name": "muon"}}
    configs = [
        small_config(models(original)[case], layout, {"micro_batch_size": size}, optim.get(case)) for case in cases
    ]
    return dict(zip(cases, observe_two_steps(configs, None, references), strict=True))


@cache
def one_process(original, size):
    return observed(original, list(HYBRIDS), {}, size)


@pytest.mark.parametrize(
    "layout",
    [
        SEQUENCE | {"pipeline": 2},
        {"tensor": 2, "context": 2},
        {"pipeline": 2, "virtual_pipeline": 2, "data": 2, "shard": "full"},
        {"expert": 2, "data": 2},
    ],
    ids=name,
)
def test_every_kind_of_layout_matches_one_process(layout, original):
    cases = ["qwen3_next", "qwen3_5_moe", "kimi_linear"] if "expert" in layout else list(HYBRIDS)
    size = 4 // layout.get("data", 1)  # so that each rank has two micro-batches
    references = [one_process(original, size)[case] for case in cases]
    for steps, reference_steps in zip(
        observed(original, cases, layout, size, references).values(), references, strict=True
    ):
        for ours, reference in zip(steps, reference_steps, strict=True):
            assert_parity(ours, reference)


def test_a_run_with_stages_resumes_on_other_layouts_and_its_export_generates_the_same_text(train, convert):
    settings = ["model=tiny_hybrid", "model.init_method_std=0.1", "model.reset_attention_mask=true", "optim.name=muon"]
    settings += ["stages=[{steps:2},{steps:2,train:{seq_length:32}}]", FOUR_MICRO_BATCHES]
    common = [setting for setting in ANY_LENGTH if "num_layers" not in setting]
    train("whole", *settings, settings=common)
    train("run", *settings, "parallel.context=2", "parallel.pipeline=2", "train.stop_at=3", settings=common)
    train("run", *settings, "parallel.data=2", "parallel.shard=full", settings=common)
    assert column("run") == pytest.approx(column("whole"), rel=1e-5)

    assert "Qwen3_5ForCausalLM" in convert("run", "release", "hf")
    prompt = TOKENS[:1, :5]
    theirs = reload("release").generate(prompt, do_sample=False, min_new_tokens=20, max_new_tokens=20)[0].tolist()
    next_logits, ours = cached_logits(load_model(open_model("run"), CPU), CPU), prompt[0].tolist()
    while len(ours) < len(theirs):
        ours.append(int(next_logits(ours).argmax()))
    assert ours == theirs


def test_qwen3_5_is_read_with_stacked_experts_and_without_its_mtp_layer(own_copy):
    folder = own_copy("qwen3_5_moe")
    wanted, stacked = their_logits(folder), reload(folder).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in stacked
    stacked = {key: tensor.clone() for key, tensor in stacked.items()}
    save_file(stacked | {"mtp.fc.weight": torch.zeros(2, 2)}, folder / "model.safetensors")
    assert difference(our_logits(folder), wanted) < 1e-4


def test_kimi_linear_is_read_and_written_in_its_published_spelling(own_copy, convert):
    folder = own_copy("kimi_linear")
    wanted = their_logits(folder)
    convert(folder, "release", "hf")
    config = json.loads((folder.parent / "release/config.json").read_text())
    assert config["linear_attn_config"] == {
        **{"head_dim": 6, "num_heads": 4, "short_conv_kernel_size": 4},
        **{"full_attn_layers": [2], "kda_layers": [1, 3, 4]},
    }
    own = ("layer_types", "linear_num", "linear_head", "n_group", "num_local", "num_experts_per_tok ", "n_shared")
    published = {key: value for key, value in config.items() if not any(word in f"{key} " for word in own)}
    (folder / "config.json").write_text(json.dumps(published))
    assert torch.equal(their_logits(folder), wanted)
    assert difference(our_logits(folder), wanted) < 1e-4
    assert "model.layers.0.mlp.up_proj.weight" in load_file("release/model.safetensors")


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen3_5", {"layer_types": [LINEAR, FULL]}, "layer_types must be a list with an entry for each"),
        ("qwen3_5", {"layer_types": [LINEAR, "sliding_attention"] * 2}, "layer_types must have both"),
        ("qwen3_5", {"hidden_act": "gelu"}, 'hidden_act is "gelu", not "silu"'),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate is false"),
        ("qwen3_5", {"linear_num_value_heads": 6}, "num_key_heads=4 must divide num_value_heads=6"),
        ("qwen3_5", {"linear_key_head_dim": "big"}, "- linear_key_head_dim must be a whole number"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, 'output_gate_type is "sigmoid"'),
        ("olmo_hybrid", {"num_attention_heads": 0, "linear_num_key_heads": None}, "num_attention_heads must be"),
        ("qwen3_next", {"shared_expert_intermediate_size": 36}, "shared_expert_intermediate_size / moe_inter"),
        ("qwen3_next", {"mlp_only_layers": [0]}, "mlp_only_layers is [0]"),
        ("kimi_linear", {"mlp_layer_types": ["sparse", "dense"] * 2}, "mlp_layer_types is"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope is false"),
        ("olmo_hybrid", {"rope_parameters": None}, "rope_parameters is null, which transformers reads as RoPE"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, 'rope_scaling.rope_type is "longrope"'),
    ],
    ids=name,
)
def test_a_setting_that_we_lack_is_refused_by_name(case, changes, message, own_copy, refused):
    edit_config(folder := own_copy(case), **changes)
    assert message in refused(folder, "shardwright")


@pytest.mark.parametrize(
    ("settings", "obstacle"),
    [
        ("+exp=tiny_hybrid model.layer_pattern.0.attention=kda", "attention=kda in layer 0 (it has gated_delta_net)"),
        ("+exp=tiny model.layer_pattern=[gated_delta_net,gqa]", "qwen3_5_text: model.normalization"),
    ],
)
def test_the_nearest_family_of_a_hybrid_is_a_hybrid(settings, obstacle, call):
    assert obstacle in describe_formats(composed(call, settings.split()))
