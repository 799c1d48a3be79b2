"""The training loop. Every rank runs it, and the leader (rank 0) also prints and writes the run folder."""

import math
import time
from contextlib import closing
from typing import Any, NamedTuple

from shardwright.errors import SharedError
from shardwright.parallel.world import all_reduce_max
from shardwright.progress import Progress, heartbeat
from shardwright.training.balance import IMBALANCE
from shardwright.training.closing import advice_after_divergence
from shardwright.training.divergence import DivergenceDetector
from shardwright.training.evaluator import Evaluator, validation_losses
from shardwright.training.feed import Feed
from shardwright.training.fingerprints import Fingerprints, computed_with
from shardwright.training.monitor import Monitor
from shardwright.training.profiling import profiled
from shardwright.training.run_folder import RunFolder, announce
from shardwright.training.saving import Saver
from shardwright.training.start import Start
from shardwright.training.stopping import STOPS, Stop, StopConditions
from shardwright.training.summary import summary
from shardwright.training.trainer import RECIPE_CROSS_ENTROPY, Observer, StepResult, Trainer
from shardwright.training.usage import Usage, keep_freed_memory

MetricsRow = dict[str, Any]  # This is one line of metrics.jsonl.


class _SharedStatus(NamedTuple):
    """The maximum over all ranks of what each has noticed during a step, so that all act on it after the same step."""

    stop: Stop | None
    background_save_has_ended: bool
    background_save_is_failing: bool
    peak_gigabytes: float


class Loop:
    """Trains one stage of a run, from `start` on. The next stage, or a rollback, gets a new `Loop`."""

    def __init__(self, trainer: Trainer, start: Start) -> None:
        config = start.config
        world = trainer.world
        if world.device.type == "cpu":
            keep_freed_memory()
        self.trainer = trainer
        self.start = start
        self.config = config
        self.counters = start.counters
        self.schedule = start.schedule
        self.first_step = self.counters.step + 1
        self.folder = RunFolder(start.folder) if world.is_leader else None

        self.stop_conditions = StopConditions(
            config.run.stop_margin, self.folder.is_asked_to_stop if self.folder else None
        )
        self.usage = Usage(trainer, config)
        self.divergence = DivergenceDetector(self.counters, config.train, start.dataset.tokenizer.vocab_size)
        self.saver = Saver(trainer, start, self.counters, self.folder)
        self.feed = Feed(trainer, start)
        self.monitor = Monitor(trainer, config, start.blend)
        self.observers: list[Observer] = [Fingerprints(trainer).observe] if config.train.deterministic else []
        self.evaluator = Evaluator(trainer, start, self.feed, self.folder)

        steps = range(self.first_step, start.last_step + 1)
        self.batches = self.feed.batches(step for step in steps if not config.train.skips(step))
        self.stop: Stop | None = None  # This says why the loop ended early, if it was asked to.
        self._layers_warned_of: set[int] = set()

    def train(self) -> MetricsRow:
        """Train until the stage's last step, a request to stop or a sustained spike. Return the last step's row."""
        for line in summary(self.start, self.usage.parameters, self.trainer.world.device, self.usage.device_name):
            announce(self.folder, line)
        if self.start.takes_weights_only:
            self._evaluate_initial_weights()
        log = self.folder.log if self.folder else None
        with closing(self.batches), Progress(self.start.final_step, self.counters.step, log) as progress:
            while True:
                row = self.advance(progress)
                if self.counters.step >= self.start.last_step or self.stop or self.divergence.has_sustained_spike:
                    break
        self.saver.close()
        return row

    @property
    def has_ended_run(self) -> bool:
        """Tell whether the run is over after `train`, with neither a rollback nor another stage to follow."""
        if self.divergence.has_sustained_spike:
            return False
        return self.stop is not None or self.counters.step == self.start.final_step

    def advance(self, progress: Progress) -> MetricsRow:
        """Train one step, and then evaluate, log and save as far as these are due. Return the step's row of metrics."""
        counters = self.counters

        # Train. Once a loss spike has lasted `train.spike_steps`, the run rolls back, so this step is not recorded.
        row = self.train_step()
        if self.divergence.has_sustained_spike:
            return row
        step = counters.step
        is_last = step == self.start.last_step
        self._show_progress(progress, row)

        # Evaluate, and judge whether the run has failed.
        failure = None  # This is the start of an error message, to which "step N" is appended below.
        final_weights_are_good = False
        if row.get("skipped") == "nonfinite" and counters.nonfinite_in_a_row >= self.config.train.max_nonfinite_steps:
            failure = f"the loss or the gradient was not finite in {counters.nonfinite_in_a_row} steps in a row, up to"
        elif is_last or step % self.config.eval.every == 0:
            row |= self.evaluator.evaluate(step)
        if is_last and not failure:
            failure, final_weights_are_good = self._judge_final_weights(row)
        heartbeat.set()  # This tells the watchdog that the rank does not hang.

        # Agree with the other ranks on whether to stop. Stopping saves a checkpoint, so it waits for a finite step.
        status = self._share_status()
        can_stop = not counters.nonfinite_in_a_row and step < self.start.final_step
        self.stop = status.stop if can_stop else None

        # Record the step.
        row["memory_gb"] = round(status.peak_gigabytes, 3)
        if self.folder:
            self.folder.add_metrics(row)

        # Save a checkpoint, or fail.
        if status.background_save_has_ended or failure:
            self.saver.finish()
        if failure:
            raise self.give_up(f"{failure} step {step}")
        if self.stop:
            announce(self.folder, f"step {step}: stopping, because of {self.stop.cause}")
        if is_last or self.stop:
            self.saver.save(blocking=True, is_good=final_weights_are_good)
        elif self._is_checkpoint_due(row, is_store_failing=status.background_save_is_failing):
            self.saver.save(blocking=False)
        return row

    def train_step(self) -> MetricsRow:
        """Fetch a batch, train on it, and advance the counters. Return the step's row of metrics."""
        train = self.config.train
        step = self.counters.step + 1
        lr = self.schedule.rate(step)
        samples = self.feed.samples_of(step)
        row: MetricsRow = {"step": step, "loss": None, "grad_norm": None, "lr": lr, "tokens_per_s": None}
        if train.deterministic and step == self.first_step:
            row["computed_with"] = computed_with(self.trainer.world.device)

        if train.skips(step):
            row["skipped"] = "skip_steps"
            announce(self.folder, f"step {step}: passed over, as train.skip_steps asks")
        else:
            began = time.perf_counter()
            batch = next(self.batches)
            data_seconds = time.perf_counter() - began
            self.monitor.note_wait(data_seconds)

            # The forward passes for the health metrics do not count towards the step's time.
            health_metrics = {}
            observers = self.observers
            if self.monitor.is_due(step):
                health_metrics = self.monitor.before_step(batch, self.feed.loader.numbers(samples))
                observers = [*observers, self.monitor.norms]

            with profiled(train.profile, step, self.start.folder, self.trainer.world.rank):
                began = time.perf_counter()
                result = self.trainer.step(step, batch, lr, observers)
                step_seconds = time.perf_counter() - began

            row |= {"loss": result.loss, "grad_norm": result.grad_norm}
            row |= self.usage.speed(len(samples) * train.seq_length, data_seconds + step_seconds)
            row |= result.metrics | health_metrics
            self._count_result(step, result, row)

        self.counters.step = step
        self.counters.samples = samples.stop
        return row | {"tokens": self.counters.tokens}

    def give_up(self, cause: str) -> SharedError:
        """Return the error that ends a diverged run. First save its weights, in case that verdict is wrong."""
        path = self.saver.save_diverged()
        advice = advice_after_divergence(self.start.folder, last_good_step=self.counters.proven)
        return SharedError(f"{cause}. Its last weights are in {path}. {advice}")

    def _count_result(self, step: int, result: StepResult, row: MetricsRow) -> None:
        """Add a step's result to the counters and the divergence detector, and mark a non-finite step in `row`."""
        counters = self.counters
        counters.loss_scale = self.trainer.loss_scale
        if result.is_finite:
            counters.tokens += result.tokens
            counters.updates += 1
            counters.nonfinite_in_a_row = 0
            self.divergence.observe(step, result.judged_loss)
            self._warn_of_collapsed_routers(row)
            # A healthy loss shows that the weights of the newest checkpoint work, so a rollback may return to it.
            if self.divergence.latest_healthy_step == step and not counters.spiking:
                self.saver.mark_newest_as_good()
        else:
            counters.nonfinite += 1
            counters.nonfinite_in_a_row += 1
            self.divergence.observe(step, math.nan)
            row["skipped"] = "nonfinite"
            values = f"loss {result.loss:.4g} and gradient norm {result.grad_norm:.4g}"
            announce(self.folder, f"step {step}: skipped, with {values}")

    def _warn_of_collapsed_routers(self, row: MetricsRow) -> None:
        """Warn, once per layer, if an MoE router sent every token to one expert."""
        layers = sorted(self.trainer.balance.collapsed_layers(row) - self._layers_warned_of)
        if layers:
            self._layers_warned_of.update(layers)
            announce(
                self.folder,
                f"Warning: in step {row['step']}, one expert got every token in layer {', '.join(map(str, layers))}. "
                f"If {IMBALANCE} stays that high, the router has collapsed: raise model.moe_aux_loss_coeff or "
                "model.moe_bias_update_rate, or lower optim.lr.",
            )

    def _evaluate_initial_weights(self) -> None:
        """Record the metrics of the weights from `init_from` as step 0."""
        metrics = self.evaluator.evaluate(step=0)
        if metrics and self.folder:
            self.folder.add_metrics({"step": 0, "loss": None, "grad_norm": None, "tokens": 0} | metrics)

    def _show_progress(self, progress: Progress, row: MetricsRow) -> None:
        """Update the leader's progress display. Whenever the display prints a line, also update status.json."""
        if self.folder is None:
            return
        step = row["step"]
        text = f"step {step}/{self.config.train.steps}"
        if "skipped" not in row:
            text += f"  loss {row['loss']:.4f}  {row['tokens_per_s']:,.0f} tokens/s"
        if "mfu" in row:
            text += f"  MFU {row['mfu']:.1%}"
        expert_loads = [value for key, value in row.items() if key.startswith(IMBALANCE)]
        if expert_loads:
            text += f"  busiest expert {max(expert_loads):.2f} × its share"
        if progress.update(step, text, now=step in (self.first_step, self.start.last_step)):
            self.folder.set_status("running", step)

    def _judge_final_weights(self, row: MetricsRow) -> tuple[str | None, bool]:
        """Test the stage's last weights. Return why the run fails, if it does, and whether they are known to work."""
        divergence = self.divergence
        loss = divergence.probe(self.trainer, self.feed)
        if divergence.final_weights_have_diverged(loss, validation_losses(row)):
            cause = "the run has diverged: its loss is no better than guessing, or its gradient is not finite, after"
            return cause, False
        return None, divergence.latest_update_step is not None and divergence.is_healthy(loss)

    def _share_status(self) -> _SharedStatus:
        """Combine what the ranks have noticed, with one all-reduce."""
        noticed = [
            self.stop_conditions.poll(),
            self.saver.background_save_has_ended,
            self.saver.background_save_is_failing,
            self.usage.peak_gigabytes(),
        ]
        # A reason to stop travels as its index in `STOPS`, so the highest index wins.
        stop_index, has_ended, is_failing, peak_gigabytes = all_reduce_max(noticed, self.trainer.world.device)
        return _SharedStatus(
            STOPS[int(stop_index)], bool(has_ended), bool(is_failing and not has_ended), peak_gigabytes
        )

    def _is_checkpoint_due(self, row: MetricsRow, is_store_failing: bool) -> bool:
        """Tell whether this step gets a periodic checkpoint. Weights that may be beyond recovery get none.

        While an earlier save is being retried, only a milestone is worth waiting for it.
        """
        counters = self.counters
        judged_loss = row.get(RECIPE_CROSS_ENTROPY, row["loss"])
        if counters.nonfinite_in_a_row or self.divergence.has_diverged(judged_loss or 0):
            return False
        if self.config.checkpoint.is_milestone(counters.step):
            return True
        return counters.step % self.config.checkpoint.every == 0 and not counters.spiking and not is_store_failing
