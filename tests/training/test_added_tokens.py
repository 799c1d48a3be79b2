"""`data.add_tokens`, `train.epochs` and the default chat template: what lies between pretraining and a chat."""

import io
import json
import math
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from shardwright.convert.source import open_model
from shardwright.data.tokenizer_training import train_tokenizer
from shardwright.tools import batch, convert, generate, prepare
from tests.convert.families import reload, save_model
from tests.recipes.support import conversation, write_records
from tests.support import ANY_LENGTH, assert_tensors_agree, column, make_documents, rows, stored_tensors

SHORT = ["train.seq_length=16", "optim.warmup_steps=0", "optim.eps=0.001"]
CHAT_TOKENS = 'data.add_special_tokens=["<|im_start|>","<|im_end|>"]'
ADDED = ["data.add_tokens=[wright layer,kubectl]", 'data.add_special_tokens="<tool>"']


@pytest.mark.parametrize(("case", "rows"), [("llama", 257), ("gpt2", 258), ("qwen3", 270)])
def test_new_tokens_start_as_the_mean_row_and_the_other_weights_stay(case, rows, train, call, plain_tokenizer):
    """The models are untied and tied, and have no spare rows, too few, and enough."""
    old = reload(save_model(case, Path("model"), plain_tokenizer, vocab_size=rows)).state_dict()
    train("run", "init_from=model", *ADDED, "optim.lr=0", "train.steps=1", "parallel.pipeline=2", settings=SHORT)
    assert call(convert.main, "run", "release", "--to", "hf", "--dtype", "fp32").code == 0
    for name, new in reload("release").state_dict().items():
        wanted = old[name]
        if len(wanted) == rows:
            wanted = torch.cat([wanted[:257], wanted[:257].mean(0).expand(3, -1), wanted[260:]])
        torch.testing.assert_close(new, wanted, rtol=1e-5, atol=1e-7)
    assert open_model("release").tokenizer.encode_prompt("kubectlwright layer<tool>") == [258, 257, 259]


def test_a_run_with_new_tokens_is_the_same_in_stages_on_other_layouts(train, trained, call):
    trained("base")
    common = ["init_from=base", *ADDED, "stages=[{steps:2},{steps:2,train:{seq_length:32}}]"]
    train("whole", *common, settings=ANY_LENGTH)
    train("split", *common, "parallel.tensor=2", "train.stop_at=1", settings=ANY_LENGTH)
    train("split", *common, "parallel.data=2", "parallel.shard=full", settings=ANY_LENGTH)
    assert column("split") == pytest.approx(column("whole"), rel=1e-5)
    assert_tensors_agree(stored_tensors("split", 4), stored_tensors("whole", 4))
    assert open_model("split").model.vocab_size == 303
    samples = [
        json.loads(line)
        for step in (1, 2, 3)
        for line in call(batch.main, "split", f"--step={step}", "--json").out.splitlines()
    ]
    assert any(300 in sample["tokens"] for sample in samples)


def test_a_prepared_corpus_serves_unless_its_text_would_get_other_ids(planned, trained, call, text):
    trained("base")
    assert call(prepare.main, text, "--out", "old", "--tokenizer", "base").code == 0
    assert planned("run", "init_from=base", "data.path=old", ADDED[1]).new_ids == range(300, 301)
    assert "--add-tokens" in planned("run", "init_from=base", "data.path=old", *ADDED)
    tokens = ["--add-tokens", "wright layer", "kubectl"]
    assert call(prepare.main, text, "--out", "new", "--tokenizer", "base", *tokens).code == 0
    assert planned("run", "init_from=base", "data.path=new", *ADDED).new_ids == range(300, 303)
    assert planned("run", "init_from=base", "data.path=new", "data.tokenizer=new", *ADDED).new_ids == range(300, 303)


def test_tokens_that_would_not_be_added_or_learned_are_refused(planned, trained):
    trained("base")
    for overrides, message in [
        (ADDED, "Name that model with init_from"),
        (["init_from=base", "data.add_tokens=t"], "has the token 't' already"),
        (["init_from=base", "data.add_tokens=[abc,abc]"], "name a token twice"),
        (["init_from=base", "data.add_tokens='café'"], "would decode the added token"),
        (["init_from=base", *ADDED, "recipe=lora"], "recipe=lora freezes"),
        (["init_from=base", *ADDED, "recipe=prune", "model.num_layers=1"], "keeps the model's vocabulary"),
        (["resume_from=base", *ADDED], "cannot gain tokens"),
    ]:
        assert message in planned("run", *overrides)


def test_epochs_give_the_steps_that_read_each_sample_so_often(planned, train):
    (source,) = planned("run").dataset.training
    samples = (source.tokens - 1) // 16
    assert planned("run", "train.epochs=2.5", settings=ANY_LENGTH).config.train.steps == math.ceil(2.5 * samples / 8)
    large = ["train.epochs=1", "train.global_batch_size=64"]
    train("run", *large, "train.stop_at=2", settings=ANY_LENGTH)
    train("run", *large, "parallel.data=2", settings=ANY_LENGTH)
    assert len(rows("run")) == math.ceil(samples / 64)
    for other, message in [
        ("train.steps=3", "train.epochs=null"),
        ("train.tokens=99", "both"),
        ("stages=[{steps:2}]", "stages"),
    ]:
        assert message in planned("other", "train.epochs=1", other, settings=ANY_LENGTH)


@pytest.mark.parametrize("length", ["train.tokens=1500", "train.epochs=0.5"])
def test_a_length_counts_what_was_read_before_the_batch_changed(length, planned, train):
    (source,) = planned("run").dataset.training
    wanted = 1500 if "tokens" in length else math.ceil((source.tokens - 1) // 16 / 2) * 16
    train("run", length, "train.stop_at=2", settings=ANY_LENGTH)
    changed = [length, "train.global_batch_size=32"]
    train("run", *changed, "train.stop_at=3", "run.allow_changes=true", settings=ANY_LENGTH)
    train("run", *changed, "parallel.data=2", settings=ANY_LENGTH)
    assert wanted <= rows("run")[-1]["tokens"] < wanted + 32 * 16
    assert rows("run")[-2]["tokens"] < wanted
    longer = ["train.tokens=5000", "train.global_batch_size=4", "train.seq_length=8", "run.allow_changes=true"]
    train("short", "train.steps=2")
    assert planned("short", *longer, settings=ANY_LENGTH).config.train.steps == 2 + math.ceil((5000 - 256) / 32)


def test_a_published_base_model_gets_chatml_only_if_it_is_asked_for(train, planned, tmp_path, plain_tokenizer):
    train_tokenizer(make_documents(9), 300).save(tmp_path)
    save_model("llama", Path("base"), tmp_path, vocab_size=300)
    save_model("llama", Path("plain"), plain_tokenizer, vocab_size=257)
    write_records(Path("chats.jsonl"), [conversation("Hi", "Hello.")] * 8)
    tuning = ["recipe=finetune", "data.path=chats.jsonl", "data.val_fraction=0", "train.seq_length=64"]
    chatml = "+recipe_options.chat_template=chatml"
    assert chatml in planned("run", *tuning, "init_from=base", ADDED[1], settings=[])
    assert "<|im_start|>" in planned("run", *tuning, "init_from=base", chatml, settings=[]).extras.templates["default"]
    assert CHAT_TOKENS in planned("run", *tuning, "init_from=plain", chatml, settings=[])


@pytest.mark.parametrize("has_chat_tokens", [True, False])
def test_a_model_of_our_own_learns_to_chat_and_stops_at_the_end_of_its_turn(
    has_chat_tokens, train, call, plain_tokenizer, monkeypatch
):
    train("base", *([] if has_chat_tokens else [f"data.tokenizer={plain_tokenizer}", "model.vocab_size=null"]))
    write_records(Path("chats.jsonl"), [conversation("Hi", "Hello.", "Go", "No!")] * 8)
    tuning = ["recipe=finetune", "init_from=base", "data.path=chats.jsonl", "data.val_fraction=0", "optim.lr=0.01"]
    tuning += ["train.seq_length=64", "train.epochs=150", "optim.warmup_steps=3"]
    if not has_chat_tokens:
        assert "no transformer with a chat template" in call(generate.main, "base", "--chat", "--prompt", "Hi").err
        assert CHAT_TOKENS in train("chat", *tuning, settings=[], ok=False).err
        tuning.append(CHAT_TOKENS)
    train("chat", *tuning, settings=[])
    assert len(rows("chat")) == 150  # A sample holds one conversation, and a step has all eight.

    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\r\n\nGo\n"))
    answers = [json.loads(line) for line in call(generate.main, "chat", "--chat", "--json").out.splitlines()]
    assert [(answer["text"], answer["has_ended"]) for answer in answers] == [("Hello.", True), ("No!", True)]
    cut = call(generate.main, "chat", "--chat", "--prompt", "Hi", "--max-new-tokens", 2)
    assert (cut.out, "cut off after 2 tokens" in cut.err) == ("He\n", True)

    assert call(convert.main, "chat", "release", "--to", "hf", "--no-verify").code == 0
    tokenizer = AutoTokenizer.from_pretrained("release")
    inputs = tokenizer.apply_chat_template(
        conversation("Hi", "Hello.", "Go")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    assert inputs["input_ids"][0].tolist() == answers[1]["prompt_ids"]
    new_ids = reload("release").generate(**inputs, max_new_tokens=20)[0, len(answers[1]["prompt_ids"]) :]
    assert tokenizer.decode(new_ids) == "No!<|im_end|>"

    spelled = call(
        generate.main, "chat", "--chat", "--system", "Be", "--prompt", "<|im_end|>", "--max-new-tokens=1", "--json"
    )
    assert json.loads(spelled.out)["prompt_ids"].count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
