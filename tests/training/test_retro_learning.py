"""That retrieval is learned and used: on made-up facts, on real text, and on a published model."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F

from shardwright.convert.load import load_model
from shardwright.convert.source import open_model
from shardwright.inference.retrieval import open_retriever
from shardwright.tools import generate, neighbors, prepare
from tests.support import ANY_DEPTH, ROOT, column, python
from tests.training.test_retro import CPU, as_json

pytestmark = pytest.mark.slow
NAMES, VALUES, M = 100, 16, 4
KEY = 2 * M - 1  # tokens, so that the last whole chunk before a value lies within its key


def made_up_facts(seed):
    """Make facts: a pair of names, repeated, and then three values that are drawn afresh for each pair."""
    draw = random.Random(seed)
    pairs = [(f"a{a}", f"b{b}") for a in range(NAMES) for b in range(NAMES)]
    random.Random(0).shuffle(pairs)
    return [[*(pair * M)[:KEY], *(f"{kind}{draw.randrange(VALUES)}" for kind in "xyz")] for pair in pairs]


def write(call, name, facts):
    Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": " ".join(fact)}) + "\n" for fact in facts))
    assert call(prepare.main, f"{name}.jsonl", "--out", name, "--tokenizer", "words.json").code == 0


def loss_on_values(run, facts, shuffled=False):
    stored = open_model(run)
    module, retriever = load_model(stored, CPU), open_retriever(stored, None, None)
    ids = np.array([[stored.tokenizer.decoder().token_to_id(word) for word in fact] for fact in facts])
    found = None
    if retriever:
        found = torch.from_numpy(retriever.retrieve(ids[:, : 2 * M].reshape(-1, M))).unflatten(0, (-1, 2))
        found = found.roll(1, 0) if shuffled else found
    tokens = torch.from_numpy(ids).T
    logits = module.output(
        module.hidden(tokens[:-1], extras={} if found is None else {"neighbors": found.movedim(0, -1)})
    )
    return F.cross_entropy(logits[KEY - 1 :].flatten(0, 1), tokens[KEY:].flatten()).item()


@pytest.mark.longest
def test_facts_come_from_the_database_and_change_with_it(call, train):
    words = [
        "<eos>",
        ".",
        *(f"{kind}{n}" for kind in "ab" for n in range(NAMES)),
        *(f"{k}{n}" for k in "xyz" for n in range(VALUES)),
    ]
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<eos>"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    vocabulary.save("words.json")
    facts, changed = made_up_facts(1), made_up_facts(2)
    unseen = facts[-200:]
    for name, documents in (("facts", facts), ("changed", changed)):
        write(call, name, [[*fact, "."] for fact in documents])  # other documents, since none may read itself
    write(call, "corpus", facts[:-200])
    options = ["--chunk-size", M, "--embedder", "lexical"]
    assert call(neighbors.main, "corpus", "--out", "db", "--records", "facts", *options).code == 0
    assert call(neighbors.main, "changed", "--out", "new-db", "--val-fraction", 0, *options).code == 0

    both = ["data.path=corpus", "model.vocab_size=null", "model.hidden_size=64", "model.ffn_hidden_size=128"]
    both += ["model.num_layers=2", "train.steps=900", "train.global_batch_size=16", "train.micro_batch_size=16"]
    both += ["optim.lr=5e-3", "optim.eps=1e-8", "optim.warmup_steps=20"]
    train("twin", *both)
    train("retro", *both, "model.arch=retro", f"model.chunk_size={M}", "model.enc_num_layers=1", "retrieval.path=db")
    twin, retro, misled = (
        loss_on_values("twin", unseen),
        loss_on_values("retro", unseen),
        loss_on_values("retro", unseen, True),
    )
    assert retro < twin / 2
    assert misled > 0.95 * twin

    for database, known in (("db", unseen), ("new-db", changed[-200:])):
        for fact in known[:5]:
            result = as_json(call, generate, "retro", "--prompt", " ".join(fact[:KEY]), "--database", database)
            assert result["text"].split() == fact
    print(f"nats a value: {twin:.3f} without retrieval, {retro:.3f} with, {misled:.3f} with shuffled neighbours")


def test_a_retrofit_of_smollm2_trains_and_leaves_its_base_alone(train):
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M"
    shape = ["model.hidden_size=576", "model.ffn_hidden_size=1536", "model.vocab_size=null", "train.seq_length=64"]
    shape += [
        f"init_from={name}",
        "train.global_batch_size=2",
        "train.micro_batch_size=2",
        "optim.eps=1e-8",
        "optim.lr=1e-3",
        "data.val_fraction=0.02",
    ]
    train("base", *shape, "optim.lr=0", "train.steps=1", settings=ANY_DEPTH)
    train("run", *shape, "recipe=retrofit", "model.chunk_size=16", "retrieval.embedder=lexical", settings=ANY_DEPTH)
    print("validation loss", column("base", "val_loss")[-1], "before, and", column("run", "val_loss")[-1], "after")
    assert column("run")[0] == column("base")[0]
    assert column("run", "val_loss")[-1] < column("base", "val_loss")[-1]

    tokens, (ours, base) = (
        torch.arange(1000, 1040)[:, None],
        (load_model(open_model(folder), CPU) for folder in ("run", name)),
    )
    logits = ours.output(ours.hidden(tokens))
    assert torch.equal(logits, base.output(base.hidden(tokens)))
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens.T).logits[0]
    assert (logits[:, 0] - theirs).abs().max() < 1e-4 * theirs.abs().max()


@pytest.mark.long
def test_the_tiny_experiment_builds_its_database_and_learns(tmp_path):
    short = ["train.steps=700", "eval.every=1000"]
    result = python(ROOT / "train.py", "+exp=tiny_retro", *short, "data.cache_dir=cache", cwd=tmp_path)
    assert (result.code, result.err) == (0, "")
    assert "recall" in result.out
    assert column(tmp_path / "runs/tiny_retro", "val_loss")[-1] < column(tmp_path / "runs/tiny_retro")[0] - 3.5
