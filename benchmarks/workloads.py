"""What `make bench` trains, and who takes part. A workload is the arguments of `train.py`."""

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest.mock import patch

from shardwright.conf.schema import Config
from shardwright.launch.command import run_with_config

_TOY = (
    "model.num_layers=2 model.hidden_size=64 model.ffn_hidden_size=32 model.num_attention_heads=2 "
    "model.vocab_size=4096 train.global_batch_size=2 train.micro_batch_size=1 train.seq_length=16"
)


class BenchmarkEntry(NamedTuple):
    """A row in a workload's table: a trainer, and its settings."""

    trainer: str = "shardwright"
    arguments: str = ""  # beyond the workload's
    threads: int | None = None


@dataclass(frozen=True)
class Workload:
    """A model and a batch that all entries train. Its `train.global_batch_size` is one GPU's share."""

    arguments: str
    entries: dict[str, BenchmarkEntry]
    turns: int = 9
    gpus: int = 8  # of the job that the mock plays a rank of
    fits_one_gpu: bool = True

    def config(self, folder: str, entry: BenchmarkEntry = BenchmarkEntry(), is_toy: bool = False) -> Config:  # noqa: B008
        """Return the config for a single GPU or CPU rank, unless the entry has a layout."""
        toy = _TOY if is_toy else ""
        return _composed(f"parallel.data=1 {self.arguments} {entry.arguments} {toy}", f"run.dir={folder}")

    def job(self, entry: BenchmarkEntry, is_toy: bool = False) -> Config:
        """Return the config for all of its `gpus`."""
        toy = "model.num_layers=1" if is_toy else ""
        config = _composed(f"{self.arguments} {entry.arguments} {toy}")
        return replace(
            config, train=replace(config.train, global_batch_size=config.train.global_batch_size * self.gpus)
        )


def _composed(arguments: str, *more: str) -> Config:
    """Return the config that `train.py` makes of these arguments."""
    configs: list[Config] = []
    with patch.object(sys, "argv", ["train.py", *arguments.split(), *more]):
        run_with_config(lambda config, _: configs.append(config), needs_data=False)
    return configs[0]


def _llama(layers: int, hidden: int, mlp: int, heads: int, vocabulary: int) -> str:
    return (
        f"model=llama model.num_layers={layers} model.hidden_size={hidden} model.ffn_hidden_size={mlp} "
        f"model.num_attention_heads={heads} model.vocab_size={vocabulary} "
        "model.share_embeddings_and_output_weights=false"
    )


def _batch(samples: int, at_once: int, length: int) -> str:
    return f"train.global_batch_size={samples} train.micro_batch_size={at_once} train.seq_length={length}"


_US_AND_OLMO = {"shardwright": BenchmarkEntry(), "OLMo-core": BenchmarkEntry("OLMo-core")}
CPU = {
    "llama": Workload(f"{_llama(4, 256, 768, 4, 32000)} {_batch(4, 4, 512)}", _US_AND_OLMO),
    "llama-4096": Workload(f"{_llama(4, 256, 768, 4, 4096)} {_batch(4, 4, 512)}", _US_AND_OLMO),
    "ranks": Workload(
        f"{_llama(4, 256, 768, 4, 4096)} {_batch(16, 4, 512)}",
        {
            "one rank": BenchmarkEntry(threads=1),
            "data 2": BenchmarkEntry(arguments="parallel.data=2", threads=1),
            "tensor 2": BenchmarkEntry(arguments="parallel.tensor=2", threads=1),
            # The micro-batches are small, so that a stage waits less for the first and the last.
            "pipeline 2": BenchmarkEntry(arguments="parallel.pipeline=2 train.micro_batch_size=1", threads=1),
        },
    ),
}

_BF16 = "train.precision=bf16 train.compile=true"
_OLMO2 = "model.transformer_block_type=reordered_norm model.qk_layernorm=true model.qk_layernorm_across_heads=true"
_POINTWISE = "model.activations_checkpoint_granularity=pointwise"
_HYBRID = "+exp=hybrid_1b"
_WITH_FULL_ATTENTION = {
    "shardwright": BenchmarkEntry(),
    "shardwright, full attention": BenchmarkEntry(arguments="model.layer_pattern=null"),
}
GPU = {
    "gpt2-124m": Workload(
        f"model=gpt2_124m model.vocab_size=50257 {_batch(64, 64, 1024)} {_BF16}",
        {"shardwright": BenchmarkEntry()},
        turns=9,
    ),
    # These are the shape and the micro-batches behind OLMo-core's published 55,000 tokens/s.
    "olmo2-1b": Workload(
        f"{_llama(18, 2048, 5632, 16, 100352)} {_OLMO2} optim.z_loss=1e-5 {_batch(16, 8, 4096)} {_BF16}",
        _US_AND_OLMO
        | {
            "shardwright, fp8": BenchmarkEntry(arguments="train.precision=fp8"),
            "OLMo-core, fp8": BenchmarkEntry("OLMo-core", "train.precision=fp8"),
        },
        turns=5,
    ),
    # torchtitan always masks documents.
    "llama-8b": Workload(
        f"model=llama_8b parallel.shard=full {_batch(4, 2, 4096)} {_BF16}",
        _US_AND_OLMO
        | {
            "shardwright, document masks": BenchmarkEntry(arguments="model.reset_attention_mask=true"),
            "torchtitan": BenchmarkEntry("torchtitan"),
        },
        fits_one_gpu=False,
    ),
    "qwen3-30b": Workload(
        f"+exp=qwen3_30b parallel.pipeline=1 {_batch(4, 1, 4096)} {_BF16}",
        {
            "shardwright": BenchmarkEntry(),
            "shardwright, pointwise": BenchmarkEntry(arguments=_POINTWISE),
            "shardwright, pointwise and fp8": BenchmarkEntry(arguments=f"{_POINTWISE} train.precision=fp8"),
        },
        gpus=32,
        fits_one_gpu=False,
    ),
    "hybrid-1b": Workload(f"{_HYBRID} {_batch(16, 4, 4096)} {_BF16}", _WITH_FULL_ATTENTION, fits_one_gpu=False),
    "hybrid-1b-long": Workload(
        f"{_HYBRID} {_batch(1, 1, 65536)} {_BF16} model.reset_attention_mask=false "
        "model.activations_checkpoint_granularity=full",
        _WITH_FULL_ATTENTION,
        fits_one_gpu=False,
    ),
}
ONE_GPU = [name for name, workload in GPU.items() if workload.fits_one_gpu]
