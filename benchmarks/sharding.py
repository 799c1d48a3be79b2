"""The most that a rank holds in weights, gradients and optimizer state during a step, on CPU ranks."""

import argparse
import os
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from benchmarks.measure import machine
from shardwright.conf.parse import parse
from shardwright.conf.schema import Config
from shardwright.launch.local import run_ranks
from shardwright.parallel.world import World
from shardwright.training.random_samples import random_batch
from shardwright.verify.parity import randomised_trainer

MODEL = {
    "num_layers": 16,
    "hidden_size": 512,
    "ffn_hidden_size": 1536,
    "num_attention_heads": 8,
    "normalization": "rmsnorm",
    "activation": "swiglu",
    "position_embedding_type": "rope",
    "bias": False,
    "share_embeddings_and_output_weights": False,
    "hidden_dropout": 0,
    "attention_dropout": 0,
}
LAYOUTS = {
    "one process": {"data": 1},
    "4 ranks, optimizer": {"data": 4},
    "4 ranks, full by 2": {"data": 4, "shard": "full", "shard_size": 2},
    "4 ranks, full": {"data": 4, "shard": "full"},
}


def peak_bytes(world: World, config: Config) -> int:
    """Return the peak size of the state's storages, sampled at each module's output in both passes."""
    trainer = randomised_trainer(world, config)
    peak = 0
    (stage,) = trainer.pipeline.wrapped

    def held() -> Iterator[Tensor]:
        for shard in trainer.optimizer.shards:
            yield from (shard.weight, shard.gradient, shard.slice.parameter, *shard.state.values())
        for bucket in getattr(stage, "_buckets", ()):
            yield from (bucket._weights, bucket._gradients)

    def look(*_: object) -> None:
        nonlocal peak
        storages = [tensor.untyped_storage() for tensor in held()]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        peak = max(peak, sum(sizes.values()))

    def look_in_both_passes(module: object, inputs: object, y: object) -> None:
        look()
        if isinstance(y, Tensor) and y.requires_grad:
            y.register_hook(look)

    for module in stage.module.modules():
        module.register_forward_hook(look_in_both_passes)
    batch = random_batch(config, np.arange(2)[:, None])
    trainer.update(trainer.compute_gradients(1, trainer.inputs(batch)), 1e-4)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab-size", type=int, default=8192, help="(default: %(default)s)")
    model = MODEL | {"vocab_size": parser.parse_args().vocab_size}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(machine("torch"))
    for precision in ("fp32", "bf16"):
        base = 0
        for name, layout in LAYOUTS.items():
            train = {"precision": precision, "seq_length": 16, "micro_batch_size": 1}
            config = parse(Config, {"model": model, "parallel": layout, "train": train})
            peak = max(run_ranks(config.parallel, peak_bytes, config))
            base = base or peak
            print(f"{precision}, {name:20}{peak / 1e6:8,.0f} MB  {peak / base:.3f} ×", flush=True)


if __name__ == "__main__":
    main()
