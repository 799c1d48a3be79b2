"""The training loop. Every rank runs it; the leader also prints and keeps the record."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from shardwright.conf.schema import round_up
from shardwright.data.dataset import Source
from shardwright.errors import SharedError
from shardwright.parallel.world import gather, largest
from shardwright.progress import Progress, duration, heartbeat, say
from shardwright.stored.checkpoint import step_path
from shardwright.stored.metrics import METRICS
from shardwright.training.balance import IMBALANCE
from shardwright.training.feed import Feed
from shardwright.training.fingerprints import Fingerprints, computed_with
from shardwright.training.health import Health
from shardwright.training.monitor import Monitor
from shardwright.training.profiling import profiled, trace_path
from shardwright.training.run_folder import RunFolder
from shardwright.training.saving import Saver
from shardwright.training.scoring import score
from shardwright.training.spikes import note_loss
from shardwright.training.start import Start
from shardwright.training.stopping import BY_FILE, STOPS, Stop, Stopping
from shardwright.training.summary import MOST_SOURCES, summary
from shardwright.training.trainer import Observer, StepResult, Trainer
from shardwright.training.usage import Usage, keep_freed_memory
from shardwright.training.validation_sources import samples_unless_gone


class Loop:
    def __init__(self, trainer: Trainer, start: Start) -> None:
        recipe = trainer.recipe
        self.trainer, self.start, self.config, self.counters = trainer, start, start.config, start.counters
        config, train, world = self.config, self.config.train, trainer.world
        if world.device.type == "cpu":
            keep_freed_memory()
        self.folder = RunFolder(start.folder) if world.is_leader else None
        self.stopping = Stopping(start.folder, config.run.stop_margin, world.is_leader)
        self.stop: Stop | None = None
        self.usage, self.health = Usage(trainer, config), Health(self.counters, start.dataset.tokenizer.vocab_size)
        self.latest_update: int | None = None  # its step
        self.latest_good_step: int | None = None  # whose batch the weights could predict
        self.collapsed_layers: set[int] = set()  # the MoE layers that have been warned of
        self.saver, self.schedule = Saver(trainer, start, self.counters, self.folder), start.schedule
        self.feed, self.monitor = Feed(trainer, start), Monitor(trainer, config, start.blend)
        self.observers: list[Observer] = [Fingerprints(trainer).observe] if train.deterministic else []
        self.validation = [  # the samples of a source that the stage has dropped are opened for each validation
            None if source in start.dataset.dropped else recipe.validation_samples(source, train.seq_length)
            for source in start.dataset.readable_validation
        ]
        self.first_step = self.counters.step + 1
        steps = range(self.first_step, start.last_step + 1)
        self.batches = self.feed.batches(step for step in steps if not train.skips(step))

    @property
    def has_spiked(self) -> bool:
        return self.counters.spiking >= self.config.train.spike_steps

    def train(self) -> dict[str, Any]:
        """To the stage's last step, a stop or a sustained spike. Returns the last row of metrics."""
        for line in summary(self.start, self.usage.parameters, self.trainer.world.device, self.usage.device_name):
            self.say(line)
        if self.start.takes_weights_only and (baseline := self.evaluate()) and self.folder:
            self.folder.add_metrics({"step": 0, "loss": None, "grad_norm": None, "tokens": 0} | baseline)
        log = self.folder.log if self.folder else None
        with closing(self.batches), Progress(self.start.final_step, self.counters.step, log) as progress:
            row = self.advance(progress)
            while self.counters.step < self.start.last_step and not self.stop and not self.has_spiked:
                row = self.advance(progress)
        self.saver.finish()
        return row

    def advance(self, progress: Progress) -> dict[str, Any]:
        """One step, and whatever is due after it. Returns its row of metrics."""
        row, counters, config = self.train_step(), self.counters, self.config
        step, is_last = counters.step, counters.step == self.start.last_step
        failure = None
        if self.has_spiked:
            return row
        if row.get("skipped") == "nonfinite" and counters.nonfinite_in_a_row >= config.train.max_nonfinite_steps:
            failure = f"the loss or the gradient was not finite in {counters.nonfinite_in_a_row} steps in a row, up to"
        if self.folder and progress.update(step, self.describe(row), step == self.first_step or is_last):
            self.folder.set_status("running", step)
        if not failure and (is_last or step % config.eval.every == 0):
            row |= self.evaluate()
        last_loss = self.probe() if is_last and not failure else 0.0
        if is_last and not failure and self.has_diverged(last_loss, row):
            failure = "the run has diverged: its loss is no better than guessing, or its gradient is not finite, after"
        heartbeat.set()
        # What one rank has noticed, all act on after the same step.
        noticed = [self.stopping.wanted(), self.saver.has_written, self.usage.peak_gigabytes()]
        stop, has_written, memory = largest(noticed, self.trainer.world.device)
        # The weights of a non-finite step may be past saving.
        can_save = not counters.nonfinite_in_a_row
        self.stop = STOPS[int(stop)] if can_save and step < self.start.final_step else None
        row["memory_gb"] = round(memory, 3)
        if self.folder:
            self.folder.add_metrics(row)
        if has_written or failure:
            self.saver.finish()
        if failure:
            raise self.give_up(f"{failure} step {step}")
        if self.stop:
            self.say(f"step {step}: stopping, because of {self.stop.cause}")
        is_due = (step % config.checkpoint.every == 0 and not counters.spiking) or config.checkpoint.is_milestone(step)
        if is_last or self.stop or (is_due and can_save and not self.health.is_hopeless(row["loss"] or 0)):
            is_proven = is_last and self.latest_update is not None and self.health.is_good(last_loss)
            self.saver.save(now=bool(is_last or self.stop), is_proven=is_proven)
        return row

    def probe(self) -> float:
        """The loss of the last weights on a batch that has worked before, or NaN if its gradient is not finite."""
        if self.latest_update is None:
            return math.nan if self.counters.nonfinite_in_a_row and self.counters.step == self.config.train.steps else 0
        step = self.latest_good_step or self.latest_update
        (batch,) = self.feed.batches([step])
        result = self.trainer.compute_gradients(step, self.trainer.inputs(batch))
        return result.loss if result.is_finite else math.nan

    def has_diverged(self, probed_loss: float, row: dict[str, Any]) -> bool:
        """Judge the last weights. A batch or a source that is hard for them, or forgotten, does not condemn them."""
        losses = [loss for key, loss in row.items() if key.partition("/")[0] == "val_loss"]
        if not all(map(math.isfinite, [probed_loss, *losses])):
            return True
        if self.latest_good_step is not None and self.health.has_collapsed(probed_loss):
            return True
        return self.health.is_hopeless(min(losses, default=0))

    def give_up(self, cause: str) -> SharedError:
        """Save the last weights, since they may have been misjudged, and return the error that ends the run."""
        return SharedError(f"{cause}. Its last weights are in {self.saver.save_diverged()}. {self.remedy()}")

    def remedy(self) -> str:
        if not (step := self.counters.proven):
            return "Start it anew with a lower optim.lr, or pass over the bad batches with train.skip_steps."
        return (
            f"Fork its last good checkpoint with resume_from={step_path(self.start.folder, step)}, and lower optim.lr "
            "or pass over the bad batches with train.skip_steps."
        )

    def describe(self, row: dict[str, Any]) -> str:
        text = f"step {row['step']}/{self.config.train.steps}"
        if "skipped" not in row:
            text += f"  loss {row['loss']:.4f}  {row['tokens_per_s']:,.0f} tokens/s"
        if "mfu" in row:
            text += f"  MFU {row['mfu']:.1%}"
        if loads := [value for key, value in row.items() if key.startswith(IMBALANCE)]:
            text += f"  busiest expert {max(loads):.2f} × its share"
        return text

    def train_step(self) -> dict[str, Any]:
        counters, train = self.counters, self.config.train
        step = counters.step + 1
        lr, samples = self.schedule.rate(step), self.feed.samples_of(step)
        row: dict[str, Any] = {"step": step, "loss": None, "grad_norm": None, "lr": lr, "tokens_per_s": None}
        if train.deterministic and step == self.first_step:
            row["computed_with"] = computed_with(self.trainer.world.device)
        if train.skips(step):
            row["skipped"] = "skip_steps"
            self.say(f"step {step}: passed over, as train.skip_steps asks")
        else:
            result, seconds = self.timed_step(step, lr)
            row |= {"loss": result.loss, "grad_norm": result.grad_norm}
            row |= self.usage.speed(len(samples) * train.seq_length, seconds) | result.metrics
            counters.loss_scale = self.trainer.loss_scale
            if train.on_spike == "rollback":
                note_loss(counters, step, result.loss if result.is_finite else math.nan)
            if result.is_finite:
                counters.tokens += result.tokens
                counters.updates += 1
                counters.nonfinite_in_a_row = 0
                self.latest_update = step
                self.health.note(result.loss)
                self.warn_of_collapsed_routers(row)
                if self.health.is_good(result.loss):
                    self.latest_good_step = step
                    if not counters.spiking:
                        self.saver.prove()
            else:
                counters.nonfinite += 1
                counters.nonfinite_in_a_row += 1
                row["skipped"] = "nonfinite"
                self.say(f"step {step}: skipped, with loss {result.loss:.4g} and gradient norm {result.grad_norm:.4g}")
        counters.step, counters.samples = step, samples.stop
        return row | {"tokens": counters.tokens}

    def warn_of_collapsed_routers(self, row: dict[str, Any]) -> None:
        """Warn once of each layer."""
        if layers := sorted(self.trainer.balance.collapsed_layers(row) - self.collapsed_layers):
            self.collapsed_layers.update(layers)
            self.say(
                f"Warning: in step {row['step']}, one expert got every token in layer {', '.join(map(str, layers))}. "
                f"If {IMBALANCE} stays that high, the router has collapsed: raise model.moe_aux_loss_coeff or "
                "model.moe_bias_update_rate, or lower optim.lr."
            )

    def timed_step(self, step: int, lr: float) -> tuple[StepResult, float]:
        """The seconds are without the forward passes for the health metrics."""
        began, batch = time.perf_counter(), next(self.batches)
        self.monitor.note_wait(waited := time.perf_counter() - began)
        health, observers = {}, self.observers
        if self.monitor.is_due(step):
            health = self.monitor.before_step(batch, self.feed.loader.numbers(self.feed.samples_of(step)))
            observers = [*observers, self.monitor.norms]
        with profiled(self.config.train.profile, step, self.start.folder, self.trainer.world.rank):
            began = time.perf_counter()
            result = self.trainer.step(step, batch, lr, observers)
            return result._replace(metrics=result.metrics | health), waited + time.perf_counter() - began

    def evaluate(self) -> dict[str, float]:
        return self.validate() | self.score_tasks()

    def score_tasks(self) -> dict[str, float]:
        row: dict[str, float] = {}
        for task in self.start.tasks:
            metrics = task.metrics(results := score(task, self.trainer, self.config))
            row |= {f"{key}/{task.name}": value for key, value in metrics.items()}
            self.say(
                f"step {self.counters.step}: {task.name}, " + ", ".join(f"{k} {x:.4f}" for k, x in metrics.items())
            )
            if self.folder:
                self.folder.set_task_results(task.name, results)
        return row

    def readable_validation(self) -> Iterator[tuple[Source, Any]]:
        """Yield each source with its samples, but no dropped source that some rank cannot open any more."""
        for source, samples in zip(self.start.dataset.readable_validation, self.validation, strict=True):
            if samples is None:
                samples = samples_unless_gone(source, self.config)
                if any(gather(samples is None)):
                    self.say(f"step {self.counters.step}: {source.name} is gone, so validation leaves it out")
                    continue
            yield source, samples

    def validate(self) -> dict[str, float]:
        """The validation loss: of each source, and their mean by the sources' weights."""
        readable, losses, loader = list(self.readable_validation()), {}, self.feed.loader
        if not (sources := [source for source, _ in readable]):
            return {}
        for source, samples in readable:
            firsts = range(0, samples.count, loader.global_batch_size)
            batches = loader.batches(self.feed.with_extras(samples, [source]), firsts)
            # Without the micro-batches that are padding on every rank. An interleaved pipeline needs whole rounds.
            at_once, rounds = loader.micro_batch_size * loader.data_size, self.config.parallel.pipeline
            counts = (round_up(math.ceil((samples.count - first) / at_once), rounds) for first in firsts)
            losses[source.name], _ = self.trainer.evaluate(each[:n] for each, n in zip(batches, counts, strict=True))
        weights = [source.weight for source in sources]
        if not any(weights):  # the first stage's corpora are gone
            weights = [source.tokens for source in sources]
        mean = sum(weight * loss for weight, loss in zip(weights, losses.values(), strict=True)) / sum(weights)
        by_source = losses if len(self.start.dataset.validation) > 1 else {}
        listed = "".join(f", {name} {loss:.4f}" for name, loss in by_source.items() if len(losses) <= MOST_SOURCES)
        self.say(f"step {self.counters.step}: validation loss {mean:.4f}{listed}")
        return {"val_loss": mean} | {f"val_loss/{name}": loss for name, loss in by_source.items()}

    def conclude(self, row: dict[str, Any], seconds: float, next_steps: Iterable[str]) -> None:
        """A finished run ends with the lines `next_steps`."""
        counters, folder = self.counters, self.folder
        if folder is None:
            return
        is_finished = counters.step == self.config.train.steps
        folder.set_status("finished" if is_finished else "stopped", counters.step, self.stop.cause if self.stop else "")
        if self.stop in (BY_FILE, None):
            self.stopping.file.unlink(missing_ok=True)
        outcome = f"{'Finished' if is_finished else 'Stopped'} at step {counters.step:,}"
        validation = f"; validation loss {row['val_loss']:.4f}" if "val_loss" in row else ""
        skipped = f"; {counters.nonfinite} non-finite step(s) skipped" if counters.nonfinite else ""
        self.say(f"{outcome} after {duration(seconds)}{validation}{skipped}")
        self.say(f"Checkpoint  {step_path(folder.path, counters.step)}")
        self.say(f"Metrics     {folder.path / METRICS}")
        if self.config.train.profile and (traces := trace_path(folder.path, 0, 0).parent).exists():
            self.say(f"Traces      {traces}")
        if is_finished:
            for line in next_steps:
                self.say(line)
        else:
            self.say(f"The same command{'' if self.stop else ' without train.stop_at'} goes on.")

    def say(self, line: str) -> None:
        if self.folder:
            say(line)
            self.folder.log(line)
