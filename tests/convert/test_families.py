"""Every family in both directions, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwright.convert import hf_config, weight_store
from shardwright.convert.targets import ConvertOptions, convert
from tests.convert.families import (
    CASES,
    LLAMA3,
    difference,
    edit_config,
    logits_at_tensor_2,
    our_logits,
    reload,
    save_model,
    their_logits,
)
from tests.convert.support import assert_same, cut
from tests.support import MakesAFolder


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in change(tensors).items()}, folder / "model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_an_import_gives_the_logits_of_transformers_and_exports_bit_for_bit(case, original, convert, monkeypatch):
    monkeypatch.setattr(weight_store, "PIECE_ELEMENTS", 1000)
    wanted = their_logits(original(case))
    convert(original(case), "ours", "shardwright")
    assert difference(our_logits("ours"), wanted) < 1e-4
    assert "logits differ by" in convert("ours", "back", "hf")
    assert "The source's logits there differ" in convert(original(case), "direct", "hf")
    if CASES[case][0] in ("olmo_hybrid", "kimi_linear"):  # transformers saves these otherwise than they are published.
        assert_same(reload("back").state_dict(), reload(original(case)).state_dict())
    else:
        assert_same(load_file("back/model.safetensors"), load_file(original(case) / "model.safetensors"))
    assert torch.equal(their_logits("back"), wanted)
    assert json.loads(Path("back/config.json").read_text())["model_type"] == CASES[case][0]


def test_every_family_gives_those_logits_at_tensor_2_with_and_without_conversion(original, tmp_path):
    for case in CASES:
        convert(str(original(case)), tmp_path / case, "shardwright", ConvertOptions())
    found = iter(logits_at_tensor_2([source for case in CASES for source in (original(case), tmp_path / case)]))
    for case in CASES:
        wanted = their_logits(original(case))
        assert max(difference(next(found), wanted), difference(next(found), wanted)) < 1e-4, case


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_come_back_as_they_were(dtype, convert, tokenizer, tmp_path):
    source = save_model("gpt2", tmp_path / "source", tokenizer, dtype)
    convert(source, "ours", "shardwright")
    convert("ours", "back", "hf")
    assert_same(load_file("back/model.safetensors"), load_file(source / "model.safetensors"))


def test_the_rotary_base_and_scaling_are_read_in_either_spelling_and_matter(own_copy):
    folder = own_copy("llama")
    wanted, scaling = their_logits(folder), {key: LLAMA3[key] for key in LLAMA3 if key != "rope_theta"}
    edit_config(folder, rope_parameters=None, rope_theta=500000, rope_scaling=scaling)
    assert difference(our_logits(folder), wanted) < 1e-4
    for change in ({"rope_theta": 10000}, {"rope_theta": 500000, "rope_scaling": None}):
        edit_config(folder, **change)
        assert difference(our_logits(folder), wanted) > 1e-2


@pytest.mark.parametrize(
    "case",
    [
        "tied llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gpt2",
        "gpt_neox",
        "mixtral",
        "qwen3_5",
        "olmo_hybrid",
        "phi3",
    ],
)
def test_a_key_that_is_left_out_means_what_transformers_assumes(case, own_copy):
    folder = own_copy(case)
    config = json.loads((folder / "config.json").read_text())
    words = ("rope", "eps", "window", "_act", "activation", "parallel", "bias", "scale", "per_tok", "layer_types")
    kept = {key: value for key, value in config.items() if not any(word in key for word in words)}
    (folder / "config.json").write_text(json.dumps(kept))
    assert difference(our_logits(folder), their_logits(folder)) < 1e-4


def test_gpt2_s_alias_alone_is_read(own_copy):
    folder = own_copy("gpt2")
    config = json.loads((folder / "config.json").read_text())
    del config["n_head"]
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 2}))
    assert difference(our_logits(folder), their_logits(folder)) < 1e-4


def test_a_setting_that_we_overlook_is_found_against_the_source(own_copy, refused, monkeypatch):
    monkeypatch.setattr(hf_config, "conflicts", lambda *_: [])
    edit_config(folder := own_copy("llama"), original_max_position_embeddings=8)
    assert f"the logits of {folder} differ from ours" in refused(folder, "hf")


def test_old_files_with_buffers_a_tied_copy_and_no_prefix_are_read(own_copy):
    folder = own_copy("gpt2")
    wanted, tensors = their_logits(folder), load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    torch.save(tensors | buffers | {"lm_head.weight": tensors["wte.weight"]}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    config = folder / "config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    assert difference(our_logits(folder), wanted) < 1e-4


NORM = "model.norm.weight"
WITHOUT_ORIGINAL = {key: value for key, value in LLAMA3.items() if not key.startswith("original")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {name: t[name] for name in t if name != NORM}, f"{NORM} is missing"),
        (lambda t: t | {"model.extra": t[NORM]}, "model.extra is unknown"),
        (lambda t: t | {NORM: t[NORM][:5]}, f"{NORM} has shape [5], not [32]"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, f"{NORM} is torch.int8"),
        (lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] + 1}, "lm_head.weight in"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(change, message, own_copy, refused):
    edit_weights(folder := own_copy("tied llama"), change)
    assert message in refused(folder)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("llama", {"model_type": "falcon"}, "'falcon'. The families that convert are llama, mistral"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}, 'rope_scaling.rope_type is "dynamic"'),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "lacks its original_max_position"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "lacks its factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"mlp_bias": False}, "mlp_bias differs from attention_bias"),
        ("llama", {"hidden_act": ["mish"]}, "hidden_act is"),
        ("llama", {"num_hidden_layers": "2"}, "num_hidden_layers must be a whole number"),
        ("llama", {"vocab_size": None}, "vocab_size is missing"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen2 with window", {"max_window_layers": 1, "layer_types": None}, "max_window_layers is 1"),
        ("qwen2 with window", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types differ"),
        ("llama", {"rope_parameters": WITHOUT_ORIGINAL}, "lacks its original_max_position_embeddings"),
        ("llama", {"original_max_position_embeddings": 8}, "original_max_position_embeddings is 8, but"),
        ("llama", {"is_causal": False}, "is_causal is false"),
        ("llama", {"layer_types": 3}, "layer_types must be a list"),
        ("llama", {"rope_parameters": {"full_attention": LLAMA3}}, "nested by layer type"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "the window in use is 7"),
        ("mistral", {"rope_theta": 50}, "rope_theta is 50, but the nested one is 10000"),
        ("gpt2", {"num_attention_heads": 2}, "num_attention_heads is 2, but n_head is 8"),
        ("gpt_neox", {"rope_parameters": None, "rope_theta": 50}, "rope_theta is 50, but rotary_emb_base"),
        ("gpt_neox", {"rope_parameters": None, "partial_rotary_factor": 0.5}, "0.5, but rotary_pct is 0.25"),
        ("gpt_neox", {"head_dim": 4}, "head_dim is 4"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok is 1"),
        ("mixtral", {"num_local_experts": 1}, "num_local_experts is 1"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "mlp_only_layers is [1]"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is true"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(case, change, message, own_copy, refused):
    edit_config(folder := own_copy(case), **change)
    assert message in refused(folder)


def test_missing_and_damaged_files_are_refused(own_copy, convert, refused):
    convert(folder := own_copy("llama"), "ours", "shardwright")
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refused(folder)
    cut(folder / "model.safetensors", 10)
    assert "model.safetensors is truncated" in refused(folder)
    file = Path("ours/__0_0.distcp")
    content = bytearray(file.read_bytes())
    content[2000] ^= 1
    file.write_bytes(content)
    assert "__0_0.distcp is damaged" in refused("ours", "hf")
    cut(file, 10)
    assert "__0_0.distcp is missing or truncated" in refused("ours", "hf")


def test_a_model_s_code_never_runs(own_copy, convert, refused):
    folder = own_copy("llama")
    (folder / "custom.py").write_text("import os; os.mkdir('made')")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    edit_config(folder, attn_implementation="no-such-kernel")
    assert "The source's logits" in convert(folder, "back", "hf")
    assert "auto_map" not in Path("back/config.json").read_text()
    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    assert "could run code" in refused(folder)
    assert not Path("made").exists()


def test_nothing_is_overwritten_unasked_and_never_the_source_or_other_files(original, convert, refused):
    convert(original("llama"), "ours", "shardwright")
    assert "exists already" in refused(original("gpt2"), destination="ours")
    assert "would remove the source" in refused("ours", "hf", "--overwrite", destination="ours")
    Path("notes/deep").mkdir(parents=True)
    assert "only a model's folder" in refused("ours", "hf", "--overwrite", destination="notes")
    convert(original("gpt2"), "ours", "shardwright", "--overwrite")
    assert difference(our_logits("ours"), their_logits(original("gpt2"))) < 1e-4
