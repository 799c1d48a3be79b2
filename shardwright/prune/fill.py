"""Giving a run its pruned initial weights. All ranks call this together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from shardwright.convert.source import fill, read_tensors
from shardwright.data.batch import Batch
from shardwright.models.spec import LayerSpec, model_spec
from shardwright.parallel.placement import Piece
from shardwright.parallel.world import World
from shardwright.progress import heartbeat
from shardwright.prune.choice import choose
from shardwright.prune.cut import pruned_tensors
from shardwright.prune.importance import Calibration
from shardwright.store.url_path import path_of
from shardwright.training.run_folder import RunFolder, announce
from shardwright.training.start import Start


def fill_pruned(world: World, start: Start, pieces: list[Piece], samples: Iterable[Batch[np.ndarray]]) -> None:
    """Have the leader choose what to keep of the run's teacher, and each rank read its own `pieces` of that."""
    assert start.config.companions
    teacher = start.config.companions[0]
    original = model_spec(teacher.model)
    pruned = model_spec(start.config.model)
    tensors = world.on_all_ranks(lambda: read_tensors(path_of(teacher.path)))
    end_id = start.dataset.tokenizer.end_id

    with _one_thread():
        begin = partial(Calibration, teacher.model, tensors, samples, end_id, world.device)
        calibration = world.on_all_ranks(lambda: begin() if world.is_leader else None)

        def measure(layer: LayerSpec) -> None:
            if calibration:
                calibration.measure(layer)

        for layer in original.layers:
            # The other ranks wait for each layer in turn, so that none waits long enough to count as hung.
            world.on_all_ranks(partial(measure, layer))
            heartbeat.set()

    choice = world.gather(choose(calibration.importance, original, pruned) if calibration else None)[0]
    assert choice is not None
    world.on_all_ranks(lambda: fill(pieces, pruned_tensors(tensors, original, choice)))
    removed = sorted(set(range(len(original.layers))) - {layer.number for layer in choice.layers})
    if removed and world.is_leader:
        announce(RunFolder(start.folder), f"Pruned  without these layers of init_from: {', '.join(map(str, removed))}")


@contextmanager
def _one_thread() -> Iterator[None]:
    """A CPU's sums depend on its threads, and those on how many ranks share it. A near tie must not."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
