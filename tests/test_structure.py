"""The source has no import cycle, and the way from the loop to a block is short."""

import ast
import graphlib
import inspect
import json
from pathlib import Path

import pytest

from shardwright.models.block import Block
from tests.support import ROOT


def modules():
    folders = [folder for folder in (ROOT / "shardwright").iterdir() if folder.is_dir()]  # `rglob` follows no link
    paths = [*(ROOT / "shardwright").glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


def imported_by(path, known):
    """Also inside functions, for type checkers only, and by a name in a string, unless that is run as a program."""
    source = path.read_text()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in known else node.module for name in names)
        elif isinstance(node, ast.Constant) and node.value in known and node.value != "shardwright":
            yield from [] if f'"-m", "{node.value}"' in source else [node.value]


def test_there_is_no_import_cycle():
    known = modules()
    graph = {name: set(imported_by(path, known)) & known.keys() - {name} for name, path in known.items()}
    assert "shardwright.models.attention" in graph["shardwright.models.kinds"]  # a lazy import
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 300


def record_frames(world):
    compute = Block.compute

    def recording(block, *inputs):
        ours = [
            frame.function for frame in inspect.stack() if Path(frame.filename).is_relative_to(ROOT / "shardwright")
        ]
        if "train_step" in ours and not Path("frames.json").exists():
            Path("frames.json").write_text(json.dumps(["compute", *ours[: ours.index("train_step") + 1]]))
        return compute(block, *inputs)

    Block.compute = recording


@pytest.mark.parametrize("settings", [[], ["parallel.shard=full", "model.activations_checkpoint_granularity=full"]])
def test_the_loop_reaches_a_block_in_ten_frames(train, tamper, settings, tmp_path):
    tamper(record_frames)
    train("run", "train.steps=1", *settings)
    frames = json.loads((tmp_path / "frames.json").read_text())
    assert 5 < len(frames) <= 10, frames
