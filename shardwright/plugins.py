"""Filling the registries with shardwright's own parts and with a user's plugins. Nothing here imports torch.

A part registers itself when its module is imported. Every command and every rank imports this module, and so all of
the built-in parts.
"""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

import shardwright.convert.families
import shardwright.models.builtin
import shardwright.optim.adamw
import shardwright.optim.muon
import shardwright.recipes.distill
import shardwright.recipes.finetune
import shardwright.recipes.lora
import shardwright.recipes.pretrain
import shardwright.recipes.prune
import shardwright.recipes.retrofit
import shardwright.recipes.upcycle  # noqa: F401
from shardwright.errors import UserError


def load_plugins(modules: Iterable[str] | None) -> None:
    """Import the modules that a user has named, from Python's path or else from the working folder.

    Never pass the plugins of a stored config: a checkpoint must not choose code to run.
    """
    for module in modules or ():
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"there is no plugin {module} in {Path.cwd()} or on Python's path. Name it as `import` would: "
                "my.module for my/module.py."
            ) from None
