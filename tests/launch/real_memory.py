"""What a real rank holds: its weights, gradients and optimizer state, and what autograd saves in a step."""

import weakref
from collections import Counter

import numpy as np
import torch

from shardwright.parallel.mcore import parallel_state
from shardwright.training.random_samples import random_batch
from shardwright.training.trainer import Trainer
from shardwright.verify.parity import randomised_trainer


def storages(tensors):
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


class Saved:
    """The most memory that autograd holds at once. Views count once, and weights not at all."""

    def __init__(self, weights):
        self.weights, self.users, self.now, self.peak = weights, Counter(), 0, 0

    def pack(self, tensor):
        ((address, size),) = storages([tensor]).items()
        tensor = tensor.detach()
        if address not in self.weights:
            self.count(address, size, 1)
            weakref.finalize(tensor, self.count, address, size, -1)
        return tensor

    def count(self, address, size, change):
        self.now -= size * (self.users[address] > 0)
        self.users[address] += change
        self.now += size * (self.users[address] > 0)
        self.peak = max(self.peak, self.now)


def measure(world, config, is_run):
    trainer = randomised_trainer(world, config) if is_run else Trainer(world, config, end_id=0)
    parameters = [parameter for stage in trainer.pipeline.stages for parameter in stage.parameters()]
    slices = [local for stage in trainer.pipeline.wrapped for local in stage.slices()]
    is_full = config.parallel.shard == "full"
    weights = storages([local.weight for local in slices] if is_full else parameters)
    gradients = storages(parameter.main_grad for parameter in parameters if parameter.requires_grad)
    kept = storages(tensor for shard in trainer.optimizer.shards for tensor in (shard.weight, *shard.state.values()))
    state = sum(weights.values()), sum(gradients.values()), sum(kept[key] for key in kept.keys() - weights.keys())
    saved = Saved(weights)
    if is_run:
        batch = random_batch(config, np.arange(config.train.global_batch_size).reshape(-1, 2)[:: world.data_size])
        with torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda tensor: tensor):
            trainer.compute_gradients(1, trainer.inputs(batch))
    groups = parallel_state.get_data_parallel_group(True), parallel_state.get_expert_data_parallel_group()
    return world.pipeline_rank, [group.rank() for group in groups], state, saved.peak, trainer.count_parameters()


def measure_all(world, configs, is_run):
    return [measure(world, config, is_run) for config in configs]
