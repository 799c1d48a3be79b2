"""Scoring an evaluation task with the training ranks."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardwright.conf.schema import Config, round_up
from shardwright.data.loader import Loader
from shardwright.data.tasks import Task, TaskSamples
from shardwright.models.output import Prediction
from shardwright.progress import heartbeat
from shardwright.training.trainer import Trainer


def score(task: Task, trainer: Trainer, config: Config) -> list[dict[str, Any]]:
    """Return the result of each of the task's items. All ranks call this together, and get the same."""
    world = trainer.world
    layout = config.parallel
    choices = task.choices
    # The samples are only as long as the longest choice needs, up to a multiple that the layout can split.
    longest = max(len(choice.tokens) for choice in choices) - 1
    length = min(round_up(longest, math.lcm(128, layout.tensor * layout.context)), config.train.seq_length)

    micro_batch_size = config.train.micro_batch_size or 1
    smallest_batch = micro_batch_size * world.data_size * layout.pipeline
    batch_size = round_up(min(config.train.global_batch_size, len(choices)), smallest_batch)
    loader = Loader(batch_size, micro_batch_size, config.model.vocab_size or 0, world.data_rank, world.data_size)
    first_samples = range(0, len(choices), batch_size)

    scores = torch.zeros(len(first_samples) * batch_size, 2, dtype=torch.float64, device=world.device)
    for first, batch in zip(first_samples, loader.batches(TaskSamples(choices, length), first_samples), strict=True):
        scores[torch.from_numpy(loader.numbers(first))] = trainer.read(trainer.inputs(batch), Prediction.scores)
        heartbeat.set()
    dist.all_reduce(scores)
    return task.results(np.asarray(scores[: len(choices)].cpu()))
