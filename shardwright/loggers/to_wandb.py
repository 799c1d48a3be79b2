"""One W&B run for all starts of ours."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline must mean no connection

import wandb


class Logger:
    def __init__(self, run: Path, config: dict[str, Any], run_id: str, first_step: int) -> None:
        self._folder, self._config, self._id = run, config, run_id
        mode, why = "offline" if config["logger"]["offline"] else os.environ.get("WANDB_MODE") or "online", ""
        if mode == "online":
            try:
                if wandb.login(prompt=False, verify=False):
                    self._run = self._begin(mode)
                else:
                    mode, why = "offline", ", since there is no key (run `wandb login`)"
            except wandb.Error as error:
                mode, why = "offline", f", since it failed to start ({error})"
        if mode != "online":
            self._run = self._begin(mode)
        self._mode = mode
        upload = f"{why}. Upload it with: wandb sync {shlex.quote(str(run))}/wandb/offline-run-*"
        print(f"W&B     {self._run.url if mode == 'online' else mode + upload * (mode == 'offline')}", flush=True)

    def _begin(self, mode: Any) -> wandb.Run:
        options = self._config["logger"]
        run = wandb.init(
            id=self._id,
            resume="allow",  # offline too, where `wandb sync` then adds a start to the run, and does not replace it
            mode=mode,
            dir=self._folder,
            name=self._config["run"]["name"],
            project=options["project"],
            entity=options["entity"],
            group=options["group"],
            config=self._config,
            allow_val_change=True,  # the layout, on a resume
            settings=wandb.Settings(silent=True, console="off"),
        )
        # W&B drops a row whose own step is not the highest so far, and a resume does steps again.
        run.define_metric("*", step_metric="step")
        return run

    def log(self, step: int, values: dict[str, float]) -> None:
        try:
            self._hand_over(step, values)
        except Exception:  # its errors share no base class
            self._begin_again()
            self._hand_over(step, values)

    def _hand_over(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})
        self._run.summary.get("step")  # which wandb-core answers once it has the row

    def _begin_again(self) -> None:
        """Slurm's SIGTERM ends wandb-core, which keeps the rows that it has. The run still has its last ones to log."""
        with suppress(Exception):
            wandb.teardown()
        self._run = self._begin(self._mode)

    def rewind(self, step: int) -> None:
        """W&B cannot forget rows, so it shows both attempts at these steps."""

    def finish(self) -> None:
        try:
            self._run.summary.get("step")
        except Exception:  # wandb-core has ended after the last row
            self._begin_again()
        self._run.finish()
