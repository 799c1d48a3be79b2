"""Documents begin and end as the run's tokenizer has it, whatever stored them."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.conf.schema import DataConfig
from shardwright.data import indexed, shards
from shardwright.data.corpus import open_corpus
from shardwright.data.inputs import standard_library
from shardwright.data.interface import document_at
from shardwright.data.resolve import resolve
from shardwright.data.streams import Frame, framed
from shardwright.data.tokenizer import load_tokenizer
from shardwright.data.tokenizer_training import train_tokenizer
from shardwright.errors import UserError
from shardwright.stored.migrations.corpora import FIRST_RULES
from tests.data.support import documents_of, tokens_of, with_start_token, write_indexed
from tests.support import column, make_documents, rows


@pytest.fixture
def bodies(tokenizer):
    return [load_tokenizer(str(tokenizer)).encode_prompt(text) for text in make_documents(60)]


def stream_of(path, tokenizer):
    (source,) = resolve(DataConfig(path=path, tokenizer=str(tokenizer), val_fraction=0), None, None, print).training
    return tokens_of(source)


def joined(bodies, start=()):
    return [token for body in bodies for token in (*start, *body, 0)]


@pytest.mark.parametrize("start", [[], [300]])
def test_every_way_to_store_a_text_gives_one_stream(prepare, text, tokenizer, bodies, monkeypatch, start):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 300)
    starting = with_start_token(tokenizer, "starting")
    prepare(text, "--shard-tokens", 1000, out="plain")
    prepare(text, "--tokenizer", starting, "--shard-tokens", 1000, out="started")
    assert documents_of("started") == [[300, *body, 0] for body in bodies]
    write_indexed("bare", [[body] for body in bodies])
    write_indexed("ended", [[[*body, 0]] for body in bodies])
    paths = [str(text), "bare", "ended"]
    if start:
        write_indexed("whole", [[[300, *body, 0]] for body in bodies])
        paths += ["whole", "started"]
    for path in paths if start else [*paths, "plain"]:
        assert stream_of(path, starting if start else tokenizer) == joined(bodies, start)


@pytest.mark.parametrize("has_start", [False, True])
def test_a_corpus_gets_or_loses_its_start_tokens_for_the_model(prepare, text, tokenizer, bodies, has_start):
    starting = load_tokenizer(with_start_token(tokenizer, "starting"))
    Path("other").mkdir()
    (starting.with_start([]) if has_start else starting).save(Path("other"))
    prepare(text, "--tokenizer", "other")
    inherited = starting if has_start else starting.with_start([])
    (source,) = resolve(DataConfig(path="out", val_fraction=0), None, inherited, print).training
    assert tokens_of(source) == joined(bodies, [300] * has_start)


@given(st.lists(st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=6), max_size=9), min_size=1), st.data())
def test_any_range_of_joined_and_framed_pairs_is_read_right(tmp_path_factory, pairs, data):
    pairs, folder = [[[7], [8], *document] for document in pairs[:3]], tmp_path_factory.mktemp("pairs")
    marks = st.lists(st.integers(100, 200), max_size=2)
    frames = [Frame(data.draw(marks), data.draw(marks), data.draw(st.integers(0, 1))) for _ in pairs]
    for number, documents in enumerate(pairs):
        write_indexed(folder / str(number), [[document] for document in documents])
    wanted = [
        [*a, *document[skipped:], *b] for (a, b, skipped), pair in zip(frames, pairs, strict=True) for document in pair
    ]
    stream, owners = (
        [token for document in wanted for token in document],
        [n for n, document in enumerate(wanted) for _ in document],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexed, "_DOCUMENTS_AT_ONCE", 2)
        corpus = framed(open_corpus(str(folder)), frames)
        start = data.draw(st.integers(0, len(stream)))
        stop = data.draw(st.integers(start, len(stream)))
        assert (corpus.tokens, corpus.read(start, stop).tolist()) == (len(stream), stream[start:stop])
        assert [document_at(corpus, at) for at in range(start, stop)] == owners[start:stop]
        assert np.diff([*map(corpus.document_start, range(len(wanted) + 1))]).tolist() == [*map(len, wanted)]


def test_document_masks_act_on_a_pair_without_end_tokens(train, tokenizer, bodies):
    write_indexed("bare", [[body] for body in bodies])
    write_indexed("ended", [[[*body, 0]] for body in bodies])
    common = f"data.tokenizer={tokenizer}", "train.steps=2"
    assert "get <|endoftext|> as they" in train("a", "data.path=bare", "model.reset_attention_mask=true", *common).out
    train("b", "data.path=ended", "model.reset_attention_mask=true", *common)
    train("unmasked", "data.path=bare", *common)
    assert column("a") == column("b") != column("unmasked")


def test_a_pair_of_another_tokenizer_is_refused_and_one_of_sentences_is_not(call, tokenizer, bodies):
    backend = load_tokenizer(str(tokenizer)).decoder()
    end = backend.token_to_id("!")  # This is the lowest ordinary id.
    write_indexed("foreign", [[[*(300 + end - token for token in body), end]] for body in bodies[:12]])
    with pytest.raises(UserError, match=f"foreign end in token {end}, and the tokenizer ends them in 0"):
        stream_of("foreign", tokenizer)
    sentences = [[*body, backend.token_to_id(".")] for body in (document[4:] for document in bodies)]
    write_indexed("sentences", [[document] for document in sentences])
    assert stream_of("sentences", tokenizer) == joined(sentences)


def test_a_pair_is_held_against_the_tokenizers_own_ids_for_its_text(call):
    texts = [Path(file.location).read_text()[:1500] + "\nwhy?" for file in standard_library()[:400:5]]
    for name, (half, size) in {"right": (texts[::2], 600), "wrong": (texts[1::2], 700)}.items():
        Path(name).mkdir()
        train_tokenizer(half, size).save(Path(name))
    documents = [load_tokenizer("./right").encode_prompt(text) for text in texts]
    write_indexed("ended", [[[*document, 0]] for document in documents])
    write_indexed("questions", [[document] for document in documents])
    write_indexed(
        "made_up", [[[*document, 0]] for document in np.random.default_rng(0).integers(1, 600, (80, 99)).tolist()]
    )
    for path in ("ended", "questions"):
        assert stream_of(path, "./right") == joined(documents)
        with pytest.raises(UserError, match=f"{path} was made with another tokenizer"):
            stream_of(path, "./wrong")
    assert len(stream_of("made_up", "./wrong")) == 8000


def test_a_run_of_version_1_finds_the_tokens_past_a_short_index_of_documents(call, bodies):
    write_indexed("pair", [[body] for body in bodies])
    index = bytearray(Path("pair.idx").read_bytes())
    struct.pack_into("<Q", index, 26, 31)
    Path("pair.idx").write_bytes(index)
    corpus = open_corpus("pair", rules=FIRST_RULES)
    assert document_at(corpus, corpus.tokens - 1) == corpus.documents == 30


@pytest.mark.parametrize("path", ["many", "many/*.bin", "many/part_*", "many/part_{00..29}", "many/part_{00..29}.idx"])
def test_many_pairs_are_one_source(call, tokenizer, bodies, path):
    Path("many").mkdir()
    Path("many/README.md").write_text("about")
    for n in range(30):  # every other one lacks its end tokens
        write_indexed(f"many/part_{n:02}", [[body + [0] * (n % 2)] for body in bodies[2 * n : 2 * n + 2]])
    assert stream_of(path, tokenizer) == joined(bodies)


def test_many_sources_take_few_lines(train, tokenizer, bodies):
    Path("many").mkdir()
    for n in range(12):
        write_indexed(f"many/{n:02}", [[[*body, 0]] for body in bodies[5 * n : 5 * n + 5]])
    common = f"data.tokenizer={tokenizer}", "train.steps=1"
    assert "Data    many: " in train("one", "data.path=many", *common).out
    assert [key for key in rows("one")[-1] if "val" in key] == ["val_loss"]
    listed = ",".join(f"many/{n:02}" for n in range(12))
    assert "and 2 more sources" in train("listed", f"data.path=[{listed}]", *common).out
    assert "in data.val_path" in train("both", "data.path=many", "data.val_path=many/03", *common, ok=False).err


@pytest.mark.parametrize("entries", [[0], [0, 60], [0, 1, 2, 3]])
def test_the_sequences_are_the_documents_where_their_index_was_not_extended(call, bodies, entries):
    write_indexed("pair", [[body] for body in bodies])
    index = bytearray(Path("pair.idx").read_bytes()[: 34 + 12 * 60])
    index[26:34] = struct.pack("<Q", len(entries))
    Path("pair.idx").write_bytes(index + np.array(entries, "<i8").tobytes())
    assert documents_of("pair") == bodies


def overwrite(path, start, content):
    with Path(path).open("r+b") as file:
        os.pwrite(file.fileno(), content, start)


def test_no_damaged_token_is_read_from_a_shard(prepare, train, text, monkeypatch):
    monkeypatch.setattr(shards, "PAGE_BYTES", 1024)
    prepare(text)
    whole, first = open_corpus("out").read(0, 4000), open_corpus("out").index(0).token_offsets[0]
    overwrite("out/00000-00000.tar", first + 2 * 2000, bytes([whole[2000] % 256 ^ 1]))
    corpus = open_corpus("out")
    assert (corpus.read(0, 1000) == whole[:1000]).all()
    with pytest.raises(UserError, match=r"00000-00000\.tar is damaged"):
        corpus.read(2000, 2001)
    assert "00000-00000.tar is damaged" in train("run", "data.path=out", "train.steps=40", ok=False).err


@pytest.mark.parametrize("start", [9_999, 20_000, 39_999])
def test_a_hole_of_zeros_in_a_pair_is_refused(call, start):
    write_indexed("pair", [[[5, 6, 7, 0] * 250]] * 60)
    overwrite("pair.bin", 2 * 10_000, bytes(2 * 30_000))
    with pytest.raises(UserError, match=r"pair\.bin is damaged"):
        open_corpus("pair").read(start, start + 17)
    assert len(open_corpus("pair").read(1, 18)) == 17
