"""DeepSeek-V3, OLMo 2, Gemma 3, gpt-oss and SmolLM3 in training: against transformers, and on every kind of layout.

Their sequences of 64 go beyond the window of 7 and the original context of 24.
"""

import json
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from shardwright.convert.load import load_model
from shardwright.convert.source import fill, open_model
from shardwright.data.batch import IGNORED, Batch
from shardwright.models.language_model import LanguageModel, PassOptions
from shardwright.models.scope import KeyValueCache
from shardwright.models.statistics import StepStatistics
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.parallel.placement import pieces_of
from shardwright.training.balance import Balance
from tests.convert.families import TODAYS, TOKENS, difference, edit_config, our_logits, reload, save_model, their_logits
from tests.convert.support import assert_same
from tests.observe import assert_parity, observe_all
from tests.options import name
from tests.support import ROOT, assert_tensors_agree, column, python, rows, small_config, stored_tensors

CPU, SEQUENCE = torch.device("cpu"), {"tensor": 2, "sequence": True}
LABELS = TOKENS.roll(-1, 1).index_fill(1, torch.tensor([5, 63]), IGNORED)


def our_gradients(folder, **changes):
    stored = open_model(str(folder))
    module = LanguageModel(ModelParallelConfig(), replace(stored.model, moe_aux_loss_coeff=0, **changes))
    fill(pieces_of(module), stored.tensors)
    names = ["mtp_loss", "mtp_labels"]
    statistics = StepStatistics(dict.fromkeys(names, 1) | Balance(module.spec, []).statistic_sizes(), CPU)
    (loss := module(Batch(TOKENS.T, LABELS.T), PassOptions(statistics=statistics))).backward()
    shapes = {key: lazy.shape for key, lazy in stored.tensors.items()}
    gradients = {key: weight.grad[: shapes[key][0]] for key, weight in module.named_parameters()}
    return loss.item(), gradients, [statistics[name].item() for name in names]


def summed_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORED, reduction="sum")


def as_ours(model, original, folder):
    """The gradients of transformers' model under our names, by saving them as its weights."""
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder)
    for file in original.glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    return {key: lazy.load() for key, lazy in open_model(str(folder)).tensors.items() if "expert_bias" not in key}


@pytest.mark.parametrize("case", [*TODAYS, "plain deepseek_v3"])
def test_every_gradient_is_that_of_transformers(case, original, tmp_path):
    theirs = reload(original(case)).requires_grad_(True)
    (wanted := summed_loss(theirs(TOKENS).logits, LABELS)).backward()
    loss, gradients, _ = our_gradients(original(case))
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert_tensors_agree(gradients, as_ours(theirs, original(case), tmp_path))


@pytest.mark.parametrize("case", TODAYS)
def test_a_cache_gives_the_same_logits_and_mla_keeps_only_its_latents(case, original):
    module, cache, tokens = load_model(open_model(str(original(case))), CPU), KeyValueCache(), TOKENS.T
    logits = torch.cat([module.output(module.hidden(tokens[:stop], cache)) for stop in (30, 31, 32, 64)])
    assert difference(logits.transpose(0, 1), their_logits(original(case))) < 1e-4
    per_token = {sum(part[0, 0].numel() for part in layer.state) for layer in cache.layers.values()}
    assert per_token == {10 + 8 if case == "deepseek_v3" else 2 * 2 * 8}


@cache
def models(original):
    found = {case: asdict(open_model(str(original(case))).model) | {"vocab_size": 37} for case in TODAYS}
    found["deepseek_v3"] |= {"mtp_num_layers": 2, "moe_aux_loss_coeff": 0.1, "reset_attention_mask": True}
    found["gemma3"] |= {"mtp_num_layers": 1, "activations_checkpoint_granularity": "full"}  # with tied embeddings
    return {case: options | {"init_method_std": 0.2} for case, options in found.items()}


def observed(original, cases, layout, size):
    optim = {"deepseek_v3": {"name": "muon"}}
    configs = [
        small_config(models(original)[case], layout, {"micro_batch_size": size}, optim.get(case)) for case in cases
    ]
    return dict(zip(cases, observe_all(configs, steps=2), strict=True))


@cache
def one_process(original, size):
    return observed(original, list(TODAYS), {}, size)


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
    cases = ["gpt_oss", "deepseek_v3", "glm4_moe"] if "expert" in layout else list(TODAYS)
    size = 4 // layout.get("data", 1)  # so that each rank has two micro-batches
    for case, ours in observed(original, cases, layout, size).items():
        assert_parity(ours, one_process(original, size)[case])


def test_a_run_with_mtp_resumes_and_its_release_gives_the_losses_of_transformers_layers(train, original, convert):
    from transformers.modeling_layers import MtpModel

    settings = ["model=tiny_deepseek", "model.num_layers=3", "model.mtp_num_layers=2"]
    settings += ["model.init_method_std=0.2", "train.steps=3"]
    train("run", *settings, "parallel.pipeline=2", "train.stop_at=2")
    train("run", *settings)
    assert {"mtp_loss", "moe_imbalance/3", "moe_imbalance/4"} < rows("run")[-1].keys()
    assert stored_tensors("run", 3)["weight/mtp_layers.1.decoder.layers.2.mlp.router.expert_bias"].any()
    assert "DeepseekV3ForCausalLM" in convert("run", "release", "hf")
    files = load_file("release/model.safetensors")
    assert files["model.layers.4.embed_tokens.weight"].equal(files["model.embed_tokens.weight"])

    main = reload("release").requires_grad_(True)
    main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.[34]\..*"]  # it looks only for the published layer 61
    mtp = MtpModel.from_pretrained(main).requires_grad_(True)
    hidden, losses = main.model(TOKENS).last_hidden_state, []
    main_loss = summed_loss(main.lm_head(hidden), LABELS)
    for depth, layer in enumerate(mtp.layers, 1):
        hidden, places = hidden[:, :-1], torch.arange(64 - depth)[None]
        mask = torch.full((64 - depth,) * 2, -torch.inf).triu(1)[None, None]
        words = main.model.embed_tokens(TOKENS[:, depth:])
        hidden = layer(words, hidden, main.model.rotary_emb(hidden, places), mask, places, None)
        losses.append(summed_loss(main.lm_head(hidden), LABELS[:, depth:]))
    (main_loss + 0.3 * sum(losses) / 2).backward()
    loss, gradients, mtp_totals = our_gradients("release", mtp_loss_scaling_factor=0.3)
    assert loss == pytest.approx(main_loss.item(), rel=1e-5)
    assert mtp_totals == pytest.approx([sum(losses).item(), 2 * (61 + 60)], rel=1e-5)
    theirs = {
        "embedding.words.weight": main.model.embed_tokens.weight,
        "decoder.layers.0.attention.kv_up.weight": main.model.layers[0].self_attn.kv_b_proj.weight,
        "mtp_layers.0.proj.weight": mtp.layers[0].eh_proj.weight,
        "mtp_layers.1.decoder.layers.2.mlp.router.weight": mtp.layers[1].mtp_block.mlp.gate.weight,
    }
    assert_tensors_agree({key: gradients[key] for key in theirs}, {key: weight.grad for key, weight in theirs.items()})


def test_a_family_without_mtp_gets_the_model_without_it(train, convert):
    assert "--to hf" in train("run", "model.mtp_num_layers=1", "train.steps=1").out
    printed = convert("run", "release", "hf")
    assert "multi-token prediction are left out" in printed
    assert "LlamaForCausalLM" in printed
    train("without", "init_from=run", "model.mtp_num_layers=0", "train.steps=1")
    assert not any("mtp" in name for name in stored_tensors("without", 1))


def test_a_routers_bias_is_never_rounded(original, convert):
    convert(original("deepseek_v3"), "release", "hf", "--dtype=bf16")
    kinds = {key.rpartition(".")[2]: tensor.dtype for key, tensor in load_file("release/model.safetensors").items()}
    assert kinds == {"weight": torch.bfloat16, "e_score_correction_bias": torch.float32}


def test_block_fp8_is_read_as_its_values(own_copy, convert, refused):
    folder = own_copy("deepseek_v3")
    plain, stored = load_file(folder / "model.safetensors"), {}
    for key in [key for key in plain if key.endswith("proj.weight")]:
        height, width = plain[key].shape
        scales = torch.rand(-(-height // 5), -(-width // 7)) / 100 + 0.005
        value_scales = torch.kron(scales, torch.ones(5, 7))[:height, :width]
        stored |= {key: (plain[key] / value_scales).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        plain[key] = stored[key].float() * value_scales
    save_file(plain | stored, folder / "model.safetensors")
    assert "_scale_inv with a scale for each block" in refused(folder)
    edit_config(folder, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [5, 7]})
    convert(folder, "plain", "hf", "--no-verify")
    assert_same(load_file("plain/model.safetensors"), plain)
    assert "quantization" not in Path("plain/config.json").read_text()


def test_mxfp4_is_read_as_transformers_reads_it(own_copy, convert):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = own_copy("gpt_oss")
    plain, stored = load_file(folder / "model.safetensors"), {}
    for key in [key for key in plain if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = plain[key].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 126, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain[key] = convert_moe_packed_tensors(blocks, scales)
    save_file(
        {key: plain[key] for key in plain if f"{key}_blocks" not in stored} | stored, folder / "model.safetensors"
    )
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    convert(folder, "plain", "hf", "--no-verify")
    assert_same(load_file("plain/model.safetensors"), plain)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping is 30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention is true"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "layer_types must repeat"),
        ("gpt_oss", {"layer_types": ["sliding_attention"] * 4}, "layer_types must repeat"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
        ("smollm3", {"no_rope_layers": [1, 0, 0, 1]}, "no_rope_layers is [1, 0, 0, 1]"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window is true"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads differs from num_attention_heads"),
        ("deepseek_v3", {"kv_lora_rank": 0}, "kv_lora_rank must be"),
        ("olmo2", {"attention_bias": True}, "attention_bias is true"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(case, change, message, own_copy, refused):
    edit_config(folder := own_copy(case), **change)
    assert message in refused(folder)


@pytest.mark.parametrize("case", TODAYS)
def test_a_key_that_is_left_out_means_what_transformers_assumes(case, tokenizer, tmp_path):
    changes = {"attention_bias": False, "use_qk_norm": False} if case == "glm4_moe" else {}  # They decide its tensors.
    folder = save_model(case, tmp_path, tokenizer, num_hidden_layers=6, layer_types=None, **changes)
    config = json.loads((folder / "config.json").read_text())
    words = (
        "rope_p",
        "rope_l",
        "interleave",
        "eps",
        "window",
        "_act",
        "bias",
        "scal",
        "layer_types",
        "norm_",
        "swiglu",
    )
    kept = {key: value for key, value in config.items() if not any(word in key for word in words)}
    (folder / "config.json").write_text(json.dumps(kept))
    assert difference(our_logits(folder), their_logits(folder)) < 1e-4


@pytest.mark.slow
def test_the_tiny_deepseek_learns(tmp_path):
    settings = "+exp=tiny_deepseek", "train.steps=250", "data.val_tokens=20000", "run.dir=run"
    result = python(ROOT / "train.py", *settings, cwd=tmp_path)
    assert (result.code, result.err) == (0, "")
    run = tmp_path / "run"
    assert column(run, "val_loss")[-1] < column(run)[0] - 2.5
    assert column(run, "mtp_loss")[-1] < column(run, "mtp_loss")[0] - 2.5
