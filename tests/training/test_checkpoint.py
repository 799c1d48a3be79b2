"""Saves that are cut short, damaged checkpoints, and how much of the state passes through a rank."""

import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import socket
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwright.launch.local import run_ranks
from shardwright.parallel import placement
from shardwright.training import state, tensor_store
from tests.observe import randomised_trainer
from tests.support import (
    GPT2,
    MakesAFolder,
    assert_identical,
    checkpoints,
    column,
    small_config,
    status,
    stored_tensors,
)

SETTINGS = ["parallel.data=2", "model.num_layers=1", "train.steps=2", "checkpoint.keep=1"]
LAST = "run/checkpoints/step_00000001"


@pytest.fixture
def assert_recovers(train, trained, tamper):
    """Leave `run` stopped at step 1 of 2, and return a check that it then ends as if nothing had happened."""
    trained("whole", *SETTINGS)
    trained("run", *SETTINGS, "train.stop_at=1")

    def assert_recovers():
        tamper(None)
        out = train("run", *SETTINGS).out
        assert "Resuming from" in out or "is finished" in out
        assert status("run") == ("finished", 2)
        assert checkpoints("run") == ["step_00000002"]
        assert column("run") == column("whole")
        assert_identical(stored_tensors("run", 2), stored_tensors("whole", 2))

    return assert_recovers


def die_at_operation(number, world):
    """Kill the leader just before the `number`-th change that a save makes to the file system."""
    save, seen = state.save, itertools.count(1)

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")) and next(seen) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def watched_save(*arguments):
        sys.addaudithook(watch)
        save(*arguments)

    if world.is_leader:
        state.save = watched_save


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_save_loses_nothing(train, tamper, assert_recovers):
    shutil.copytree("run", "pristine")
    for number in itertools.count(1):
        tamper(partial(die_at_operation, number))
        result = train("run", *SETTINGS, ok=None)
        if result.code == 0:
            break
        assert f"rank 0 on {socket.gethostname()} was killed by SIGKILL" in result.err
        assert_recovers()
        shutil.rmtree("run")
        shutil.copytree("pristine", "run")
    assert number > 15  # writing, publishing and pruning were all among them


def die_in_mid_file(world):
    if world.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_kill_in_the_middle_of_a_file_loses_nothing(train, tamper, assert_recovers):
    tamper(die_in_mid_file)
    assert f"rank 1 on {socket.gethostname()} was killed by SIGXFSZ" in train("run", *SETTINGS, ok=False).err
    assert Path("run/checkpoints/.step_00000002.partial/__1_0.distcp").stat().st_size == 20_000
    assert_recovers()


def fill_the_disk_at(name, world):
    """Writes to /dev/full fail as they do on a full disk."""
    save = tensor_store.save

    def save_to_full_disk(folder, *arguments):
        if world.is_leader:
            folder.mkdir(exist_ok=True)
            (folder / name).symlink_to("/dev/full")
        save(folder, *arguments)

    tensor_store.save = save_to_full_disk


@pytest.mark.parametrize("name", ["__0_0.distcp", "__1_0.distcp", "..metadata.partial", ".checkpoint.json.partial"])
@pytest.mark.slow
def test_a_full_disk_loses_nothing(train, tamper, assert_recovers, name):
    tamper(partial(fill_the_disk_at, name))
    assert "No space left on device" in train("run", *SETTINGS, ok=False).err
    assert status("run") == ("failed", 2)
    assert checkpoints("run") == ["step_00000001"]
    assert_recovers()


def change_one_weight():
    needle = stored_tensors("run", 1)["weight/embedding.words.weight"][5].numpy().tobytes()
    for path in Path(LAST).glob("*.distcp"):
        path.write_bytes(path.read_bytes().replace(needle, bytes([needle[0] ^ 1]) + needle[1:]))


def edit_description(**changes):
    path = Path(LAST, "checkpoint.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate(f"{LAST}/__1_0.distcp", 5000), f"could not load {LAST}"),
        (lambda: Path(LAST, "__1_0.distcp").unlink(), "__1_0.distcp"),
        (lambda: Path(LAST, ".metadata").write_bytes(pickle.dumps(MakesAFolder())), "names posix.mkdir"),
        (change_one_weight, "is damaged between bytes"),
        (lambda: Path(LAST, "__1_0.distcp").write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: edit_description(version=4), "format version 4"),
        (lambda: os.truncate(f"{LAST}/checkpoint.json", 50), "is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_runs_no_code(train, trained, damage, message):
    trained("run", *SETTINGS, "train.stop_at=1")
    damage()
    assert message in train("run", *SETTINGS, ok=False).err
    assert not Path("made").exists()
    assert checkpoints("run") == ["step_00000001"]


class NewMemory(TorchDispatchMode):
    """Tracks the most bytes that were in tensors outside the `held` ones at any time."""

    def __init__(self, held):
        super().__init__()
        self.held = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in held]
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            is_held = any(start <= tensor.data_ptr() < stop for start, stop in self.held)
            if tensor.is_floating_point() and not is_held:  # the ranks' plans travel as tensors of bytes
                self.storages.add(tensor.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def transfer(world, config, action, folder):
    placement.PIECE_ELEMENTS = 1 << 12  # as small against this model as the real limit is against a real one
    optimizer = randomised_trainer(world, config).optimizer
    pieces = {kind: optimizer.pieces(kind) for kind in ("weight", "exp_avg", "exp_avg_sq")}
    held = [piece.values for kind in pieces.values() for piece in kind]
    with NewMemory(held) as memory:
        action(folder, pieces)
    return memory.peak, sum(tensor.nbytes for tensor in held)


def test_saving_and_loading_gather_nothing(tmp_path):
    model = GPT2 | {"vocab_size": 20_000, "make_vocab_size_divisible_by": 1}  # nearly all of it is one tensor
    for saving, loading in [({}, {"tensor": 2, "data": 2}), ({"tensor": 2, "data": 2}, {"data": 4})]:
        folder = tmp_path / str(len(saving))
        for layout, action in [(saving, tensor_store.save), (loading, tensor_store.load)]:
            config = small_config(model, layout)
            for extra, share in run_ranks(config.parallel, transfer, config, action, folder):
                assert extra < share / 10
                assert extra > 0 or action is tensor_store.save
    sizes = [path.stat().st_size for path in folder.glob("*.distcp")]
    assert len(sizes) == 4
    assert max(sizes) < sum(sizes) / 3
