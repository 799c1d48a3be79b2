"""What a finished run suggests, as commands that can be pasted."""

import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.extras import chat_templates
from shardwright.convert.families import FAMILIES
from shardwright.convert.hf_config import obstacles
from shardwright.models.spec import model_spec
from shardwright.registry import RECIPES
from shardwright.training.start import Start


def next_steps(start: Start) -> Iterator[str]:
    """Yield a line for each command that works on the finished run."""
    config = start.config
    run = str(start.folder)
    plugins = f" --plugins {' '.join(config.plugins)}" if config.plugins else ""
    if chat_templates(start.extras) and not RECIPES.of(config).reads_corpora:
        yield f"Chat        {_command('generate', run, '--chat')}{plugins}"
    else:
        yield f"Generate    {_command('generate', run, '--prompt', 'import ')}{plugins}"
    if start.dataset.validation and RECIPES.of(config).reads_corpora:
        yield f"Evaluate    {_command('evaluate', run)}{plugins}"
    if _can_export(config.merged().model):
        yield f"Export      {_command('convert', run, str(start.folder / 'hf'), '--to', 'hf')}{plugins}"


def _command(tool: str, *arguments: str) -> str:
    """Spell a tool's command in the way in which this run was started: as a script, or through `shardwright`."""
    script = Path(sys.argv[0])
    if script.name == "train.py":
        return shlex.join(["python", os.path.relpath(script.parent / "tools" / f"{tool}.py"), *arguments])
    return shlex.join(["shardwright", tool, *arguments])


def _can_export(model: ModelConfig) -> bool:
    if model_spec(model).retrieval_layers:
        return True
    without_mtp = replace(model, mtp_num_layers=0)
    return any(not obstacles(without_mtp, family) for family in FAMILIES.values())
