"""Scoring an evaluation task with the training ranks."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from shardwright.conf.schema import Config, round_up
from shardwright.data.loader import Loader
from shardwright.data.tasks.scores import Result, Task, TaskChoice, TaskSamples
from shardwright.models.output import Prediction
from shardwright.progress import heartbeat
from shardwright.training.trainer import Trainer

_SHORTEST_SAMPLE = 128


def score(task: Task, trainer: Trainer, config: Config) -> list[Result]:
    """Return the result of each of the task's items. All ranks call this together, and get the same."""
    choices = task.choices
    numbers_by_length = defaultdict(list)
    for number, choice in enumerate(choices):
        numbers_by_length[_sample_length(choice, config)].append(number)
    scores = np.empty((len(choices), 2))
    for length, numbers in numbers_by_length.items():
        scores[numbers] = _score_choices([choices[number] for number in numbers], length, trainer, config)
    return task.results(scores)


def _sample_length(choice: TaskChoice, config: Config) -> int:
    """Return a length that holds a choice, and that the layout can split. Each length is compiled, so they double."""
    length = math.lcm(_SHORTEST_SAMPLE, config.parallel.tensor * config.parallel.context)
    while length < len(choice.tokens) - 1:
        length *= 2
    return min(length, config.train.seq_length)


def _score_choices(choices: Sequence[TaskChoice], length: int, trainer: Trainer, config: Config) -> np.ndarray:
    """Return the `[choices, 2]` of `Prediction.scores`, from samples of this length."""
    world = trainer.world
    micro_batch_size = config.train.micro_batch_size or 1
    smallest_batch = micro_batch_size * world.data_size * config.parallel.pipeline
    batch_size = round_up(min(config.train.global_batch_size, len(choices)), smallest_batch)
    loader = Loader(batch_size, micro_batch_size, config.model.vocab_size or 0, world.data_rank, world.data_size)
    first_samples = range(0, len(choices), batch_size)

    scores = torch.zeros(len(first_samples) * batch_size, 2, dtype=torch.float64, device=world.device)
    for first, batch in zip(first_samples, loader.batches(TaskSamples(choices, length), first_samples), strict=True):
        scores[torch.from_numpy(loader.numbers(first))] = trainer.read(trainer.inputs(batch), Prediction.scores)
        heartbeat.set()
    dist.all_reduce(scores)
    return np.asarray(scores[: len(choices)].cpu())
