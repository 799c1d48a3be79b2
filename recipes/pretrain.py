"""Pretraining: next-token prediction on corpora, with every weight trained. Other recipes replace what differs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config
from shardwright.data.batch import PADDING, Batch, next_token_sample
from shardwright.data.blend import Blend, TrainingSamples
from shardwright.data.dataset import Source, ValidationSamples
from shardwright.data.leaks import Leak, find_leaks
from shardwright.data.resolve import Dataset, resolve
from shardwright.data.retrieval.samples import under_first_rules
from shardwright.data.tokenizer import Tokenizer
from shardwright.registry import RECIPES, Entry
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.extras import Extras

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardwright.models.language_model import LanguageModel
    from shardwright.models.output import Prediction
    from shardwright.recipes.weights import Weights


class Addition(NamedTuple):
    """What a recipe adds to the model of `init_from`."""

    result: str  # in messages
    options: tuple[str, ...]  # of the model, which are then the run's own
    is_in: Callable[[ModelConfig], object]
    implied: Mapping[str, Any] = {}


@RECIPES.register("pretrain")
class Recipe(Entry):
    needs_weights: ClassVar[bool] = False  # from `init_from`
    adds: ClassVar[Addition | None] = None

    def problems(self, config: Config) -> Iterable[str]:
        """What it cannot train: a sentence for each, with the fix."""
        return ()

    def extras(self, inherited: Extras, config: Config, tokenizer: Tokenizer | None) -> Extras:
        """What the run's releases get beside weights and tokenizer, such as a chat template."""
        return inherited

    def dataset(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        extras: Extras,
        continued: Checkpoint | None,
        say: Callable[[str], None],
    ) -> Dataset:
        """The sources, prepared if need be. `tokenizer` is that of the first weights."""
        earlier = [*continued.known, *continued.validation] if continued else []
        tokenizer, earlier = under_first_rules(config, tokenizer, earlier)
        return resolve(config.data, config.model.vocab_size, tokenizer, say, earlier)

    def leaks(self, validation: Sequence[Source], training: Sequence[Source]) -> Iterable[Leak]:
        """How much of each validation source is training text in another source."""
        return find_leaks(validation, training) if self.reads_corpora else ()

    def training_samples(self, blend: Blend) -> Any:
        """`Samples`, which also give the `documents(index)` that `tools/batch.py` lists."""
        return TrainingSamples(blend)

    def validation_samples(self, source: Source, seq_length: int) -> Any:
        """`Samples` with a `count`, after which they are padding."""
        return ValidationSamples(source, seq_length)

    def random_sample(self, config: Config, random: np.random.Generator) -> Batch[np.ndarray]:
        """One like the real ones, for `verify` and `plan`. This has several documents, and padding of any length."""
        size = config.train.seq_length + 1
        ends = min(2 / size, 0.1)  # few enough that some documents fill whole tiles of a block mask
        window = random.integers(config.model.vocab_size or 1, size=size) * (random.random(size) > ends)
        window[random.integers(2, 2 * size) :] = PADDING
        return next_token_sample(window)

    def prepare(self, sample: Batch[np.ndarray]) -> Batch[np.ndarray]:
        """Each sample passes through this, real or made up. It may mask labels or add extras."""
        return sample

    def first_weights(self, weights: "Weights") -> None:
        """Fill all of a rank's pieces. A run that resumes does not ask."""
        (weights.load if weights.origin else weights.draw)(weights.pieces)

    def trainable(self, model: "LanguageModel") -> Iterable["nn.Parameter"]:
        """Of the whole model, which has no values here. The others get no gradient, decay or optimizer state."""
        return model.parameters()

    def loss(self, prediction: "Prediction", batch: Batch["Tensor"]) -> "Tensor":
        """A sum over the counted labels, which the trainer divides by their number in the whole step."""
        return prediction.cross_entropy()

    @property
    def trains_all(self) -> bool:
        return type(self).trainable is Recipe.trainable

    @property
    def reads_corpora(self) -> bool:
        return type(self).dataset is Recipe.dataset
