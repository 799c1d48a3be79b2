"""Scoring a task with the training ranks. All ranks call this together, and get the same."""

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
    """Its samples are only as long as its longest needs, up to a multiple that every layout can split."""
    world, train, layout, choices = trainer.world, config.train, config.parallel, task.choices
    longest = max(len(choice.tokens) for choice in choices) - 1
    length = min(round_up(longest, math.lcm(128, layout.tensor * layout.context)), train.seq_length)
    size = train.micro_batch_size or 1
    at_once = size * world.data_size * layout.pipeline
    batch_size = min(round_up(train.global_batch_size, at_once), round_up(len(choices), at_once))
    loader = Loader(batch_size, size, config.model.vocab_size or 0, world.data_rank, world.data_size)
    firsts = range(0, len(choices), batch_size)
    scores = torch.zeros(len(firsts) * batch_size, 2, dtype=torch.float64, device=world.device)
    for first, batch in zip(firsts, loader.batches(TaskSamples(choices, length), firsts), strict=True):
        scores[torch.from_numpy(loader.numbers(first))] = trainer.pipeline.read(
            trainer.inputs(batch), Prediction.scores
        )
        heartbeat.set()
    dist.all_reduce(scores)
    return task.results(np.asarray(scores[: len(choices)].cpu()))
