"""Scoring an evaluation task in one process."""

import numpy as np
import torch

from shardwright.data.batch import IGNORED, stacked
from shardwright.data.tasks.scores import Result, Task, TaskSamples
from shardwright.errors import UserError
from shardwright.inference.evaluation import TOKENS_AT_ONCE
from shardwright.models.language_model import LanguageModel
from shardwright.models.output import label_scores
from shardwright.progress import Progress


@torch.no_grad()
def score_task(task: Task, module: LanguageModel, seq_length: int, device: torch.device) -> list[Result]:
    """Return the result of each of the task's items. Choices of like length share a micro-batch."""
    choices = task.choices
    longest_first = sorted(range(len(choices)), key=lambda number: -len(choices[number].tokens))
    scores = np.empty((len(choices), 2))
    done = 0
    with Progress(len(choices)) as progress:
        while done < len(choices):
            length = min(len(choices[longest_first[done]].tokens) - 1, seq_length)
            numbers = longest_first[done : done + max(TOKENS_AT_ONCE // length, 1)]
            samples = [TaskSamples(choices, length).sample(number, 0) for number in numbers]
            batch = stacked(samples, len(samples))[0].map(lambda ids: torch.from_numpy(ids).to(device))
            logits = module.output(module.hidden(batch.tokens)[batch.labels != IGNORED])
            scores[numbers] = label_scores(logits, batch.labels).cpu()
            done += len(numbers)
            progress.update(done, f"{task.name}: {done:,} choices")
    if not np.isfinite(scores).all():
        raise UserError("the model's logits are not finite: it has diverged. Evaluate an earlier checkpoint.")
    return task.results(scores)
