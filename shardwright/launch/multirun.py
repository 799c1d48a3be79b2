"""Sweeps with Hydra's `-m`.

Its sweeper chooses the trials, and this launcher gives each a folder and hands them to a `Sweep`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from shardwright.conf.identity import trial_name
from shardwright.conf.schema import Config
from shardwright.errors import UserError
from shardwright.files import write_whole
from shardwright.launch.compose import read_config
from shardwright.launch.hydra_errors import key_of
from shardwright.launch.run import resolve_config
from shardwright.launch.sweep import Sweep


class SweepLauncher(Launcher):
    """The Hydra launcher that runs a sweep's trials in subfolders of the sweep's run folder."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        """Note which keys the sweep does not vary. Hydra calls this before `launch`."""
        if not config.hydra.launcher._target_.endswith(".BasicLauncher"):
            raise UserError("a sweep starts its own trials. Leave hydra/launcher out; for Slurm, add launcher=slurm.")
        self._loader = hydra_context.config_loader
        self._config = config
        self._sweep = Sweep()
        # A sweeper writes its files before any trial is checked. They move to the sweep's folder once there is one.
        self._scratch = TemporaryDirectory(prefix="shardwright-")
        if config.hydra.sweep.dir == ".":
            config.hydra.sweep.dir = self._scratch.name
        overrides = OverridesParser.create(self._loader).parse_overrides(list(config.hydra.overrides.task))
        # Of a key that is given twice, the last override counts.
        override_by_key = {key_of(override.input_line or ""): override for override in overrides}
        self._fixed_keys = {key for key, override in override_by_key.items() if not override.is_sweep_override()}

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Run a batch of trials, and return their validation losses for the sweeper to optimize."""
        setup_globals()
        names = []
        trials = {}
        varies_blend = False
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            varied = [override for override in overrides if key_of(override) not in self._fixed_keys]
            name = trial_name(varied)
            names.append(name)
            trials[name] = partial(self._trial_config, overrides, varied, number)
            varies_blend |= any(key_of(override).startswith("data") for override in varied)
        losses = dict(zip(trials, self._sweep.run(trials, varies_blend), strict=True))
        return [
            JobReturn(overrides=overrides, status=JobStatus.COMPLETED, _return_value=losses[name])
            for overrides, name in zip(job_overrides, names, strict=True)
        ]

    def _trial_config(self, overrides: Sequence[str], varied: list[str], number: int) -> Config:
        """Compose and resolve the config of one trial. `varied` are those of its overrides that the sweep varies."""
        composed = self._loader.load_sweep_config(self._config, list(overrides))
        with open_dict(composed):
            composed.hydra.job.id = composed.hydra.job.num = number
            HydraConfig.instance().set_config(composed)
            del composed["hydra"]
        config, given = read_config(composed, HydraConfig.get(), [key_of(override) for override in varied])
        sweep_run = config.run
        name = trial_name(varied)
        config = replace(config, run=replace(sweep_run, name=name, dir=f"{sweep_run.dir}/{name}"))
        if config.logger.kind == "wandb":
            config = replace(config, logger=replace(config.logger, group=config.logger.group or sweep_run.name))
        return resolve_config(config, given)

    def conclude(self) -> None:
        """Move the sweeper's files into the sweep's folder, and print the results."""
        with self._scratch as scratch:
            for folder in {trial.parent for trial in self._sweep.folders if trial.exists()}:
                for file in Path(scratch).glob("*.yaml"):
                    if file.name != "multirun.yaml":  # That file says nothing that the trials' folders do not.
                        write_whole(folder / file.name, file.read_bytes())
        self._sweep.conclude()


@contextmanager
def sweeping(is_allowed: bool) -> Iterator[None]:
    """Make a sweep that Hydra starts within this context use our launcher, or refuse it.

    This patches Hydra, because a launcher plugin would have to be installed as `hydra_plugins`, which every Hydra
    program imports.
    """
    launchers = []

    def instantiate_launcher(**arguments: Any) -> Launcher:
        if not is_allowed:
            raise UserError(
                "only `shardwright train` sweeps, and not under torchrun or srun: it starts each trial's ranks itself."
            )
        launcher = SweepLauncher()
        launcher.setup(**arguments)
        launchers.append(launcher)
        return launcher

    with patch.object(Plugins.instance(), "instantiate_launcher", instantiate_launcher):
        yield
    for launcher in launchers:
        launcher.conclude()
