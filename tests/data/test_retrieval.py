"""The retrieval database, against a brute-force search over records that the test cuts itself."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from shardwright.conf.schema import DataConfig
from shardwright.data.blend import Blend, TrainingSamples
from shardwright.data.dataset import ValidationSamples
from shardwright.data.loader import Loader
from shardwright.data.resolve import resolve
from shardwright.data.retrieval import build, index
from shardwright.data.retrieval.database import Database
from shardwright.data.retrieval.embedders import LexicalEmbedder, load_embedder
from shardwright.data.retrieval.labels import fingerprint
from shardwright.data.retrieval.samples import WithNeighbors
from shardwright.data.retrieval.search import open_searcher
from shardwright.data.tokenizer import load_tokenizer
from shardwright.tools import neighbors, prepare
from tests.megatron import IndexedDatasetBuilder
from tests.support import make_documents

M, K = 8, 3
SMALL = ["--chunk-size", M, "--neighbors", K, "--embedder", "lexical"]


def write_corpus(call, tokenizer, name, documents):
    Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    assert call(prepare.main, f"{name}.jsonl", "--out", name, "--tokenizer", tokenizer).code == 0


@pytest.fixture
def tool(call, tokenizer, monkeypatch):
    """The command, beside a corpus that takes several files. Its first document is one phrase, again and again."""
    monkeypatch.setattr(build, "SEGMENT_CHUNKS", 100)
    monkeypatch.setattr(build, "_BLOCK_CHUNKS", 64)
    write_corpus(call, tokenizer, "corpus", ["the shard of the wright and " * 200, *make_documents(60)])

    def tool(*arguments, out="db", ok=True):
        result = call(neighbors.main, "corpus", "--out", out, *SMALL, *arguments)
        assert (result.code == 0) == ok, result.err
        return result

    return tool


def dataset_of(name, **options):
    return resolve(DataConfig(path=str(Path(name).absolute()), **options), None, None, print)


def documents_of(source):
    """Each one's label, with its stretch in the source."""
    corpus = source.open().corpus
    bounds = [(corpus.document_start(n), corpus.document_start(n + 1)) for n in range(corpus.documents)]
    return [
        (fingerprint(corpus.read(a, b)), corpus.read(max(a, x), min(b, y)).tolist())
        for a, b in bounds
        for x, y in source.ranges
        if a < y and x < b
    ]


def records_of(source):
    """Each with its document."""
    return [(n, tokens[at : at + 2 * M]) for n, tokens in documents_of(source) for at in range(0, len(tokens), M)]


def padded(rows, width):
    return np.array([row[:width] + [-1] * (width - len(row[:width])) for row in rows])


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_records_are_chunks_of_training_documents_with_what_follows_them(tool):
    assert "exact search" in tool().out
    database, dataset = Database("db"), dataset_of("corpus")
    found = [(n, tokens.tolist()) for n, tokens in map(database.record, range(database.records))]
    assert found == records_of(dataset.training[0])
    assert dict(documents_of(dataset.validation[0])).keys().isdisjoint(n for n, _ in found)
    assert len(list(Path("db").glob("records-*"))) > 3
    assert not list(Path("db").rglob("embeddings-*.bin"))


@pytest.mark.parametrize("side", ["training", "validation"])
def test_a_sample_gets_its_chunks_nearest_records_of_other_documents(tool, side):
    tool()
    dataset = dataset_of("corpus")
    (source,), records = getattr(dataset, side), records_of(dataset.training[0])
    keys, owners = LexicalEmbedder()(padded([tokens for _, tokens in records], M)), np.array([n for n, _ in records])
    stream = [n for n, tokens in documents_of(source) for _ in tokens]
    if side == "training":
        samples, count = TrainingSamples(Blend.begin([source], 4 * M, seed=3)), (source.tokens - 1) // (4 * M)
    else:
        samples, stream = ValidationSamples(source, 4 * M), [stream[-1], *stream[:-1]]
        count = samples.count + 1
    with_neighbors, checked = WithNeighbors(samples, [source], Database("db"), 2), 0
    for number in range(count):
        sample, row, start = with_neighbors.sample(number, 300), samples.read(number, 300), samples.place(number).start
        assert [sample.tokens[0], *sample.labels] == row.clip([0] + [-1] * 4 * M).tolist()
        assert sample.extras["neighbors"].shape == (4, 2, 2 * M)
        for u, found in enumerate(sample.extras["neighbors"]):
            documents = np.array(stream[start + u * M : start + u * M + M])
            if len(documents) < M:
                assert (found == -1).all()
                continue
            query = LexicalEmbedder()(np.where(documents == documents[-1], row[u * M : u * M + M], -1)[None])[0]
            others = ~np.isin(owners, stream[start + u * M + M - 1 : start + u * M + 2 * M])
            allowed = padded([tokens for (_, tokens), is_other in zip(records, others, strict=True) if is_other], 2 * M)
            assert all((allowed == record).all(1).any() for record in found)
            assert LexicalEmbedder()(found[:, :M]) @ query == pytest.approx(
                np.sort(keys[others] @ query)[:-3:-1], abs=2e-3
            )
            checked += 1
    assert checked >= source.tokens // M - 4


@pytest.mark.parametrize("factory", ["Flat", "IVF16,PQ96x4fs", "HNSW8"])
def test_no_stored_neighbour_is_of_its_own_document_and_all_are_found(tool, monkeypatch, factory):
    monkeypatch.setattr(index, "_PROBED_LISTS", 1)
    result = tool("--index", factory)
    database, (source,) = Database("db"), dataset_of("corpus").training
    stream = np.array([n for n, tokens in documents_of(source) for _ in tokens])
    owners, following = stream[M - 1 :: M], stream[2 * M - 1 :: M]
    stored = database.stored_neighbors(0, 0, len(owners))
    assert (stored >= 0).all()
    assert set(owners) <= set(np.load("db/documents.npy"))
    assert (np.load("db/documents.npy")[stored] != owners[:, None]).all()
    assert (np.load("db/documents.npy")[stored[:-1]] != following[:, None]).all()
    assert ("recall" in result.out) == (factory != "Flat")


def test_recall_is_measured_against_exact_search(tool):
    tool("--index", "IVF4,Flat", out="all")
    tool("--index", "PQ2x4", out="coarse")
    assert Database("all").index["recall"] == 1 > 0.7 > Database("coarse").index["recall"] > 0


def test_a_large_database_gets_an_approximate_index(tool, monkeypatch):
    monkeypatch.setattr(index, "MOST_FOR_EXACT", 100)
    assert "PQ384x4fs, recall" in tool().out


def test_the_batches_are_the_same_for_any_number_of_ranks(tool):
    tool()
    sources = dataset_of("corpus").training
    samples = WithNeighbors(TrainingSamples(Blend.begin(sources, 2 * M, 0)), sources, Database("db"), K)
    whole = next(Loader(8, 2, 300).batches(samples, [40]))
    assert (whole.tokens.shape, whole.extras["neighbors"].shape) == ((4, 2 * M, 2), (4, 2, K, 2 * M, 2))
    for rank in (0, 1):
        share = next(Loader(8, 2, 300, rank, 2, workers=3).batches(samples, [40]))
        assert share.map(np.ndarray.tolist) == whole[rank::2].map(np.ndarray.tolist)


def test_parts_in_any_order_give_the_same_files(tool):
    tool(out="whole")
    assert "run each part's command again" in tool("--part", "2/3").out
    tool("--part", "0/3")
    assert "Run the others" in tool("--part", "1/3").out
    with pytest.raises(ValueError, match="not a finished retrieval database"):
        Database("db")
    tool("--part", "0/3")
    assert "is ready" in tool("--part", "2/3").out
    assert files_of("db") == files_of("whole")


class Killed(BaseException):
    pass


def test_a_kill_before_any_rename_loses_only_that_file(tool, monkeypatch):
    tool(out="whole")
    rename, renamed = os.rename, []

    def rename_every_other_time(source, target):
        renamed.append(Path(target).name)
        if renamed.count(renamed[-1]) == 1:
            raise Killed
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_every_other_time)
    while not Path("db/database.json").exists():
        try:
            tool()
        except Killed:
            continue
    assert files_of("db") == files_of("whole")
    assert {renamed.count(name) for name in renamed if name.endswith(".bin")} == {2}


def test_the_records_may_be_of_another_corpus_and_outlive_it(tool, call, tokenizer):
    write_corpus(call, tokenizer, "other", make_documents(20, seed=1))
    tool("--records", "other", "corpus")
    other, own = dataset_of("other", val_fraction=0).training[0], dataset_of("corpus").training[0]
    wanted = [tokens for _, tokens in records_of(other) + records_of(own)]
    shutil.rmtree("other")
    database = Database("db")
    assert [tokens.tolist() for _, tokens in map(database.record, range(database.records))] == wanted


def test_another_packaging_of_the_corpus_leaks_neither_labels_nor_validation_text(tool, call, tokenizer):
    call(prepare.main, "corpus.jsonl", "--out", "again", "--tokenizer", tokenizer, "--shard-tokens", 500)
    tool(out="own")
    tool("--records", "again")
    own, again = Database("own"), Database("db")
    assert again.layout.stored[0].tokens > own.layout.stored[0].tokens
    assert (again.tokens(np.arange(again.records)) == own.tokens(np.arange(own.records))).all()
    for source in (0, 1):
        assert (again.stored_neighbors(source, 0, 10**4) == own.stored_neighbors(source, 0, 10**4)).all()


def test_a_repeated_document_finds_no_copy_of_itself_and_no_validation_text_is_stored(tool, call, tokenizer):
    write_corpus(call, tokenizer, "twice", make_documents(40) * 2)
    assert call(neighbors.main, "twice", "--out", "db", *SMALL, "--val-fraction", 0.1).code == 0
    database, dataset = Database("db"), dataset_of("twice", val_fraction=0.1)
    texts = [(n, tuple(tokens)) for n, tokens in documents_of(dataset.training[0])]
    stream, labels = [tokens for _, tokens in texts for _ in tokens], np.load("db/documents.npy")
    for own, found in zip(stream[M - 1 :: M], database.stored_neighbors(0, 0, len(stream) // M), strict=True):
        assert own not in [dict(texts)[label] for label in labels[found]]
    assert dict(documents_of(dataset.validation[0])).keys().isdisjoint(labels)


def test_a_document_that_validation_cuts_apart_is_stored_without_that_stretch(tool, call, tokenizer):
    write_corpus(call, tokenizer, "books", [" ".join(make_documents(20, seed)) for seed in range(3)])
    assert call(neighbors.main, "books", "--out", "db", *SMALL).code == 0
    database, dataset = Database("db"), dataset_of("books")
    found = [(n, tokens.tolist()) for n, tokens in map(database.record, range(database.records))]
    assert found == records_of(dataset.training[0])
    ((cut, _),) = documents_of(dataset.validation[0])
    assert cut not in np.load("db/documents.npy")[database.stored_neighbors(1, 0, dataset.validation[0].tokens // M)]


def test_zeros_in_a_file_of_records_are_refused(tool):
    tool()
    Path("db/records-00000.bin").write_bytes(bytes(Path("db/records-00000.bin").stat().st_size))
    with pytest.raises(ValueError, match=r"records-00000\.bin is damaged"):
        Database("db").record(3)


@pytest.mark.parametrize(
    ("document", "message"),
    [([5, 6, 7], "end in token 7"), ([5, 65868, 0], "holds token 65868")],
)
def test_megatron_files_need_the_tokenizer_that_made_them(tool, call, tokenizer, document, message):
    builder = IndexedDatasetBuilder("pair.bin", np.int32)
    for _ in range(9):
        builder.add_document(np.array(document), [len(document)])
    builder.finalize("pair.idx")
    arguments = ["pair", "--out", "db", *SMALL, "--val-fraction", 0]
    assert "Set --tokenizer to" in call(neighbors.main, *arguments).err
    assert message in call(neighbors.main, *arguments, "--tokenizer", tokenizer).err


def test_the_index_that_one_part_asks_for_is_built_by_any(tool):
    tool("--part", "0/2", "--index", "IVF4,Flat")
    assert "as IVF4,Flat" in tool("--part", "1/2").out


def test_a_database_of_one_document_has_no_neighbours_for_it(call, tokenizer):
    write_corpus(call, tokenizer, "one", ["the shard"])
    assert (
        "lack neighbours"
        in call(neighbors.main, "one", "--out", "db", *SMALL, "--chunk-size", 1, "--val-fraction", 0).out
    )
    database = Database("db")
    assert (database.tokens(database.stored_neighbors(0, 0, 2)) == -1).all()


def test_a_chunk_is_shown_beside_its_neighbours(tool, call):
    tool()
    shown = call(neighbors.main, "db", "--show", 1).out
    assert [line.split(":")[0] for line in shown.splitlines() if line.startswith("===")] == [
        "=== chunk 1 of corpus",
        *(f"=== neighbour {n}" for n in (1, 2, 3)),
    ]
    database = Database("db")
    tokens = database.record(database.stored_neighbors(0, 1, 1)[0, 0])[1]
    assert load_tokenizer("./db").decoder().decode(tokens[:M].tolist()) in shown
    assert "has chunks 0 to" in call(neighbors.main, "db", "--show", 10**6).err


def test_mistakes_are_named_and_spoil_nothing(tool, call, tokenizer):
    assert "FAISS cannot build the index Best" in tool("--index", "Best", ok=False).err
    assert not Path("db").exists()
    assert "FAISS cannot build the index IVF9999" in tool("--index", "IVF9999,Flat", ok=False).err
    assert "Embedding" not in tool().out
    before = files_of("db")
    assert "other settings (chunk_size" in tool("--chunk-size", 4, ok=False).err
    assert "training text" in tool("--val-fraction", 0.5, ok=False).err
    assert "has the index Flat" in tool("--index", "HNSW8", ok=False).err
    assert files_of("db") == before

    assert "is not empty" in tool(out="corpus", ok=False).err
    write_corpus(call, tokenizer, "held", make_documents(5, seed=2))
    assert "is validation text" in tool("--val-path", "held", "--records", "held", out="new", ok=False).err
    assert call(prepare.main, "held.jsonl", "--out", "foreign", "--vocab-size", 260).code == 0
    assert "another tokenizer" in tool("--records", "foreign", out="new", ok=False).err
    Path("empty").mkdir()
    assert "cannot be loaded" in tool("--embedder", "empty", out="new", ok=False).err


def test_the_lexical_embedder_is_fixed_and_ignores_padding():
    """Stored indexes depend on it."""
    vectors = LexicalEmbedder()(np.array([[5, 9, 5, -1], [-1, 5, 9, 5], [5, 9, 5, 9], [9, 5, 7, 7]]))
    assert (vectors[0] == vectors[1]).all()
    assert vectors @ vectors[0] == pytest.approx([1, 1, 1, 3 / np.sqrt(4 * 6)])
    assert {int(n): float(vectors[0, n]) for n in vectors[0].nonzero()[0]} == {8: -0.5, 222: -0.5, 225: -0.5, 284: 0.5}


def test_an_encoders_key_is_its_mean_state_whatever_the_batch(tokenizer, tmp_path):
    import torch
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_file=str(tokenizer / "tokenizer.json"), pad_token="<|endoftext|>")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertModel(BertConfig(vocab_size=300, **sizes)).eval()
    for part in (theirs, model):
        part.save_pretrained(tmp_path)
    chunks = [theirs(text)["input_ids"] for text in ("the shard of the wright", "42", "naïve token")]
    found = load_embedder(str(tmp_path), load_tokenizer(str(tokenizer)))(padded(chunks, 30))
    for vector, ids in zip(found, chunks, strict=True):
        mean = model(torch.tensor([ids])).last_hidden_state[0].mean(0).detach()
        assert vector == pytest.approx((mean / mean.norm()).numpy(), abs=1e-5)


@pytest.mark.slow
def test_the_default_embedder_finds_meaning(call, tokenizer):
    texts = [
        "A puppy barks loudly.",
        "Interest rates rose.",
        "The dog is making noise.",
        "Banks charge more for loans.",
    ]
    write_corpus(call, tokenizer, "corpus", texts)
    arguments = ["--chunk-size", 32, "--val-fraction", 0]
    assert "all-MiniLM-L6-v2" in call(neighbors.main, "corpus", "--out", "db", *arguments).out
    database, (source,) = Database("db"), dataset_of("corpus", val_fraction=0).training
    searcher = open_searcher(database, load_tokenizer("./db"))
    labels, tokens = zip(*documents_of(source), strict=True)
    assert searcher.search(padded(tokens, 32), 1, np.array(labels)[:, None])[:, 0].tolist() == [2, 3, 0, 1]
