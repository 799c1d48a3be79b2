"""Evaluating and generating, against transformers and against a pass without a cache."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from shardwright.conf.model_keys import PositionType
from shardwright.data.tokenizer import load_tokenizer
from shardwright.inference.generation import Sampling, as_text, cached_logits, generate
from shardwright.models.language_model import LanguageModel
from shardwright.parallel.mcore import ModelParallelConfig
from shardwright.tools import evaluate, prepare
from shardwright.tools import generate as generate_tool
from tests.convert.families import difference, reload, save_model
from tests.support import column, make_documents, small_config


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory, tokenizer):
    return save_model("gpt2", tmp_path_factory.mktemp("gpt2"), tokenizer)


@pytest.mark.parametrize("length", [7, 96])
def test_scores_count_each_token_and_byte_once(length, call, gpt2, tokenizer, tmp_path):
    documents = [*make_documents(45, seed=3), "spells <|endoftext|> out"]
    Path("text.jsonl").write_text("".join(json.dumps({"body": document}) + "\n" for document in documents))
    backend = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    backend.encode_special_tokens = True
    ids = torch.tensor([0, *(token for document in documents for token in (*backend.encode(document).ids, 0))])
    model, count = reload(gpt2), len(ids) - 1
    windows = [ids[first : first + length + 1] for first in range(0, count, length)]
    nats = sum(F.cross_entropy(model(w[None, :-1]).logits[0], w[1:], reduction="sum").item() for w in windows)
    wanted = {"loss": nats / count, "perplexity": math.exp(nats / count), "tokens": count}
    wanted["bits_per_byte"] = nats / math.log(2) / len("".join(documents).encode())

    assert call(prepare.main, "text.jsonl", "--text-field=body", "--out=corpus", "--tokenizer", tokenizer).code == 0
    for data in (["text.jsonl", "--text-field=body"], ["corpus"]):
        result = call(evaluate.main, gpt2, "--seq-length", length, "--json", "--data", *data)
        assert json.loads(result.out) == pytest.approx(wanted, rel=1e-5)


def test_a_run_scores_its_own_validation_loss_until_its_data_changes(train, call, text):
    Path("text.jsonl").write_text(text.read_text())
    options = ["moe=mixtral", "model.reset_attention_mask=true", "parallel.tensor=2", "parallel.sequence=true"]
    train("run", "data.path=text.jsonl", *options)
    scores = json.loads(call(evaluate.main, "run", "--json").out)
    assert scores["loss"] == pytest.approx(column("run", "val_loss")[-1], rel=1e-5)
    Path("text.jsonl").write_text(text.read_text().replace("the", "a"))
    assert "has changed. Give text or a corpus with --data" in call(evaluate.main, "run").err


@pytest.mark.parametrize(
    ("tool", "flags", "message"),
    [
        (evaluate, [], "--data"),
        (evaluate, ["--data=absent.txt"], "absent.txt"),
        (evaluate, ["--seq-length=97"], "96 learned positions"),
        (generate_tool, ["--max-new-tokens=97"], "Give --max-new-tokens 96"),
        (generate_tool, ["--top-k=3"], "add --temperature"),
        (generate_tool, ["--temperature=nan"], "at least 0"),
        (generate_tool, ["--prompt=caf\udce9"], "not UTF-8"),
    ],
)
def test_a_mistake_gets_a_message(tool, flags, message, call, gpt2):
    result = call(tool.main, gpt2, *flags)
    assert result.code != 0 and result.out == "" and message in result.err


@pytest.mark.parametrize("case", ["llama", "mistral", "gpt2", "gpt_neox", "mixtral"])
def test_greedy_tokens_are_those_of_transformers(case, call, tokenizer, tmp_path):
    folder = save_model(case, tmp_path / "model", tokenizer)
    found = json.loads(call(generate_tool.main, folder, "--prompt=the größe", "--max-new-tokens=30", "--json").out)
    backend = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    wanted = reload(folder).generate(torch.tensor([backend.encode("the größe").ids]), max_new_tokens=30)[0].tolist()
    assert found["prompt_ids"] + found["new_ids"] == [token for token in wanted if token != 0]
    assert found["text"] == backend.decode(wanted) and len(found["new_ids"]) > 10


@pytest.mark.parametrize("kind", get_args(PositionType))
def test_the_cache_changes_no_logit_for_any_position_type(kind):
    options = {"position_embedding_type": kind, "num_moe_experts": 4, "moe_frequency": 2}
    options |= {"max_position_embeddings": 24} if kind == "learned_absolute" else {}
    module = LanguageModel(ModelParallelConfig(), small_config(options).model).eval().requires_grad_(False)
    ids = torch.randint(37, (24,), generator=torch.Generator().manual_seed(0))
    next_logits = cached_logits(module, torch.device("cpu"))
    found = torch.stack([next_logits(ids[:count].tolist()) for count in range(3, 25)])
    assert difference(found, module.output(module.hidden(ids[:, None]))[2:, 0]) < 1e-4


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(1.0), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampling(1.0, top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(1.0, top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_samples_follow_the_distribution(sampling, shares):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    counts = Counter(generate(lambda _: logits, [0], 3000, [], sampling))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert set(counts) == {token for token in range(4) if shares[token]}


def test_generation_ends_with_the_document():
    assert list(generate(lambda ids: torch.eye(9)[len(ids)], [0], 8, [7, 4], Sampling())) == [1, 2, 3]


def test_a_seed_repeats_its_text_and_escape_sequences_stay_text(call, gpt2):
    texts = [call(generate_tool.main, gpt2, "--prompt=\x1b[2J", "--temperature=1", f"--seed={n}").out for n in "112"]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].startswith(r"\x1b[2J") and "\x1b" not in "".join(texts)


def test_a_character_of_several_tokens_is_shown_once_it_is_whole(tokenizer):
    ours = load_tokenizer(str(tokenizer))
    parts = list(as_text(ours, ours.encode_prompt("a"), ours.encode_prompt("€")))
    assert parts == ["", "", "€", ""]
