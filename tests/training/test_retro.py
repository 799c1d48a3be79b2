"""Retrieval models from their database to their release."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from shardwright.convert.load import load_model
from shardwright.convert.source import open_model
from shardwright.data.retrieval.database import Database
from shardwright.inference.overlap import longest_shared_runs
from shardwright.inference.retrieval import open_retriever
from shardwright.tools import convert, evaluate, generate, neighbors, prepare, verify
from tests.support import (
    ANY_DEPTH,
    FOUR_LAYERS,
    assert_identical,
    assert_tensors_agree,
    column,
    make_documents,
    stored_tensors,
)

LEXICAL = ["retrieval.embedder=lexical"]
SHAPE = [
    FOUR_LAYERS,
    "model.chunk_size=4",
    "model.dec_cross_attention=[1,3]",
    "model.version=2",
    "model.enc_num_layers=1",
]
RETRO = ["model.arch=retro", *SHAPE, *LEXICAL]
CPU = torch.device("cpu")


def as_json(call, tool, *arguments):
    result = call(tool.main, *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_a_run_is_the_same_across_layouts_and_resumes(train):
    mixture = ["moe=mixtral", "model.num_moe_experts=4", "model.moe_frequency=2"]
    assert "2 neighbours a chunk in layers 1, 3" in train("one", *RETRO, *mixture).out
    sequence = ["parallel.tensor=2", "parallel.sequence=true", "parallel.pipeline=2"]
    assert "Embedding" not in train("many", *RETRO, *mixture, *sequence, "train.stop_at=2").out
    train(
        "many",
        *RETRO,
        *mixture,
        "parallel.expert=2",
        "model.activations_checkpoint_granularity=full",
        "train.stop_at=4",
    )
    train("many", *RETRO, *mixture, "parallel.pipeline=4")
    assert column("many") == pytest.approx(column("one"), rel=1e-5)
    assert column("many", "val_loss")[-1] == pytest.approx(column("one", "val_loss")[-1], rel=1e-5)
    assert_tensors_agree(stored_tensors("many", 6), stored_tensors("one", 6))


@pytest.mark.parametrize("experiment", ["tiny_retro", "retro_172m"])
def test_verify_takes_the_experiments(call, experiment):
    result = call(verify.main, f"+exp={experiment}", "parallel.pipeline=2")
    assert (result.code, result.err) == (0, "")


def test_a_database_for_something_else_is_refused(call, train, text):
    def database(name, corpus, *options):
        assert (
            call(neighbors.main, corpus, "--out", name, "--embedder", "lexical", "--chunk-size", 4, *options).code == 0
        )

    def refusal(name, *overrides):
        return train("run", *RETRO, "data.path=corpus", f"retrieval.path={name}", *overrides, ok=False).err

    Path("other.jsonl").write_text(
        "".join(json.dumps({"text": document}) + "\n" for document in make_documents(9, seed=1))
    )
    call(prepare.main, text, "--out", "corpus", "--vocab-size", 300)
    call(prepare.main, text, "--out", "recut", "--vocab-size", 280)
    call(prepare.main, "other.jsonl", "--out", "other", "--tokenizer", "./corpus")
    for name in ("corpus", "recut", "other"):
        database(f"{name}-db", name)
    database("wider-db", "corpus", "--records", "corpus", "other")
    assert "for another corpus than corpus" in refusal("other-db")
    assert "another tokenizer" in refusal("recut-db")
    assert "--chunk-size 8" in refusal("corpus-db", "model.chunk_size=8")
    assert "other documents of corpus held out" in refusal("corpus-db", "data.val_fraction=0.3")
    assert "--neighbors 3" in refusal("corpus-db", "retrieval.neighbors=3")
    assert "retrieval.index=null" in refusal("corpus-db", "retrieval.index=HNSW8")
    assert "not a finished retrieval database" in refusal("corpus")
    assert not Path("run").exists()

    train("run", *RETRO, "data.path=corpus", "retrieval.path=corpus-db", "train.stop_at=1")
    assert "the retrieval data has other contents" in refusal("wider-db")
    shutil.move("corpus-db", "moved-db")
    train("run", *RETRO, "data.path=corpus", "retrieval.path=moved-db", "train.stop_at=2")


@pytest.mark.parametrize(
    ("base", "layout"),
    [
        (["model.bias=true", "model.position_embedding_type=relative"], ["parallel.pipeline=4"]),
        (
            ["moe=deepseek", "model.num_moe_experts=4"],
            ["parallel.tensor=2", "parallel.sequence=true", "parallel.data=2"],
        ),
    ],
    ids=["dense", "mixture"],
)
def test_a_retrofit_starts_as_its_base_and_trains_only_retrieval(train, base, layout):
    train("base", *base, FOUR_LAYERS)
    train("continued", "init_from=base", FOUR_LAYERS, "train.stop_at=1")
    retrofit = ["recipe=retrofit", "init_from=base", *SHAPE, *LEXICAL]
    train("one", *retrofit)
    train("many", *retrofit, *layout, "train.stop_at=3")
    train("many", *retrofit)
    assert column("one")[0] == column("continued")[0]
    assert column("many") == pytest.approx(column("one"), rel=1e-5)

    before = {name: tensor for name, tensor in stored_tensors("base", 6).items() if name.startswith("weight/")}
    after = stored_tensors("many", 6)
    assert_identical({name: after.pop(name) for name in before}, before)
    assert all("encoder" in name or "cross_attention" in name for name in after)
    assert all(tensor.any() for name, tensor in after.items() if name.endswith("weight"))

    tokens, (ours, theirs) = (
        torch.arange(24).view(12, 2),
        (load_model(open_model(run), CPU) for run in ("many", "base")),
    )
    assert torch.equal(ours.output(ours.hidden(tokens)), theirs.output(theirs.hidden(tokens)))


def test_retrofitting_needs_a_transformer_and_its_recipe(train):
    train("base", FOUR_LAYERS, "train.steps=1")
    train("retro", *RETRO, "train.steps=1")
    assert "add recipe=retrofit" in train("run", *RETRO, "init_from=base", ok=False).err
    assert "a retrieval model already" in train("run", "recipe=retrofit", "init_from=retro", ok=False).err
    assert "init_from=" in train("run", *RETRO, "recipe=retrofit", ok=False).err


def test_generation_is_the_whole_forward_pass_with_each_whole_chunks_neighbours(call, train):
    train("run", *RETRO, "model.init_method_std=0.3", "train.steps=1")
    result = as_json(call, generate, "run", "--prompt", "the shard of", "--max-new-tokens", 14, "--show-neighbors")
    stored, ids, first = open_model("run"), result["prompt_ids"] + result["new_ids"], len(result["prompt_ids"])
    assert len(result["new_ids"]) == 14
    retriever, module = open_retriever(stored, None, None), load_model(stored, CPU)
    records = retriever.retrieve(np.array(ids[: (len(ids) - 1) // 4 * 4]).reshape(-1, 4))
    logits = module.output(
        module.hidden(torch.tensor(ids[:-1])[:, None], extras={"neighbors": torch.from_numpy(records)[..., None]})
    )
    assert logits[first - 1 :, 0].argmax(1).tolist() == result["new_ids"]
    assert result["neighbors"] == [[retriever.text(record) for record in chunk] for chunk in records]

    without = as_json(call, generate, "run", "--prompt", "the shard of", "--max-new-tokens", 14, "--neighbors", 0)
    assert without["new_ids"] != result["new_ids"]
    assert "=== chunk 2, neighbour 2" in call(generate.main, "run", "--prompt", "the", "--show-neighbors").out


def test_the_longest_shared_run():
    draw = random.Random(0)
    chunks = [draw.choices(range(3), k=6) for _ in range(50)]
    records = [[draw.choices(range(-1, 3), k=12) for _ in range(2)] for _ in chunks]

    def longest(chunk, record):
        runs = [chunk[a:b] for a in range(6) for b in range(a, 7)]
        return max(len(run) for run in runs if any(record[at : at + len(run)] == run for at in range(12)))

    wanted = [
        max(longest(chunk, record) for record in neighbors) for chunk, neighbors in zip(chunks, records, strict=True)
    ]
    assert longest_shared_runs(np.array(chunks), np.array(records)).tolist() == wanted


def test_evaluation_gives_the_runs_loss_and_each_models_bits_by_overlap(call, train, trained, monkeypatch):
    monkeypatch.setattr("shardwright.inference.evaluation.TOKENS_AT_ONCE", 48)
    train("run", *RETRO)
    trained("plain")
    result, plain = as_json(call, evaluate, "run", "--baseline", "plain"), as_json(call, evaluate, "plain")
    assert result["loss"] == pytest.approx(column("run", "val_loss")[-1], rel=1e-4)
    assert (list(plain), result["tokens"]) == (["loss", "perplexity", "bits_per_byte", "tokens"], plain["tokens"])

    # The baseline's column once more, from one loss for each token, and a search for each chunk alone.
    stored, database = open_model("plain"), Database(open_model("run").checkpoint.config.retrieval.path)
    (source,), module, end = database.layout.validation, load_model(stored, CPU), stored.tokenizer.end_id
    text = torch.tensor([end, *source.open().read(0, source.tokens).tolist()])
    logits = torch.cat([module.output(module.hidden(window[:, None]))[:, 0] for window in text[:-1].split(16)])
    nats = (
        F.pad(F.cross_entropy(logits, text[1:], reduction="none"), (1, 0))[: source.tokens // 4 * 4].view(-1, 4).sum(1)
    )
    chunks, spelled = text[: 4 * len(nats)].view(-1, 4).numpy(), stored.tokenizer.decoder().id_to_token
    raw = stored.tokenizer.decoder().decode(text.tolist()).encode()
    ends = np.cumsum([sum(len(spelled(token)) for token in chunk if token != end) for chunk in chunks.tolist()])
    sizes = np.diff([len(raw[:stop].decode(errors="ignore").encode()) for stop in ends], prepend=0)
    overlaps = longest_shared_runs(chunks, open_retriever(open_model("run"), None, 10).retrieve(chunks)) / 4
    assert [row["overlap"] for row in result["by_overlap"]] == [0.125, 0.25, 0.5, 1]
    for row in result["by_overlap"]:
        kept = overlaps <= row["overlap"]
        bits = float(nats[kept].sum() / sizes[kept].sum() / math.log(2))
        assert (row["chunks"], row["bits_per_byte"]["baseline"]) == (
            kept.sum(),
            pytest.approx(bits, rel=1e-4) if kept.any() else None,
        )
    assert 0 < result["by_overlap"][2]["chunks"] < len(chunks)
    assert len(set(result["by_overlap"][-1]["bits_per_byte"].values())) == 3
    assert "retrieval off" in call(evaluate.main, "run").out
    assert "only to a retrieval model" in call(evaluate.main, "plain", "--neighbors", 1).err
    assert "multiple of that" in call(evaluate.main, "run", "--seq-length", 6).err


def test_a_release_reads_back_and_a_retrofits_base_exports(call, train):
    train("base", FOUR_LAYERS)
    train("run", "recipe=retrofit", "init_from=base", *SHAPE, *LEXICAL)
    for source, name, *more in (("run", "release"), ("run", "exported", "--base"), ("base", "original")):
        assert call(convert.main, source, name, "--to", "hf", *more).code == 0
    assert_identical(*(load_file(f"{name}/model.safetensors") for name in ("exported", "original")))
    weights = {name[7:]: tensor for name, tensor in stored_tensors("run", 6).items() if name.startswith("weight/")}
    assert_identical(load_file("release/model.safetensors"), weights)
    assert str(Path.cwd()) not in Path("release/config.json").read_text() + Path("release/README.md").read_text()

    database = open_model("run").checkpoint.config.retrieval.path
    assert call(convert.main, "release", "back", "--to", "shardwright").code == 0
    for name in ("release", "back"):
        assert as_json(call, generate, f"./{name}", "--database", database) == as_json(call, generate, "run")
    assert "--database" in call(generate.main, "./release").err
    for name in ("release", "run"):
        train(f"from-{name}", f"init_from=./{name}", *LEXICAL, "train.stop_at=1", settings=ANY_DEPTH)
    assert column("from-release") == column("from-run")

    assert "arch=retro" in call(convert.main, "run", "run.gguf", "--to", "gguf").err
    assert "only to a retrieval model" in call(convert.main, "base", "nothing", "--to", "hf", "--base").err
    del weights["decoder.encoder.final_norm.weight"]
    save_file(weights, "release/model.safetensors")
    assert "decoder.encoder.final_norm.weight is missing" in call(generate.main, "./release", "--neighbors", 0).err
