import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import webdataset

from shardwright.data import shards
from shardwright.data.agreement import part_lock
from shardwright.data.corpus import open_corpus
from shardwright.data.interface import document_at
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError
from shardwright.files import locked
from shardwright.tools import prepare as tool
from tests.data.support import contents, documents_of, json_lines, texts_of
from tests.support import ROOT, make_documents, python

DOCUMENTS, OUT, SMALL_SHARDS = make_documents(90), Path("out"), ["--shard-tokens", 900]


@pytest.fixture(autouse=True)
def _input(call):
    Path("in").mkdir()
    for n in range(6):
        Path(f"in/{n}.jsonl").write_text(json_lines([*DOCUMENTS[15 * n : 15 * n + 15], ""]))


def test_plain_webdataset_reads_our_shards_and_we_read_any_range(prepare, monkeypatch, tokenizer):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 300)
    prepare("in", *SMALL_SHARDS)
    backend = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    expected = [[*backend.encode(text).ids, 0] for text in DOCUMENTS]
    blocks = list(webdataset.WebDataset(sorted(map(str, OUT.glob("*.tar"))), shardshuffle=False).decode())
    found = [part.tolist() for b in blocks for part in np.split(b["tokens.npy"], b["ends.npy"][:-1])]
    assert found == expected == documents_of(OUT)

    manifest = json.loads((OUT / "manifest.json").read_text())
    assert len(blocks) > len(manifest["shards"]) > 3
    for shard in manifest["shards"]:
        assert hashlib.sha256((OUT / f"{shard['name']}.tar").read_bytes()).hexdigest() == shard["sha256"]
    corpus, stream = open_corpus("out"), [token for document in expected for token in document]
    owners = [n for n, document in enumerate(expected) for _ in document]
    for start in range(0, len(stream) - 1000, 37):
        assert corpus.read(start, start + 1000).tolist() == stream[start : start + 1000]
        assert document_at(corpus, start) == owners[start]


def test_any_number_of_workers_writes_the_same_bytes():
    many = make_documents(15_000, seed=1)  # several batches
    Path("in/many.jsonl").write_text(json_lines(many))
    for workers in (1, 3):
        result = python(ROOT / "tools/prepare.py", "in", "--out", workers, "--vocab-size", 400, "--workers", workers)
        assert (result.code, result.err) == (0, "")
    assert contents(Path("1")) == contents(Path("3"))
    assert texts_of(Path("3")) == DOCUMENTS + many


KILLED_AT_A_SHARD = """
import os, signal
from shardwright.data.shards import ShardWriter
from shardwright.tools.prepare import main

finish = ShardWriter.finish
def finish_and_die(self):
    shard = finish(self)
    if shard.name.endswith("3"):
        os.truncate(self._path, 700)
        os.kill(os.getpid(), signal.SIGKILL)
    return shard
ShardWriter.finish = finish_and_die
main()
"""


def test_preparation_goes_on_after_a_kill(prepare, tokenizer):
    arguments = ["in", *SMALL_SHARDS, "--tokenizer", tokenizer]
    assert python("-c", KILLED_AT_A_SHARD, *arguments, "--out", "out").code == -signal.SIGKILL
    assert "other settings (shard_tokens was 900" in prepare("in", ok=False).err
    written = (OUT / "00000-00002.tar").stat().st_mtime_ns
    out = prepare(*arguments).out
    assert "from shard 3 on" in out
    assert "96 in = 90 kept + 6 dropped" in out
    assert (OUT / "00000-00002.tar").stat().st_mtime_ns == written
    prepare(*arguments, out="whole")
    assert contents(OUT) == contents(Path("whole"))


def test_mending_a_file_costs_only_the_work_from_that_file_on(prepare, monkeypatch):
    monkeypatch.setattr("shardwright.data.encode._CHARACTERS_PER_CORE", 1)
    Path("in/4.jsonl").write_text(json_lines(make_documents(40, seed=1)) + "oops")
    prepare("in", *SMALL_SHARDS, ok=False)
    written = (OUT / "00000-00000.tar").stat().st_mtime_ns
    Path("in/4.jsonl").write_text(json_lines(["mended"]))
    prepare("in", *SMALL_SHARDS)
    prepare("in", *SMALL_SHARDS, out="whole")
    assert contents(OUT) == contents(Path("whole"))
    assert (OUT / "00000-00000.tar").stat().st_mtime_ns == written


@pytest.mark.parametrize("order", [[2, 0, 1], range(8)], ids=["3 parts", "more parts than files"])
def test_parts_in_any_order_give_one_corpus(prepare, order):
    for part in order:
        assert not (OUT / "manifest.json").exists()
        out = prepare("in", "--part", f"{part}/{len(order)}").out
    assert "96 in = 90 kept + 6 dropped" in out
    assert texts_of(OUT) == DOCUMENTS


def test_parts_that_start_together_share_one_tokenizer():
    command = [sys.executable, ROOT / "tools/prepare.py", "in", "--out", "out", "--vocab-size", "300", "--part"]
    parts = [subprocess.Popen([*command, f"{n}/3"], stdout=subprocess.PIPE, text=True) for n in range(3)]
    out = "".join(part.communicate(timeout=300)[0] for part in parts)
    assert [part.returncode for part in parts] == [0, 0, 0]
    assert out.count("Training a tokenizer") == out.count("is ready") == 1
    assert texts_of(OUT) == DOCUMENTS


def test_a_finished_corpus_and_other_folders_are_never_overwritten(prepare):
    prepare("in", out="in/out")
    before = contents(Path("in/out"))
    assert "already prepared" in prepare("in", out="in/out").out
    assert "whose input files were different" in prepare("in/0.jsonl", out="in/out", ok=False).err
    assert "other settings" in prepare("in", "--vocab-size", 280, out="in/out", ok=False).err
    assert contents(Path("in/out")) == before
    Path("mine").mkdir()
    Path("mine/tokenizer.json").write_text("precious")
    assert "not empty" in prepare("in", out="mine", ok=False).err
    assert "lies within" in prepare("in", out=".", ok=False).err


def write_word_tokenizer(size, added=()):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_tokens(list(added))
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save("words.json")


@pytest.mark.parametrize(
    ("size", "added", "ids"),
    [(65536, [], [1, 2, 65535]), (65536, ["w65536"], [65535, 65536, 3]), (70001, [], [65535, 65536, 70000])],
)
def test_large_ids_survive_and_nothing_is_truncated_or_padded(prepare, size, added, ids):
    write_word_tokenizer(size, added)
    Path("a.txt").write_text(" ".join(f"w{n}" for n in ids))
    prepare("a.txt", "--tokenizer", "words.json", "--eod-token", "w7")
    assert documents_of(OUT) == [[*ids, 7]]
    assert open_corpus("out").read(0, 1).itemsize == (2 if max(ids) < 65536 else 4)


def test_the_end_token_comes_from_the_tokenizers_own_settings(prepare):
    write_word_tokenizer(9)
    assert "no token <|endoftext|>" in prepare("in", "--tokenizer", "words.json", ok=False).err
    Path("tokenizer_config.json").write_text('\ufeff{"eos_token": {"content": "w5"}}')
    assert load_tokenizer("words.json").end_id == 5
    assert "not in the format" in prepare("in", "--tokenizer", "in/0.jsonl", ok=False).err


def test_transformers_loads_a_trained_tokenizer_and_it_splits_words_and_digits(prepare):
    from transformers import AutoTokenizer

    prepare("in", "--vocab-size", 300)
    theirs = AutoTokenizer.from_pretrained("out")
    assert [[*theirs(text).input_ids, theirs.eos_token_id] for text in DOCUMENTS] == documents_of(OUT)
    words = [word for word, _ in theirs.backend_tokenizer.pre_tokenizer.pre_tokenize_str("It's  2026!")]
    assert words == ["It", "'s", "ĠĠ", "2", "0", "2", "6", "!"]


@pytest.mark.slow
def test_a_tokenizer_comes_from_hugging_face_by_name(prepare):
    Path("a.txt").write_text("Hello world")
    prepare("a.txt", "--tokenizer", "openai-community/gpt2")
    assert documents_of(OUT) == [[15496, 995, 50256]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate(OUT / "00000-00000.tar", 2000), "has 2,000 bytes"),
        (lambda: os.truncate(OUT / "00000-00000.tar", 999_000), "has 999,000 bytes"),
        (lambda: (OUT / "00000-00000.tar").unlink(), "is missing"),
        (lambda: (OUT / "00000-00000.index.npy").write_bytes(bytes(999)), "checksum"),
        (lambda: (OUT / "manifest.json").write_text('{"format": "shardwright corpus", "version": 3}'), "version 3"),
    ],
)
def test_a_damaged_corpus_is_named(prepare, call, damage, message):
    prepare("in")
    damage()
    with pytest.raises(UserError, match=message):
        open_corpus("out").read(0, 1)
    assert message in call(tool.main, "--check", "out").err


def test_check_finds_every_changed_byte(prepare, call):
    prepare("in", *SMALL_SHARDS)
    assert "match their checksums" in call(tool.main, "--check", "out").out
    for name in ("00000-00001.tar", "00000-00003.tar"):
        content = bytearray((OUT / name).read_bytes())
        content[2000] ^= 1
        (OUT / name).write_bytes(content)
    result = call(tool.main, "out", "--check")
    assert (result.code, re.findall(r"\d+-\d+\.tar", result.err)) == (1, ["00000-00001.tar", "00000-00003.tar"])
    assert "not a finished corpus" in call(tool.main, "--check", "in").err
    assert "takes no other option" in call(tool.main, "--check", "out", "--skip-bad").err
    assert "a prepared corpus already" in prepare("out", out="again", ok=False).err


def test_an_attempt_that_came_to_nothing_leaves_no_tokenizer_behind(prepare):
    Path("in/0.jsonl").rename("kept.jsonl")
    Path("in/0.jsonl").touch()
    prepare("in/0.jsonl", "--vocab-size", 300, ok=False)
    assert "vocabulary 300" in prepare("in", "--vocab-size", 300).out


def test_a_running_part_holds_the_others_to_its_settings(prepare):
    prepare("in/0.jsonl", "--part", "0/3", "--vocab-size", 280)  # which has no file, and so writes no shard
    with locked(part_lock(OUT, 0)):
        assert "other settings" in prepare("in/0.jsonl", "--part", "1/3", "--vocab-size", 270, ok=False).err


def test_parts_keep_their_files_when_one_is_mended_and_must_name_the_same(prepare):
    for part in (0, 1):
        prepare("in", "--part", f"{part}/3")
    Path("link").symlink_to("in")
    assert "the first input was" in prepare("link", "--part", "2/3", ok=False).err
    more = make_documents(400, seed=1)
    Path("in/5.jsonl").write_text(json_lines(more))
    prepare("in", "--part", "2/3")
    assert texts_of(OUT) == DOCUMENTS[:75] + more


@pytest.mark.parametrize("kind", ["unigram", "words"])
def test_a_special_token_in_the_models_own_vocabulary_stays_text(prepare, kind):
    pieces = ["<unk>", "</s>", "a", "<", "/", "s", ">"]
    unigram = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0)
    words = tokenizers.models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "<unk>")
    backend = tokenizers.Tokenizer(unigram if kind == "unigram" else words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(pieces[:2])
    backend.add_tokens(["extra"])
    backend.save("t.json")
    Path("a.txt").write_text("a </s> extra")
    prepare("a.txt", "--tokenizer", "t.json")
    assert documents_of(OUT) == [[2, *([3, 4, 5, 6] if kind == "unigram" else [0]), 7, 1]]


def test_tokenizers_differ_by_what_they_do_and_not_by_how_they_are_written(tokenizer):
    original = load_tokenizer(str(tokenizer))

    def digest(end_token=None, model=(), **changes):
        definition = json.loads(original.definition) | changes
        definition["model"].update(model)
        return Tokenizer.parse(json.dumps(definition, indent=3), end_token, "test").digest

    merges = json.loads(original.definition)["model"]["merges"]
    assert digest(model={"merges": [" ".join(pair) for pair in merges]}) == original.digest
    others = [digest("a"), digest(model={"merges": merges[:-1]}), digest(normalizer={"type": "Lowercase"})]
    assert original.digest not in others
