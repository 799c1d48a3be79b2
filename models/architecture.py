"""What `model.arch` chooses: a kind of decoder stack, and the data that it reads beside the tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from shardwright.conf.advice import without_effect
from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.models.kinds import PartKind
from shardwright.registry import ARCHITECTURES

if TYPE_CHECKING:
    from shardwright.data.dataset import Source
    from shardwright.data.loader import Samples
    from shardwright.data.resolve import Dataset


@ARCHITECTURES.register("transformer")
class Architecture(PartKind):
    """The plain transformer, which reads only tokens. A subclass may read more, which travels in `Batch.extras`."""

    supports_mtp: ClassVar[bool] = True
    supports_layer_pattern: ClassVar[bool] = True
    supports_packed_examples: ClassVar[bool] = True
    supports_tasks: ClassVar[bool] = True

    def retrieval_layers(self, model: ModelConfig) -> list[int]:
        """Return the numbers of the layers that attend to retrieved text."""
        return []

    def problems(self, model: ModelConfig, layout: ParallelConfig) -> Iterator[str]:
        if "retrieval_decoder" in model.layer_types:
            yield "model.layer_type=retrieval_decoder needs model.arch=retro"

    def run_problems(self, config: Config) -> Iterator[str]:
        """Yield the problems that depend on more of a run's config than its model and its layout."""
        for key in fields(config.retrieval):
            yield from without_effect(config.retrieval, f"retrieval.{key.name}", f"model.arch={config.model.arch}")

    def with_data(self, config: Config, dataset: "Dataset", say: Callable[[str], None]) -> tuple[Config, "Dataset"]:
        """Find or build the source of the extras, and return the config and the dataset that name it."""
        return config, dataset

    def describe(self, config: Config, dataset: "Dataset") -> Iterable[str]:
        """Yield the lines that a run prints about the extras before its first step."""
        return ()

    def with_extras(
        self, samples: "Samples", sources: Sequence["Source"], config: Config, dataset: "Dataset"
    ) -> "Samples":
        """Return `samples` with the extras added to each."""
        return samples

    def random_extras(self, config: Config, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Return made-up extras for one sample, for the tools that read no data."""
        return {}
