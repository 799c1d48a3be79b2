import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwright.convert.mindspore_ckpt import read_ckpt, write_ckpt
from shardwright.convert.qwen_vl import from_mindspore, to_mindspore
from shardwright.convert.qwen_vl_table import language_mappings, vision_mappings
from shardwright.tools.convert_qwen_vl import main
from tests.convert.support import assert_same, cut, lazily, loaded
from tests.convert.test_hf_folder import each_kind, save_sharded
from tests.support import ROOT, python

# A made-up model with 4 vision heads, and the SHA-256 of what MindFormers' converter wrote for it on MindSpore 2.10.0.
REFERENCE = Path(__file__).parent / "qwen_vl"
DIGESTS = {
    "": "1c679841ddbe88c1d0e3a86d2782fd20db0f1f7b22ad0e5f8a49c455ec1523e3",
    "--use_qkv_concat true": "11dda93ff6b0a4f1ad714dd755e565d90f108258e5bd131087461b7e88daf3ac",
    "--enable_emb_opt true --emb_strategy 1": "f8fd020712b0eadb48dc3c28bbcaee4da94d33dcb88642145f20554bdb3112db",
    "--dtype float32": "5b0a5f101e2e8f7167417f4e33b70dbd352f908b5ee6f5f5d744cacd9f8a3863",
    "--dtype bfloat16": "bb7dd83b84fe28e5f783b77a0b60e96931a2455e229b556664d0cc734183e351",
}
OUT = Path("run/qwen_7b_ms.ckpt")
CONFIG = {"model_type": "qwen", "num_hidden_layers": 2, "vocab_size": 100, "visual": {"heads": 4, "layers": 2}}


def digest(path=OUT):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@pytest.fixture
def tensors():
    return {name: tensor.clone() for name, tensor in load_file(REFERENCE / "model.safetensors").items()}


@pytest.fixture
def convert(call, tensors):
    """Save `tensors` as they are by now, and convert them."""

    def convert(flags="", config=CONFIG):
        Path("hf").mkdir(exist_ok=True)
        save_file(tensors, "hf/model.safetensors")
        Path("hf/config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
        return call(main, "--torch_ckpt_dir", "hf", *flags.split())

    return convert


@pytest.fixture
def reverse(call):
    return lambda flags="": call(main, "--reverse", "--torch_ckpt_dir", "back", "--vit_num_head", 4, *flags.split())


def assert_refused(result, message, output="run"):
    assert result.code != 0
    assert message in result.err
    assert not list(Path().glob(f"*{output}*"))


@pytest.mark.parametrize("flags", DIGESTS)
def test_the_reference_files(call, flags):
    assert call(main, "--torch_ckpt_dir", REFERENCE, "--vit_num_head", 4, *flags.split()).code == 0
    assert digest() == DIGESTS[flags]


@each_kind
def test_sharded_inputs(call, tmp_path, tensors, kind):
    save_sharded(tmp_path, kind, tensors)
    assert call(main, "--torch_ckpt_dir", ".", "--vit_num_head", 4).code == 0
    assert digest() == DIGESTS[""]


@pytest.mark.parametrize(
    ("flags", "same_as"),
    [
        ("--use_qkv_concat", "--use_qkv_concat true"),
        ("--use_qkv_concat TRUE", "--use_qkv_concat true"),
        ("--enable_emb_opt --emb_strategy 1", "--enable_emb_opt true --emb_strategy 1"),
        ("--use_qkv_concat False --enable_emb_opt false --emb_strategy 2", ""),
    ],
)
def test_switches_with_heads_from_the_config(convert, flags, same_as):
    assert convert(flags).code == 0
    assert digest() == DIGESTS[same_as]


def test_sixteen_heads_where_nothing_says_otherwise(convert, tensors):
    assert convert("--dtype float32", config={}).code == 0
    keys = read_ckpt(OUT)["vision_encoder.transformer.resblocks.1.attn.dense2.bias"].load()
    assert_same(keys, tensors["transformer.visual.transformer.resblocks.1.attn.in_proj.bias"][1::3])


def test_the_output_path_is_completed_and_replaced(convert, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for flags in ("--dtype float32", ""):
        assert convert(f"--mindspore_ckpt_path ~/a/b/qwen.v1 {flags}").out.endswith("qwen.v1.ckpt\n")
        assert digest("home/a/b/qwen.v1.ckpt") == DIGESTS[flags]


def test_buffers_are_left_out(convert, tensors):
    for name in ("rotary_emb.inv_freq", "h.0.attn.rotary_emb.inv_freq", "h.1.attn.bias", "h.1.attn.masked_bias"):
        tensors[f"transformer.{name}"] = torch.ones(2)
    assert convert().code == 0
    assert digest() == DIGESTS[""]


def test_an_encoder_as_wide_as_its_output_has_no_kv_proj(convert, tensors):
    for name, tensor in tensors.items():
        if ".visual." in name:
            tensors[name] = torch.ones([{32: 16, 96: 48}.get(size, size) for size in tensor.shape])
    assert_refused(convert(), "attn_pool.kv_proj.weight is unknown")
    del tensors["transformer.visual.attn_pool.kv_proj.weight"]
    assert convert().out.startswith("Wrote 80 tensors")


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [("--dtype float32", torch.float32), ("--use_qkv_concat", torch.float16), ("--dtype bfloat16", torch.bfloat16)],
)
def test_the_inverse(convert, reverse, tensors, flags, dtype):
    assert (convert(flags).code, reverse().code) == (0, 0)
    assert_same(load_file("back/model.safetensors"), {name: tensor.to(dtype) for name, tensor in tensors.items()})


def test_the_inverse_casts_and_drops_padding(convert, reverse, tensors):
    assert convert("--dtype float32 --enable_emb_opt --emb_strategy 3").code == 0
    assert read_ckpt(OUT)["llm_model.lm_head.weight"].shape == (1536, 32)
    OUT.rename("COPY.CKPT")
    assert reverse("--vocab_size 100 --dtype bfloat16 --mindspore_ckpt_path COPY.CKPT").code == 0
    assert_same(load_file("back/model.safetensors"), {name: tensor.bfloat16() for name, tensor in tensors.items()})


def test_the_language_mappings_stand_alone(convert, tensors):
    language = {name: tensor for name, tensor in tensors.items() if ".visual." not in name}
    assert convert("--dtype float32").code == 0
    result = to_mindspore(lazily(language), language_mappings(2))
    assert_same(loaded(result), {name: t for name, t in loaded(read_ckpt(OUT)).items() if name.startswith("llm_")})
    assert_same(loaded(from_mindspore(result, language_mappings(2))), language)


@pytest.mark.parametrize(("fused", "count"), [(False, 1177), (True, 1049)])
def test_the_table_has_the_real_models_counts(fused, count):
    mappings = language_mappings(32, fused) + vision_mappings(48, projected=True)
    assert len({mapping.source for mapping in mappings}) == 853
    assert len({name for mapping in mappings for name in mapping.targets}) == count


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ("--vit_num_head 2", CONFIG, "--vit_num_head is 2, but visual.heads in hf/config.json is 4"),
        ("--vit_num_head 3", {}, "3 vision heads do not divide the 16 rows"),
        ("--vit_num_head 0", {}, "--vit_num_head must be above 0"),
        ("", {"visual": {"heads": "4"}}, "visual.heads is '4'"),
        ("", {"model_type": "qwen2_vl"}, "describes a qwen2_vl model"),
        ("", CONFIG | {"num_hidden_layers": 3}, "transformer.h.2.ln_1.weight is missing"),
        ("", CONFIG | {"vocab_size": 99}, "lm_head.weight has shape [100, 32], not [99, 32]"),
        ("--enable_emb_opt", CONFIG, "needs an --emb_strategy above 0"),
        ("--enable_emb_opt true --emb_strategy 0", CONFIG, "needs an --emb_strategy above 0"),
        ("--emb_strategy 2", CONFIG, "needs --enable_emb_opt"),
        ("--use_qkv_concat yes", CONFIG, "'yes' is neither true nor false"),
        ("--vocab_size 50", CONFIG, "needs --reverse"),
        ("--reverse --use_qkv_concat", CONFIG, "--reverse takes no"),
        ("--torch_ckpt_dir hf/model.safetensors", CONFIG, "is not a folder"),
    ],
)
def test_refused_settings(convert, flags, config, message):
    assert_refused(convert(flags, config), message)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("transformer.h.1.mlp.w2.weight", None, "is missing"),
        ("transformer.visual.attn_pool.kv_proj.weight", None, "is missing"),
        ("transformer.h.0.attn.c_attn.lora_A.weight", torch.ones(2), "is unknown"),
        ("transformer.h.0.attn.c_attn.bias", torch.ones(97), "has shape [97], not [96]"),
        ("transformer.h.0.mlp.w1.weight", torch.ones(32, 16), "has shape [32, 16], not [16, 32]"),
        ("transformer.ln_f.weight", torch.ones(32, dtype=torch.int8), "is torch.int8"),
        ("lm_head.weight", torch.full([100, 32], 7e4), "holds 70000, which overflows float16"),
    ],
)
def test_refused_tensors(convert, tensors, name, value, message):
    tensors[name] = value
    if value is None:
        del tensors[name]
    result = convert()
    assert_refused(result, f"{name} {message}")
    assert result.err.count("\n  - ") <= 1


def test_a_qwen_without_vision_is_refused(convert, tensors):
    for name in [name for name in tensors if ".visual." in name]:
        del tensors[name]
    assert_refused(convert(config={"model_type": "qwen"}), "another architecture")


def test_a_folder_is_not_replaced_by_the_file(convert):
    (OUT / "kept").mkdir(parents=True)
    assert "is a folder" in convert().err
    assert (OUT / "kept").exists()


def test_refusals_of_the_inverse(convert, reverse):
    assert_refused(reverse(), f"There is no file {OUT}", "back")
    assert convert().code == 0
    assert_refused(reverse("--vocab_size 101"), "has only 100 rows", "back")
    assert_refused(reverse("--vit_num_head 5"), "5 vision heads do not divide", "back")
    assert_refused(reverse("--torch_ckpt_dir hf"), "hf exists already", "back")

    stored = loaded(read_ckpt(OUT))
    cut(OUT, 1)
    assert_refused(reverse(), "is truncated", "back")
    stored["global_step"] = stored.pop("llm_model.lm_head.weight")
    write_ckpt(OUT, lazily(stored))
    assert_refused(reverse(), "llm_model.lm_head.weight is missing\n  - global_step is unknown", "back")


def test_help_comes_without_torch():
    result = python("-X", "importtime", ROOT / "tools/convert_qwen_vl.py", "--help")
    assert "--torch_ckpt_dir" in result.out
    assert " torch" not in result.err
