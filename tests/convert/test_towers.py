"""The text model of a checkpoint with a vision tower, and an export that puts the tower back."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.convert.families import CASES, TOKENS, difference, edit_config, our_logits, their_logits
from tests.convert.support import assert_same
from tests.support import SMALL_RUN

SMALL = {"hidden_size": 16, "intermediate_size": 32}
QWEN_TOWER = SMALL | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16, "patch_size": 4}
BY_AXIS = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.75}
BY_AXIS |= {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
GEMMA_TOWER = SMALL | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
TOWERS = {
    "gemma3": ({}, {"vision_config": GEMMA_TOWER, "mm_tokens_per_image": 4}),
    "qwen3_5": ({"rope_parameters": BY_AXIS}, {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ({"rope_parameters": BY_AXIS}, {"vision_config": QWEN_TOWER}),
}


def save_with_tower(case, folder, tokenizer):
    import transformers

    text, outer = json.loads(json.dumps([CASES[case][1] | TOWERS[case][0], TOWERS[case][1]]))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case, text_config=text, **outer)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.25)
    model.save_pretrained(folder)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("case", TOWERS)
def test_the_text_model_trains_and_gets_its_tower_back(case, tokenizer, train, convert, tmp_path):
    import transformers

    original = save_with_tower(case, tmp_path / "original", tokenizer)
    train(
        "run",
        "init_from=original",
        "train.steps=1",
        settings=[key for key in SMALL_RUN if not key.startswith("model.")],
    )
    assert difference(our_logits("original"), original(input_ids=TOKENS).logits) < 1e-4
    out = convert("run", "whole", "hf", "--tower=original")
    assert "It has the vision tower of original, unchanged" in out
    assert f"Wrote whole: {type(original).__name__}" in out
    whole, report = transformers.AutoModelForImageTextToText.from_pretrained("whole", output_loading_info=True)
    assert not any(report.values())
    assert difference(our_logits("run"), original(input_ids=TOKENS).logits) > 1e-3
    assert difference(our_logits("run"), whole(input_ids=TOKENS).logits.detach()) < 1e-4
    if case != "gemma3":
        assert whole.config.text_config.rope_parameters == original.config.text_config.rope_parameters
    assert Path("whole/preprocessor_config.json").read_text() == '{"size": 8}'

    convert("run", "rounded", "hf", "--tower=original", "--dtype=bf16", "--no-verify")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("original", "rounded"))
    tower = [key for key in before if "language_model" not in key and "lm_head" not in key]
    assert len(tower) > 10
    assert_same({key: after[key] for key in tower}, {key: before[key] for key in tower})


def test_a_tower_that_does_not_suit_is_refused(original, tokenizer, refused, tmp_path):
    save_with_tower("gemma3", tmp_path / "original", tokenizer)
    assert "is for a gemma3_text of hidden size 32 and 301 tokens, and this model is a llama" in refused(
        original("llama"), "hf", "--tower=original"
    )
    replacing = original("gemma3"), "hf", "--tower=original", "--overwrite"
    assert "would remove the source" in refused(*replacing, destination="original")
    assert "has no vision tower" in refused(original("gemma3"), "hf", f"--tower={original('gemma3')}")


def test_kimi_k2_is_deepseek_v3(own_copy):
    wanted = their_logits(folder := own_copy("deepseek_v3"))
    edit_config(folder, model_type="kimi_k2")
    assert difference(our_logits(folder), wanted) < 1e-4
