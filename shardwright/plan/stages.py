"""What a rank is given: its pipeline stages, and its share of a micro-batch and of a layer."""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from torch import nn

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, round_up
from shardwright.models.language_model import without_memory
from shardwright.models.stages import stage_layers


class StageLayers(NamedTuple):
    layers: tuple[int, ...]  # each as the number of the model's first layer of its kind, so that like stages are equal
    is_first: bool
    is_last: bool


def kinds_of(model: ModelConfig) -> list[int]:
    """For each layer, the number of the first that is built and called like it."""
    retrieving, firsts = model.retrieval_layers, dict[object, int]()
    return [
        firsts.setdefault((structure, model.is_global(n), n in retrieving[:1]), n)
        for n, structure in enumerate(structures_of(model))
    ]


def structures_of(model: ModelConfig) -> list[str]:
    """Describe each layer's modules and parameter shapes, as built. A plugin may choose them by the layer's number."""
    return _structures(_ByValue(repr(model.plainly_computed()), model))


@dataclass(frozen=True)
class _ByValue:
    """A config as the key of a cache. Its lists cannot be hashed."""

    text: str
    model: ModelConfig = field(compare=False)


@cache
def _structures(key: _ByValue) -> list[str]:
    def described(block: nn.Module) -> str:
        shapes = [(name, parameter.shape) for name, parameter in block.named_parameters()]
        return repr(([type(module) for module in block.modules()], shapes))

    return [described(block) for block in without_memory(key.model).decoder.layers]


class Sizes:
    """Of one rank. The config has nothing left to derive."""

    def __init__(self, config: Config) -> None:
        self.model, self.layout = model, layout = config.model, config.parallel
        self.config, train, tensor = config, config.train, layout.tensor
        assert train.micro_batch_size and layout.data and model.vocab_size
        self.batch, self.seq_length = train.micro_batch_size, train.seq_length
        self.micro_batches = train.global_batch_size // (self.batch * layout.data)
        self.tokens = self.batch * self.seq_length // layout.context  # that pass through its share of a layer
        self.stream_tokens = self.tokens // tensor if layout.sequence else self.tokens  # between those shares
        self.retrieved = 2 * config.retrieval.neighbors if model.arch == "retro" else 0  # tokens for each of the text

        self.element = 4 if train.precision == "fp32" else 2  # bytes; fp8 keeps weights and activations in bf16
        self.stream = self.stream_tokens * model.hidden_size * (4 if model.fp32_residual_connection else self.element)
        self.between_stages = (1 + self.retrieved) * self.stream
        # A step's ids: as they arrive, transposed, and as tokens and labels.
        self.batch_bytes = 4 * 8 * self.micro_batches * self.batch * self.seq_length * (1 + self.retrieved)

        heads, groups = model.num_attention_heads // tensor, model.query_groups // tensor
        self.query_width = heads * model.head_size
        self.exchanged_key_width = math.lcm(groups, layout.context) * model.head_size  # repeated where too few

        row_parts = tensor if model.embedding_split == "vocab" else 1
        self.table_rows = round_up(model.vocab_size, model.make_vocab_size_divisible_by * row_parts) // row_parts
        self.table_columns = model.hidden_size // (tensor if model.embedding_split == "hidden" else 1)
        self.table_tokens = self.stream_tokens if model.embedding_split == "replicated" else self.tokens

    @cached_property
    def layers(self) -> list[list[range]]:
        """Of each stage of each pipeline rank."""
        stages, ranks = stage_layers(self.config), self.layout.pipeline
        return [stages[rank::ranks] for rank in range(ranks)]

    def stages(self, rank: int) -> tuple[StageLayers, ...]:
        kinds = kinds_of(self.model)
        return tuple(
            StageLayers(tuple(kinds[n] for n in own), 0 in own, own.stop == len(kinds)) for own in self.layers[rank]
        )

    def recomputed(self, stage: StageLayers) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
        """The groups of its layers that the backward pass computes again, and the layers that it does not."""
        model, layers = self.model, stage.layers
        size = model.activations_checkpoint_num_layers or 1
        if model.activations_checkpoint_granularity != "full":
            return [], layers
        if model.activations_checkpoint_method == "block":
            return [(layer,) for layer in layers[:size]], layers[size:]
        return [layers[first : first + size] for first in range(0, len(layers), size)], ()
