"""GGUF and MindSpore files, without the programs that run them. `test_runtimes.py` has llama.cpp."""

import json
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file

from shardwright.convert import to_shardwright
from shardwright.convert.formats import describe_formats
from shardwright.convert.mindspore_ckpt import read_ckpt
from shardwright.convert.source import open_model
from tests.convert.families import FULL, LINEAR, LLAMA3, YARN, reload, save_model
from tests.convert.support import assert_same, loaded


def read_gguf(path):
    tensors = gguf.GGUFReader(path).tensors
    values = {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in tensors}
    return values, {tensor.name: tensor.tensor_type.name for tensor in tensors}


@pytest.mark.parametrize(("dtype", "error"), [("F32", 0), ("F16", 2**-11), ("Q8_0", 1 / 200)])
def test_gguf_holds_the_weights_under_the_names_that_its_library_gives(dtype, error, convert, tokenizer, tmp_path):
    source = save_model("llama", tmp_path / "source", tokenizer, intermediate_size=48)
    convert(source, "model.gguf", "gguf", "--dtype", dtype)
    found, kinds = read_gguf("model.gguf")
    names, neighbours = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), [0, 4, 1, 5, 2, 6, 3, 7]
    for name, wanted in load_file(source / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            wanted = wanted[[head + feature for head in range(0, len(wanted), 8) for feature in neighbours]]
        ours = found.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        assert (ours - wanted).abs().max() <= error * wanted.abs().max(), name
    plain = 500000.0 ** -(torch.arange(4) / 4)
    torch.testing.assert_close(found, {"rope_freqs.weight": plain / reload(source).model.rotary_emb.inv_freq})
    assert (kinds["output.weight"], kinds["output_norm.weight"]) == (dtype, "F32")
    assert kinds["blk.0.ffn_down.weight"] == ("F32" if dtype == "F32" else "F16")  # 48 columns are no whole blocks


@pytest.mark.parametrize(
    ("case", "message"),
    [("smollm3", "no_rope_layers=global"), ("mistral", "sliding_window=7"), ("tied llama", "activation=geglu")],
)
def test_gguf_refuses_what_llama_cpp_would_compute_differently(case, message, original, refused):
    assert message in refused(original(case), "gguf")


def heading_and_obstacles(stderr):
    """What comes before the heading is the progress bar of `save_model`."""
    heading, *listed = stderr[stderr.index("GGUF cannot") :].splitlines()
    return heading, listed


def test_a_scaling_that_gguf_lacks_is_named_alone_and_for_the_models_own_family(refused, tokenizer, tmp_path):
    source = save_model("qwen3", tmp_path / "source", tokenizer, rope_parameters=LLAMA3)
    heading, listed = heading_and_obstacles(refused(source, "gguf"))
    assert "nearest architecture, qwen3," in heading
    assert listed == ["  - model.rotary_scaling_type=llama3 (it has no such RoPE scaling)"]


@pytest.mark.parametrize(
    ("case", "changes", "obstacle"),
    [
        ("qwen3", {"rope_parameters": YARN | {"truncate": False}}, "rotary_truncate=false (its YaRN has true)"),
        ("qwen2", {"rope_parameters": YARN | {"beta_slow": 2.0}}, "rotary_beta_slow=2"),
        ("deepseek_v3", {"rope_parameters": YARN | {"beta_fast": 1.0}}, "rotary_beta_fast=1"),
        ("deepseek_v3", {"rope_parameters": YARN | {"factor": 1.0}}, "rotary_scaling_factor=1"),
        ("qwen3", {"rope_parameters": YARN | {"original_max_position_embeddings": 2}}, "original_max_positions=2"),
        ("deepseek_v3", {"num_hidden_layers": 26, "first_k_dense_replace": 25}, "q_lora_rank=12"),
        ("qwen3_5", {}, "value_head_dim=10 (it must be key_head_dim=24)"),
        ("qwen3_5", {"linear_value_head_dim": 24, "layer_types": [LINEAR, FULL, LINEAR, LINEAR]}, "in layers [2]"),
    ],
)
def test_gguf_names_the_limit_of_llama_cpp_and_a_run_knows_it(case, changes, obstacle, refused, tokenizer, tmp_path):
    source = save_model(case, tmp_path / "source", tokenizer, **changes)
    _, (listed,) = heading_and_obstacles(refused(source, "gguf"))
    assert obstacle in listed
    assert "gguf" not in describe_formats(open_model(str(source)).checkpoint.config)


def test_megatron_gets_a_linear_scaling_as_the_integer_that_it_parses(convert, refused, tokenizer, tmp_path):
    def scaled(factor):
        rope = {"rope_type": "linear", "factor": factor, "rope_theta": 500.0}
        return save_model("llama", tmp_path / str(factor), tokenizer, rope_parameters=rope)

    words = convert(scaled(2.0), "out", "megatron").split()
    assert [words[words.index(f"--rotary-{flag}") + 1] for flag in ("base", "seq-len-interpolation-factor")] == [
        "500",
        "2",
    ]
    assert "only a whole number as model.rotary_scaling_factor=2.5" in refused(scaled(2.5), "megatron")


def test_gguf_refuses_a_tokenizer_that_llama_cpp_would_split_differently(own_copy, refused):
    file = own_copy("llama") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    assert "this model's tokenizer is another" in refused(file.parent, "gguf")


def test_mindspore_gets_qwen_s_names_with_the_gate_as_w3(convert, refused, original, tokenizer, tmp_path):
    source = save_model("qwen2", tmp_path / "source", tokenizer, num_key_value_heads=8, tie_word_embeddings=True)
    convert(source, "model.ckpt", "mindspore")
    theirs = {name: tensor.half() for name, tensor in load_file(source / "model.safetensors").items()}
    names = {"transformer.ln_f.weight": "model.norm.weight"}
    names |= dict.fromkeys(["lm_head.weight", "transformer.wte.embedding_weight"], "model.embed_tokens.weight")
    layer = {"attention_norm.weight": "input_layernorm.weight", "ffn_norm.weight": "post_attention_layernorm.weight"}
    layer |= {f"attention.w{x}.weight": f"self_attn.{x}_proj.weight" for x in "qkvo"}
    layer |= {f"attention.w{x}.bias": f"self_attn.{x}_proj.bias" for x in "qkv"}
    layer |= {f"feed_forward.w{n}.weight": f"mlp.{x}_proj.weight" for n, x in enumerate(["up", "down", "gate"], 1)}
    names |= {f"transformer.layers.{n}.{a}": f"model.layers.{n}.{b}" for a, b in layer.items() for n in range(2)}
    assert_same(loaded(read_ckpt(Path("model.ckpt"))), {f"llm_model.{a}": theirs[b] for a, b in names.items()})
    assert "model.num_query_groups=2" in refused(original("qwen2"), "mindspore")


def test_ctrl_c_leaves_nothing_and_says_so(original, refused, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(to_shardwright, "write_description", interrupt)
    assert refused(original("llama")).endswith("Interrupted. Nothing was written to new/out.ckpt.\n")


@pytest.mark.parametrize("flags", [["hf", "--dtype=q8_0"], ["gguf", "--no-verify"], ["hf", "--shard-size=0"]])
def test_a_flag_that_cannot_act_is_refused(flags, original, refused):
    assert flags[1].partition("=")[0] in refused(original("llama"), *flags).splitlines()[-1]
