"""What a release holds beside its weights: the tokenizer, the generation settings and the context."""

import json
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from shardwright.data.tokenizer import load_tokenizer
from tests.convert.families import difference, our_logits, their_logits

TEXT = "the token 12345<tool> it's"


def read(path):
    return json.loads(Path(path).read_text())


def edit(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def gguf_field(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


def test_a_token_that_only_the_settings_list_is_added(own_copy, convert):
    folder = own_copy("llama")
    edit(folder / "tokenizer_config.json", added_tokens_decoder={"300": {"content": "<tool>", "special": True}})
    assert "Warning" not in convert(folder, "release", "hf")
    wanted = auto(folder)(TEXT).input_ids
    assert 300 in wanted
    assert load_tokenizer(str(folder)).encode_prompt(TEXT) == auto("release")(TEXT).input_ids == wanted


def test_settings_that_repeat_the_definition_change_nothing(own_copy):
    folder = own_copy("llama")
    before = load_tokenizer(str(folder))
    listed = {token.pop("id"): token for token in read(folder / "tokenizer.json")["added_tokens"]}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=listed, add_prefix_space=False)
    assert load_tokenizer(str(folder)) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"add_prefix_space": True}, "add_prefix_space is true"),
        ({"eos_token": ["a"]}, "Give the text of one token"),
        ({"added_tokens_decoder": {"305": {"content": "<tool>"}}}, "cannot have the id 305"),
        ({"added_tokens_decoder": ["<tool>"]}, "does not map ids to tokens"),
    ],
)
def test_wrong_tokenizer_settings_are_refused(change, message, own_copy, refused):
    edit((folder := own_copy("llama")) / "tokenizer_config.json", **change)
    assert message in refused(folder)


def test_a_prefix_space_is_stated_in_both_files(own_copy, convert):
    file = own_copy("llama") / "tokenizer.json"
    edit(file, pre_tokenizer=read(file)["pre_tokenizer"]["pretokenizers"][-1] | {"add_prefix_space": True})
    convert(file.parent, "release", "hf")
    assert read("release/tokenizer_config.json")["add_prefix_space"] is True


def test_a_source_whose_auto_tokenizer_differs_is_warned_of(own_copy, convert):
    edit((folder := own_copy("llama")) / "tokenizer_config.json", pad_token="<pad>")
    told = convert(folder, "release", "hf")
    assert "the source's AutoTokenizer gives other ids" in told and "pad_token '<pad>' is dropped" in told


def test_generation_settings_and_the_chat_template_are_carried_or_named(own_copy, convert):
    folder = own_copy("llama")
    settings = {"eos_token_id": [0, 5], "bos_token_id": 3, "pad_token_id": 300, "do_sample": True, "temperature": 0.6}
    edit(folder / "generation_config.json", **settings)
    pad = {"300": {"content": "<pad>", "special": True}}
    edit(folder / "tokenizer_config.json", pad_token="<pad>", added_tokens_decoder=pad)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    convert(folder, "release", "hf")
    assert settings.items() <= read("release/generation_config.json").items()
    assert (auto("release").pad_token_id, auto("release").chat_template) == (300, "{{ messages[0].content }}!")
    convert(folder, "ours", "shardwright")
    convert("ours", "again", "hf")
    assert read("again/generation_config.json") == read("release/generation_config.json")
    assert (auto("again").pad_token_id, auto("again").chat_template) == (300, "{{ messages[0].content }}!")
    assert "Only --to hf keeps the source's do_sample, temperature\n" in convert(folder, "model.gguf", "gguf")


def test_an_appended_end_token_is_no_start_token(own_copy, convert):
    file = own_copy("llama") / "tokenizer.json"
    backend = Tokenizer.from_file(str(file))
    backend.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    backend.save(str(file))
    convert(file.parent, "model.gguf", "gguf")
    assert [gguf_field("model.gguf", f"tokenizer.ggml.add_{end}_token") for end in ("bos", "eos")] == [False, True]


@pytest.mark.parametrize(("dtype", "value"), [("f32", "nan"), ("f16", "-inf"), ("q8_0", "nan"), ("q8_0", "1e+07")])
def test_gguf_refuses_a_value_that_is_not_finite_there(dtype, value, own_copy, refused):
    file = own_copy("llama") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["lm_head.weight"][7, 3] = float(value)
    save_file(tensors, file)
    assert f"output.weight holds {value}" in refused(file.parent, "gguf", "--dtype", dtype)


def test_qkv_bias_with_another_tokenizer_than_qwen_s_is_a_llama_that_reads_back(train, convert):
    train("run", "model.qkv_bias=true", "train.steps=2")
    assert "Verified" in convert("run", "release", "hf")
    assert read("release/config.json")["model_type"] == "llama"
    assert auto("release")(TEXT).input_ids == load_tokenizer("./release").encode_prompt(TEXT)
    biases = {name: t for name, t in load_file("release/model.safetensors").items() if name.endswith("bias")}
    assert {name.split(".")[-2] for name in biases if torch.any(biases[name])} >= {"q_proj", "v_proj"}
    assert max(difference(logits("release"), our_logits("run")) for logits in (our_logits, their_logits)) < 1e-4


def test_the_context_is_told_can_be_chosen_and_exceeds_the_start_of_a_scaling(original, train, convert, refused):
    scaling = ["model.rotary_scaling_factor=8", "model.rotary_original_max_positions=32"]
    told = train("run", *scaling, "train.steps=1", "data.val_fraction=0").out
    assert "Export" in told and "Evaluate" not in told
    assert "a context of 33 tokens" in convert("run", "run/hf", "hf")
    assert "\n# run\n" in Path("run/hf/README.md").read_text()
    convert("run", "long", "hf", "--context=200")
    convert("run", "long.gguf", "gguf", "--context=200")
    assert read("long/config.json")["max_position_embeddings"] == gguf_field("long.gguf", "llama.context_length") == 200
    assert "must be above 32" in refused("run", "hf", "--context=32")
    assert "has learned 96 positions" in refused(original("gpt2"), "hf", "--context=200")
