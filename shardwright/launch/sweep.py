"""Running the trials of a sweep: one after another here, or side by side under Slurm."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from shardwright.conf.schema import Config
from shardwright.errors import UserError, refuse
from shardwright.launch import slurm
from shardwright.launch.batch_script import LOG
from shardwright.launch.run import launch, plan_start
from shardwright.progress import say
from shardwright.report.ranking import plain_mean
from shardwright.report.runs import read_run
from shardwright.report.table import print_table
from shardwright.store.url_path import AnyPath
from shardwright.training.run_folder import STATUS, RunFolder, read_status
from shardwright.training.start import run_folder
from shardwright.training.stopping import BY_FILE, Stop, requested

T = TypeVar("T")


class Sweep:
    """The trials of one sweep. A sweeper plugin may hand them over in several batches, each with a call to `run`."""

    def __init__(self) -> None:
        self.folders: list[AnyPath] = []  # These are the trials' run folders, in order and without repeats.
        self._failed: set[AnyPath] = set()

    def run(self, trials: Mapping[str, Callable[[], Config]], varies_blend: bool) -> list[float]:
        """Check all `trials`, and then run them. Each is a name with a function that returns its resolved config.

        Return their last validation losses. That of a trial which ended early is infinite, and so the worst.
        Where the sweep `varies_blend`, each source counts alike in it.
        """
        configs = _check_all(trials)
        to_train = {name: config for name, config in configs.items() if not _only_describes_a_job(config)}
        _check_all({name: partial(plan_start, config, say) for name, config in to_train.items()})
        self.folders = list(dict.fromkeys([*self.folders, *map(run_folder, to_train.values())]))

        for number, (name, config) in enumerate(configs.items(), 1):
            say(f"\n# Trial {number} of {len(configs)}: {name}")
            # A signal is meant for the whole sweep, also if it came too late to stop its trial.
            stop = self._run_trial(config) or requested()
            if stop and stop.exit_status:
                self._print_table()
                sys.exit(stop.exit_status)

        queued = [slurm.job_folder(config) for config in to_train.values() if config.launcher.kind == "slurm"]
        if queued:
            say("\nWaiting for the jobs. Ctrl-C leaves them in the queue, and the same command waits again.")
            slurm.wait_for(queued)
            self._failed |= {folder for folder in queued if _job_has_failed(RunFolder(folder))}
        return [self._validation_loss(run_folder(config), varies_blend) for config in configs.values()]

    def _run_trial(self, config: Config) -> Stop | None:
        """Train or submit one trial. Its failure is printed and noted, and does not end the sweep."""
        variables_before = set(os.environ)
        try:
            return launch(config)
        except slurm.AlreadyQueued as error:
            say(str(error))
        except (UserError, OSError) as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            self._failed.add(run_folder(config))
        finally:
            for name in set(os.environ) - variables_before:  # These were set for this trial's layout.
                del os.environ[name]
        return None

    def _validation_loss(self, folder: AnyPath, varies_blend: bool) -> float:
        has_run = folder in self.folders and folder not in self._failed and (folder / STATUS).exists()
        if not has_run or "reason" in read_status(folder):  # Only a run that ended early has a reason.
            return math.inf
        run = read_run(folder)[0]
        loss = plain_mean(run.source_losses) if varies_blend and run.source_losses else run.val_loss
        return math.inf if loss is None else loss

    def conclude(self) -> None:
        """Print the table of all trials, and fail if any of them has."""
        self._print_table()
        if self._failed:
            raise UserError(f"{len(self._failed)} of {len(self.folders)} trials failed. The same command retries them.")

    def _print_table(self) -> None:
        if self.folders:
            say("")
            print_table(self.folders)


def _only_describes_a_job(config: Config) -> bool:
    return config.launcher.dry_run or config.launcher.kind == "kubernetes"


def _check_all(actions: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    """Call each trial's action and return the results, or raise one error that lists each problem with its trials."""
    results = {}
    trials_by_problem = defaultdict(list)
    for name, action in actions.items():
        try:
            results[name] = action()
        except (UserError, OSError) as error:
            trials_by_problem[str(error).replace("\n", "\n    ")].append(name)
    lines = []
    for problem, names in trials_by_problem.items():
        affected = "all trials" if len(names) == len(actions) else ", ".join(names)
        lines.append(f"{affected}: {problem}")
    refuse("no trial was started", lines)
    return results


def _job_has_failed(folder: RunFolder) -> bool:
    """Tell whether a trial whose job has left the queue has failed.

    A job that was killed, or never began, could not record that itself, so this records it.
    """
    if not (folder.path / STATUS).exists():
        return True
    status = folder.status()
    if status["state"] == "running" or status.get("reason") == slurm.SUBMITTED:
        folder.record_end("failed", f"its job ended early: see {folder.path / LOG}")
        return True
    return status["state"] == "failed" or status.get("reason", BY_FILE.cause) != BY_FILE.cause
