"""RETRO's entry in the registry: what it supports, its checks, and the neighbours that it adds to each sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from shardwright.conf.advice import spell, without_effect
from shardwright.conf.model_schema import RETRO_OPTIONS, ModelConfig
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.data.batch import PADDING
from shardwright.data.dataset import Source
from shardwright.data.loader import Samples
from shardwright.data.resolve import Dataset
from shardwright.data.retrieval.samples import NEIGHBORS, WithNeighbors, database_of
from shardwright.models.architecture import Architecture
from shardwright.registry import ARCHITECTURES


@ARCHITECTURES.register("retro")
class Retro(Architecture):
    """The retrieval decoder. A sample's extras are the ids of its chunks' neighbours."""

    keys = RETRO_OPTIONS
    supports_mtp = False
    supports_layer_pattern = False
    supports_packed_examples = False
    supports_tasks = False

    def retrieval_layers(self, model: ModelConfig) -> list[int]:
        """By default they are the paper's: every third layer from the sixth. A shorter model has its middle layer."""
        marked = [number for number, kind in enumerate(model.layer_types) if kind == "retrieval_decoder"]
        return sorted(model.dec_cross_attention or marked or range(5, model.num_layers, 3) or [model.num_layers // 2])

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        if "decoder" in model.layer_types:
            yield "RETRO's context is its neighbours; use model.layer_type=retrieval_decoder, not decoder"
        if "retrieval_decoder" in model.layer_types:
            yield from without_effect(model, "model.dec_cross_attention", "retrieval layers in model.layer_type")
        for key, layers in (("dec_cross_attention", model.num_layers), ("enc_cross_attention", model.enc_num_layers)):
            if max(getattr(model, key) or [0]) >= layers:
                yield f"model.{key}={spell(getattr(model, key))} counts layers from 0, and the last is {layers - 1}"
        if model.turn_off_rop:
            yield from without_effect(model, "model.version", "model.turn_off_rop=true")
        elif model.retrieval_rotary_size % 2:
            yield f"RoPE rotates pairs of a head's {model.head_size} features; set an even model.kv_channels"
        for key in ("attention_sinks", "qk_layernorm_across_heads"):
            if getattr(model, key):
                yield f"model.arch=retro does not define model.{key} for its neighbours; set it to false"
        if layout.context > 1:
            yield (
                "model.arch=retro cannot use parallel.context, since tokens read the neighbours of a chunk that lies "
                "on another rank; split the sequence with parallel.tensor and parallel.sequence"
            )
        if layout.sequence and 2 * model.chunk_size % layout.tensor:
            yield f"with parallel.sequence, parallel.tensor must divide a neighbour's {2 * model.chunk_size} tokens"

    def run_problems(self, config: Config) -> Iterator[str]:
        seq_length = config.train.seq_length
        chunk_size = config.model.chunk_size
        if seq_length % chunk_size or seq_length == chunk_size:
            yield (
                f"train.seq_length={seq_length} must be two or more chunks of model.chunk_size={chunk_size}; "
                f"{max(seq_length // chunk_size, 2) * chunk_size} would work"
            )

    def with_data(self, config: Config, dataset: Dataset, say: Callable[[str], None]) -> tuple[Config, Dataset]:
        database = database_of(config, dataset, say)
        retrieval = replace(config.retrieval, path=database.location)  # The stored config names the database.
        return replace(config, retrieval=retrieval), replace(dataset, database=database)

    def describe(self, config: Config, dataset: Dataset) -> Iterator[str]:
        assert dataset.database
        layers = ", ".join(map(str, self.retrieval_layers(config.model)))
        yield f"Reads   {config.retrieval.neighbors} neighbours a chunk in layers {layers}, from"
        yield f"        {dataset.database.location}:"
        yield f"        {dataset.database.describe()}"

    def with_extras(self, samples: Samples, sources: Sequence[Source], config: Config, dataset: Dataset) -> Samples:
        assert dataset.database
        return WithNeighbors(samples, sources, dataset.database, config.retrieval.neighbors)

    def random_extras(self, config: Config, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Make up neighbours, of which some are short and some are all padding."""
        m = config.model.chunk_size
        shape = config.train.seq_length // m, config.retrieval.neighbors
        tokens = random.integers(config.model.vocab_size or 1, size=(*shape, 2 * m))
        lengths = random.integers(-m, 4 * m, (*shape, 1))
        return {NEIGHBORS: np.where(np.arange(2 * m) < lengths, tokens, PADDING)}
