"""Logging to Weights & Biases."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # An offline run must make no connection.

import wandb

from shardwright.urls import is_url


def _how_to_upload(records: Path, run_dir: str | None) -> str:
    if run_dir and is_url(run_dir):  # Only the bucket has the folders of earlier starts.
        return f"Download {run_dir}/wandb, and upload it with: wandb sync wandb/offline-run-*"
    return f"Upload it with: wandb sync {shlex.quote(str(records))}/wandb/offline-run-*"


class WandbLogger:
    """Logs all starts of one of our runs to the same W&B run, which is offline if it cannot be online."""

    def __init__(self, run: Path, config: dict[str, Any], run_id: str) -> None:
        self._folder = run
        self._config = config
        self._run_id = run_id
        self._mode: Any = "offline" if config["logger"]["offline"] else os.environ.get("WANDB_MODE") or "online"
        why_offline = ""
        if self._mode == "online":
            try:
                if wandb.login(prompt=False, verify=False):
                    self._run = self._init_run()
                    print(f"W&B     {self._run.url}", flush=True)
                    return
                why_offline = ", since there is no key (run `wandb login`)"
            except wandb.Error as error:
                why_offline = f", since it failed to start ({error})"
            self._mode = "offline"
        self._run = self._init_run()
        status = self._mode
        if self._mode == "offline":
            status += f"{why_offline}. {_how_to_upload(run, config['run']['dir'])}"
        print(f"W&B     {status}", flush=True)

    def _init_run(self) -> wandb.Run:
        """Start or resume the W&B run."""
        options = self._config["logger"]
        run = wandb.init(
            id=self._run_id,
            # This matters offline too, where it makes `wandb sync` add a start to the run and not replace the run.
            resume="allow",
            mode=self._mode,
            dir=self._folder,
            name=self._config["run"]["name"],
            project=options["project"],
            entity=options["entity"],
            group=options["group"],
            config=self._config,
            allow_val_change=True,  # The layout may change on a resume.
            settings=wandb.Settings(silent=True, console="off"),
        )
        # W&B drops a row whose own step is not the highest so far, and a resumed run repeats steps.
        run.define_metric("*", step_metric="step")
        return run

    def log(self, step: int, values: dict[str, float]) -> None:
        try:
            self._send(step, values)
        except Exception:  # The library's errors share no base class.
            self._restart()
            self._send(step, values)

    def _send(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})
        self._wait_for_core()

    def _wait_for_core(self) -> None:
        """Ask wandb-core a question, which it answers once it has all rows. If it has ended, this raises."""
        self._run.summary.get("step")

    def _restart(self) -> None:
        """Resume the W&B run with a new wandb-core.

        Slurm's SIGTERM ends wandb-core, which keeps the rows that it has, while our run still has its last ones to log.
        """
        with suppress(Exception):
            wandb.teardown()
        self._run = self._init_run()

    def rewind(self, step: int) -> None:
        """Do nothing. W&B cannot forget rows, so it shows both attempts at these steps."""

    def finish(self) -> None:
        try:
            self._wait_for_core()
        except Exception:  # wandb-core has ended after the last row.
            self._restart()
        self._run.finish()
