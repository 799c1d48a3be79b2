"""What a rank is given: its pipeline stages, and its share of a micro-batch and of a layer."""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, round_up
from shardwright.models.block import Block
from shardwright.models.language_model import meta_model
from shardwright.models.spec import model_spec
from shardwright.models.stages import stage_layers


class StageLayers(NamedTuple):
    """The layers of one pipeline stage. Each is given as its kind, so that stages which cost the same are equal."""

    layers: tuple[int, ...]
    is_first: bool
    is_last: bool


def kinds_of(model: ModelConfig) -> list[int]:
    """Return each layer's kind, which is the number of the first layer that is built and called like it."""
    signatures = signatures_of(model)
    return [signatures.index(signature) for signature in signatures]


def signatures_of(model: ModelConfig) -> list[str]:
    """Describe each layer as it is built. The spec is not enough, since a plugin may go by the layer's number."""
    return _signatures(_CacheKey(repr(model.plainly_computed()), model))


@dataclass(frozen=True)
class _CacheKey:
    """A config that is hashed by its text, because its lists cannot be hashed."""

    text: str
    model: ModelConfig = field(compare=False)


@cache
def _signatures(key: _CacheKey) -> list[str]:
    built = meta_model(key.model)

    def signature(block: Block) -> str:
        mixer = built.spec.first_mixing_like(block.spec).number
        module_types = [type(module) for module in block.modules()]
        shapes = [(name, parameter.shape) for name, parameter in block.named_parameters()]
        return repr((mixer, module_types, shapes, len(built.decoder.modules_run_by(block))))

    return [signature(block) for block in built.decoder.blocks()]


class Sizes:
    """The sizes of one rank's work. The config must have nothing left to derive."""

    def __init__(self, config: Config) -> None:
        model = config.model
        layout = config.parallel
        train = config.train
        assert train.micro_batch_size and layout.data and model.vocab_size
        self.config = config
        self.model = model
        self.spec = model_spec(model)
        self.layout = layout

        self.batch = train.micro_batch_size
        self.seq_length = train.seq_length
        self.micro_batches = train.global_batch_size // (self.batch * layout.data)
        # So many tokens of a micro-batch pass through this rank's matmuls, and so many lie in its residual stream.
        self.tokens = self.batch * self.seq_length // layout.context
        self.stream_tokens = self.tokens // layout.tensor if layout.sequence else self.tokens
        # With RETRO, each token of the text comes with so many retrieved ones.
        self.retrieved = 2 * config.retrieval.neighbors if self.spec.retrieval_layers else 0

        # These are in bytes. fp8 keeps weights and activations in bf16.
        self.element = 4 if train.precision == "fp32" else 2
        self.stream = self.stream_tokens * model.hidden_size * (4 if model.fp32_residual_connection else self.element)
        self.between_stages = (1 + self.retrieved) * self.stream
        # A step's int64 ids exist four times: as they arrive, transposed, and as tokens and labels.
        self.batch_bytes = 4 * 8 * self.micro_batches * self.batch * self.seq_length * (1 + self.retrieved)

        # These describe this rank's part of the output layer, and the tokens that it multiplies.
        row_slices = layout.tensor if model.embedding_split == "vocab" else 1
        self.table_rows = round_up(model.vocab_size, model.make_vocab_size_divisible_by * row_slices) // row_slices
        self.table_columns = model.hidden_size // (layout.tensor if model.embedding_split == "hidden" else 1)
        self.table_tokens = self.stream_tokens if model.embedding_split == "replicated" else self.tokens

    def context_exchange(self, number: int) -> float:
        """Return the mean bytes of the four all-to-alls in a layer's forward pass: query, key, value and result."""
        model = self.spec.layers[number].model
        query_heads = model.num_attention_heads // self.layout.tensor
        # Key-value heads are repeated if there are too few for the context ranks.
        key_heads = math.lcm(model.query_groups // self.layout.tensor, self.layout.context)
        return self.tokens * (query_heads + key_heads) / 2 * model.head_size * self.element

    @cached_property
    def layers(self) -> list[list[range]]:
        """The layers of each stage of each pipeline rank."""
        stages = stage_layers(self.config)
        return [stages[rank :: self.layout.pipeline] for rank in range(self.layout.pipeline)]

    def stages(self, rank: int) -> tuple[StageLayers, ...]:
        kinds = kinds_of(self.model)
        return tuple(
            StageLayers(tuple(kinds[number] for number in layers), 0 in layers, layers.stop == len(kinds))
            for layers in self.layers[rank]
        )

    def recomputed(self, stage: StageLayers) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
        """Return the groups of a stage's layers that the backward pass recomputes, and the layers that it does not."""
        layers = stage.layers
        count = self.model.activations_checkpoint_num_layers or 1
        if self.model.activations_checkpoint_granularity != "full":
            return [], layers
        if self.model.activations_checkpoint_method == "block":
            return [(layer,) for layer in layers[:count]], layers[count:]
        return [layers[first : first + count] for first in range(0, len(layers), count)], ()
