"""What a finished run suggests, as commands that can be pasted."""

import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardwright.convert.families import FAMILIES
from shardwright.convert.hf_config import obstacles
from shardwright.registry import RECIPES
from shardwright.training.start import Start

_COMMANDS = {
    "Generate": "generate {run} --prompt 'import '",
    "Evaluate": "evaluate {run}",
    "Export": "convert {run} {release} --to hf",
}


def next_steps(start: Start) -> Iterator[str]:
    run, model, plugins = start.folder, start.config.model, start.config.plugins
    has_validation = start.dataset.validation and RECIPES.of(start.config).reads_corpora
    can_export = model.arch == "retro" or any(
        not obstacles(replace(model, mtp_num_layers=0), family) for family in FAMILIES.values()
    )
    script = Path(sys.argv[0])
    for label, command in _COMMANDS.items():
        if (label == "Evaluate" and not has_validation) or (label == "Export" and not can_export):
            continue
        name, arguments = command.split(" ", 1)
        tool = script.parent / "tools" / f"{name}.py"
        words = ["python", os.path.relpath(tool)] if script.name == "train.py" else ["shardwright", name]
        arguments = arguments.format(run=shlex.quote(str(run)), release=shlex.quote(str(run / "hf")))
        yield f"{label:12}{shlex.join(words)} {arguments}" + (f" --plugins {' '.join(plugins)}" if plugins else "")
