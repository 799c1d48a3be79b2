"""Evaluation during training: the validation loss and the tasks of `eval.tasks`. All ranks call this together."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardwright.conf.schema import round_up
from shardwright.data.batch import Batch
from shardwright.data.dataset import Source
from shardwright.data.tasks.scores import describe_metrics
from shardwright.training.feed import Feed
from shardwright.training.run_folder import RunFolder, announce
from shardwright.training.scoring import score
from shardwright.training.start import Start
from shardwright.training.summary import MAX_LISTED_SOURCES
from shardwright.training.trainer import Trainer
from shardwright.training.validation_sources import samples_unless_gone


class Evaluator:
    """Evaluates a trainer's current weights. `folder` is None on all ranks but the leader."""

    def __init__(self, trainer: Trainer, start: Start, feed: Feed, folder: RunFolder | None) -> None:
        self._trainer = trainer
        self._start = start
        self._config = start.config
        self._feed = feed
        self._folder = folder
        # A source that only earlier stages trained on may be removed at any time, so it is not kept open.
        seq_length = start.config.train.seq_length
        self._open_samples = [
            None if source in start.dataset.dropped else trainer.recipe.validation_samples(source, seq_length)
            for source in start.dataset.readable_validation
        ]

    def evaluate(self, step: int) -> dict[str, float]:
        """Validate and score the tasks, print the results, and return them as metrics."""
        return self._validate(step) | self._score_tasks(step)

    def _validate(self, step: int) -> dict[str, float]:
        """Return `val_loss`, the weighted mean over the sources, and each source's loss if there are several."""
        readable = list(self._readable_sources(step))
        if not readable:
            return {}
        losses = {}
        for source, samples in readable:
            losses[source.name], _ = self._trainer.evaluate(self._validation_batches(source, samples))

        weights = [source.weight for source, _ in readable]
        if not any(weights):  # Only the first stage's sources have weights, and they are gone.
            weights = [source.tokens for source, _ in readable]
        mean = sum(weight * loss for weight, loss in zip(weights, losses.values(), strict=True)) / sum(weights)

        metrics = {"val_loss": mean}
        line = f"step {step}: validation loss {mean:.4f}"
        if len(self._start.dataset.validation) > 1:
            metrics |= {f"val_loss/{name}": loss for name, loss in losses.items()}
            if len(losses) <= MAX_LISTED_SOURCES:
                line += "".join(f", {name} {loss:.4f}" for name, loss in losses.items())
        announce(self._folder, line)
        return metrics

    def _readable_sources(self, step: int) -> Iterator[tuple[Source, Any]]:
        """Yield each source with its samples, but no dropped source that some rank cannot open any more."""
        for source, samples in zip(self._start.dataset.readable_validation, self._open_samples, strict=True):
            if samples is None:
                samples = samples_unless_gone(source, self._config)
                if any(self._trainer.world.gather(samples is None)):
                    announce(self._folder, f"step {step}: {source.name} is gone, so validation leaves it out")
                    continue
            yield source, samples

    def _validation_batches(self, source: Source, samples: Any) -> Iterator[Batch[np.ndarray]]:
        """Yield this rank's batches of a source, without the micro-batches that are padding on every rank."""
        loader = self._feed.loader
        first_samples = range(0, samples.count, loader.global_batch_size)
        batches = loader.batches(self._feed.with_extras(samples, [source]), first_samples)
        samples_per_pass = loader.micro_batch_size * loader.data_size
        for first_sample, batch in zip(first_samples, batches, strict=True):
            micro_batches = math.ceil((samples.count - first_sample) / samples_per_pass)
            # An interleaved pipeline needs a multiple of the pipeline size.
            yield batch[: round_up(micro_batches, self._config.parallel.pipeline)]

    def _score_tasks(self, step: int) -> dict[str, float]:
        row: dict[str, float] = {}
        for task in self._start.tasks:
            results = score(task, self._trainer, self._config)
            metrics = task.metrics(results)
            row |= {f"{key}/{task.name}": value for key, value in metrics.items()}
            announce(self._folder, f"step {step}: {task.name}, {describe_metrics(metrics)}")
            if self._folder:
                self._folder.set_task_results(task.name, results)
        return row


def validation_losses(row: Mapping[str, Any]) -> list[float]:
    """Return the validation losses in a row of metrics: the mean, and that of each source."""
    return [loss for key, loss in row.items() if key.partition("/")[0] == "val_loss"]
