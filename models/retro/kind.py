"""RETRO's entry in the registry: its checks, its FLOPs, and the neighbours that it adds to each sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from shardwright.conf.advice import spell, without_effect
from shardwright.conf.model_schema import RETRO_OPTIONS, ModelConfig
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.data.batch import PADDING
from shardwright.data.dataset import Source
from shardwright.data.loader import Samples
from shardwright.data.resolve import Dataset
from shardwright.data.retrieval.samples import NEIGHBORS, WithNeighbors, database_of
from shardwright.models.kinds import Architecture, gqa_flops
from shardwright.registry import ARCHITECTURES, ATTENTIONS, MLPS

if TYPE_CHECKING:
    from shardwright.models.retro.decoder import RetroDecoder


@ARCHITECTURES.register("retro")
class Retro(Architecture):
    keys = RETRO_OPTIONS

    def decoder(self) -> type["RetroDecoder"]:
        from shardwright.models.retro.decoder import RetroDecoder

        return RetroDecoder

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
        seq_length, unit = config.train.seq_length, config.model.chunk_size
        if seq_length % unit or seq_length == unit:
            yield (
                f"train.seq_length={seq_length} must be two or more chunks of model.chunk_size={unit}; "
                f"{max(seq_length // unit, 2) * unit} would work"
            )

    def extra_flops(self, config: Config, number: int) -> int:
        """The first retrieval layer includes the encoder."""
        model = config.model
        if number not in model.retrieval_layers:
            return 0
        m, retrieved = model.chunk_size, 2 * config.retrieval.neighbors  # a neighbour is two chunks long
        flops = gqa_flops(model, retrieved * m, sources=retrieved)
        if number == model.retrieval_layers[0]:
            own = ATTENTIONS.of(model).flops(model, 2 * m) + MLPS.of(model).flops(model)
            flops += model.enc_num_layers * retrieved * own
            flops += len(set(model.encoder_cross_layers)) * gqa_flops(model, m, queries=retrieved)
        return flops

    def with_data(self, config: Config, dataset: Dataset, say: Callable[[str], None]) -> tuple[Config, Dataset]:
        database = database_of(config, dataset, say)
        retrieval = replace(config.retrieval, path=database.location)  # for those who read the config later
        return replace(config, retrieval=retrieval), replace(dataset, database=database)

    def describe(self, config: Config, dataset: Dataset) -> Iterator[str]:
        assert dataset.database
        layers = ", ".join(map(str, config.model.retrieval_layers))
        yield f"Reads   {config.retrieval.neighbors} neighbours a chunk in layers {layers}, from"
        yield f"        {dataset.database.location}:"
        yield f"        {dataset.database.describe()}"

    def with_extras(self, samples: Samples, sources: Sequence[Source], config: Config, dataset: Dataset) -> Samples:
        assert dataset.database
        return WithNeighbors(samples, sources, dataset.database, config.retrieval.neighbors)

    def random_extras(self, config: Config, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Some neighbours are short, and some are all padding."""
        m = config.model.chunk_size
        shape = config.train.seq_length // m, config.retrieval.neighbors
        tokens = random.integers(config.model.vocab_size or 1, size=(*shape, 2 * m))
        return {NEIGHBORS: np.where(np.arange(2 * m) < random.integers(-m, 4 * m, (*shape, 1)), tokens, PADDING)}
