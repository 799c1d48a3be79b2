"""The command line of `shardwright train`: step 1 of the start-up that run.py lists.

Hydra composes the config here, and later steps see only frozen dataclasses.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from shardwright.conf.schema import Config
from shardwright.cores import spin_briefly
from shardwright.errors import UserError, reported
from shardwright.launch.compose import read_config
from shardwright.launch.environment import adopt_launcher, started_ranks
from shardwright.launch.hydra_errors import explain, refuse_named_entries
from shardwright.launch.multirun import sweeping
from shardwright.launch.reference import help_for
from shardwright.launch.run import launch, resolve_config
from shardwright.launch.showing import NO_DATA, show, split_request

_OVERRIDE = re.compile(r"[+~]*\w[\w./@]*=|~[\w.]+$")


def main(on_dry_run: Callable[[Config], None] = lambda config: None) -> None:
    """Run `shardwright train`. `on_dry_run` gets the config of a GPU job, after its batch script is printed."""
    for flag, word in pairwise(sys.argv[1:]):
        if flag in ("--help", "-h") and not word.startswith("-") and not _OVERRIDE.match(word):
            with reported():
                print(help_for(word))
            return
    adopt_launcher()
    run_with_config(partial(_train, on_dry_run), can_sweep=not started_ranks())


def _train(on_dry_run: Callable[[Config], None], config: Config, given: set[str]) -> None:
    config = resolve_config(config, given)
    stop = launch(config)
    if config.launcher.dry_run and config.launcher.gpus_per_node:
        on_dry_run(config)
    if stop and stop.exit_status:
        sys.exit(stop.exit_status)


def run_with_config(
    action: Callable[[Config, set[str]], None], needs_data: bool = True, can_sweep: bool = False
) -> None:
    """Call `action` with the command line's config, and with the keys and groups that the user gave."""
    with reported():
        arguments, key_to_show = split_request(sys.argv[1:])
    if key_to_show is not None:
        action = partial(show, key_to_show)
        needs_data = False

    @hydra.main(config_path="pkg://shardwright.conf", config_name="config", version_base="1.3")
    def compose(composed: DictConfig) -> None:
        if not needs_data and OmegaConf.is_missing(composed.data, "path"):
            composed.data.path = NO_DATA  # Null would stand for the standard library.
        with reported():
            config, given = read_config(composed, HydraConfig.get())
            action(config, given)

    spin_briefly()
    # Hydra's parser takes no flag between two overrides.
    sys.argv[1:] = sorted(arguments, key=lambda word: bool(_OVERRIDE.match(word)))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and leaves the wording to us.
    with reported(), sweeping(can_sweep):
        refuse_named_entries(list(filter(_OVERRIDE.match, sys.argv[1:])))
        try:
            compose()
        except (HydraException, OmegaConfBaseException, YAMLError, UnicodeDecodeError) as error:
            raise UserError(explain(error)) from None
        except ValueError as error:
            if not str(error).startswith("Config group override"):
                raise
            raise UserError(
                "a group takes a preset's name. To leave an experiment's MoE preset out, add '~moe'."
            ) from None
