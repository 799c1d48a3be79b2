"""Helpers that tests share. Functions that run in ranks live at the top level of a module."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import FileSystemReader, load

from shardwright.conf.parse import parse
from shardwright.conf.schema import Config
from shardwright.launch.run import train_rank

ROOT = Path(__file__).parents[1]
GPT2 = {"openai_gelu": True, "max_position_embeddings": 16}
LLAMA = {
    "normalization": "rmsnorm",
    "activation": "swiglu",
    "position_embedding_type": "rope",
    "bias": False,
    "share_embeddings_and_output_weights": False,
}
# For a run that takes its number of layers from a checkpoint, and would refuse to be given another.
ANY_DEPTH = [
    "model.hidden_size=32",
    "model.ffn_hidden_size=48",
    "model.vocab_size=300",
    "train.steps=6",
    "train.seq_length=16",
    "train.global_batch_size=8",
    "train.micro_batch_size=4",
    "optim.lr=0.01",
    "optim.eps=0.001",
    "optim.warmup_steps=2",
]
SMALL_RUN = [*ANY_DEPTH, "model.num_layers=2"]
ANY_LENGTH = [setting for setting in SMALL_RUN if not setting.startswith("train.steps")]  # for `stages`
FOUR_LAYERS = "model.num_layers=4"  # for more than two pipeline stages, or stages of several layers
FOUR_MICRO_BATCHES = "train.micro_batch_size=2"  # for four data ranks, or two that each accumulate gradients


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


class Result(NamedTuple):
    code: int
    out: str
    err: str


def small_config(model=GPT2, parallel=None, train=None, optim=None, seed=0):
    """Return a config with 4 layers of width 32. The vocabulary of 37 divides by nothing, and pads to 40 or more."""
    shape = {
        "num_layers": 4,
        "hidden_size": 32,
        "ffn_hidden_size": 48,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "vocab_size": 37,
        "make_vocab_size_divisible_by": 8,
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "init_method_std": 0.2,
    }
    return parse(
        Config,
        {
            "seed": seed,
            "model": shape | model,
            "parallel": {"data": 1} | (parallel or {}),
            "train": {"global_batch_size": 8, "micro_batch_size": 2, "seq_length": 16} | (train or {}),
            # Some true gradients are zero (a key's bias), and with a small epsilon Adam blows up their rounding.
            "optim": {"lr": 0.01, "eps": 1e-3} | (optim or {}),
        },
    )


def make_documents(count, seed=0):
    draw = random.Random(seed)
    words = [
        "shard",
        "wright",
        "layer",
        "naïve",
        "größe",
        "速度",
        "token",
        "the",
        "of",
        "and",
        "\n",
        "42",
        "🙂",
    ]
    return [f"{seed}.{n} " + " ".join(draw.choices(words, k=draw.randint(3, 80))) for n in range(count)]


def python(*arguments, executable=sys.executable, **options):
    """Run a new interpreter, as a user would."""
    done = subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True, timeout=1800, **options)
    return Result(done.returncode, done.stdout, done.stderr)


def copy_of_the_checkout(folder):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "gpu-kit", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)


def pretrain_after(function, world, start):
    if function:
        function(world)
    return train_rank(world, start)


def wait_until(condition, pause=0.05):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def rows(run):
    """Return a run's rows of metrics, without step 0, which has only the initial weights' validation loss."""
    return [row for row in map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()) if row["step"]]


def column(run, key="loss"):
    return [row.get(key) for row in rows(run)]


def status(run):
    value = json.loads(Path(run, "status.json").read_text())
    return value["state"], value["step"]


def checkpoints(run):
    return sorted(path.name for path in Path(run, "checkpoints").iterdir())


def stored_tensors(run, step):
    """Return a checkpoint's tensors, as PyTorch's own loader reads them."""
    folder = Path(run, "checkpoints", f"step_{step:08}")
    index = FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {name: torch.full(entry.size, torch.nan) for name, entry in index.items()}
    with warnings.catch_warnings(action="ignore"):  # that it loads in one process
        load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def assert_identical(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def assert_tensors_agree(ours, theirs, what="tensors"):
    """Assert that each tensor differs by under 1e-4 of its own norm plus 1e-6 of the norm of all."""
    assert ours.keys() == theirs.keys()
    whole = torch.cat([tensor.flatten() for tensor in theirs.values()]).norm()
    assert whole > 0
    wrong = [n for n in theirs if not (ours[n] - theirs[n]).norm() < 1e-4 * theirs[n].norm() + 1e-6 * whole]
    assert not wrong, f"{what} differ: {wrong}"
