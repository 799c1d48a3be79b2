"""Pretraining: next-token prediction on corpora, with every weight trained. Other recipes override what differs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from shardwright.conf.model_schema import ModelConfig
from shardwright.conf.schema import Config
from shardwright.data.batch import IGNORED, PADDING, Batch, next_token_sample
from shardwright.data.blend import Blend, TrainingSamples
from shardwright.data.dataset import Source, ValidationSamples
from shardwright.data.leaks import Leak, find_leaks
from shardwright.data.resolve import Dataset, resolve
from shardwright.data.tokenizer import Tokenizer
from shardwright.models.spec import ModelSpec
from shardwright.registry import RECIPES, Configurable
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.extras import Extras
from shardwright.stored.migrations.databases import under_first_rules

if TYPE_CHECKING:
    from torch import Tensor, nn

    from shardwright.models.language_model import LanguageModel
    from shardwright.models.output import Prediction
    from shardwright.recipes.weights import Weights


class Addition(NamedTuple):
    """What a recipe adds to the model of `init_from`, through flat `model` keys."""

    result: str
    """What messages call a model that has it."""
    options: tuple[str, ...]
    """The keys that describe it. The run has its own values of these, and not those of `init_from`."""
    is_in: Callable[[ModelConfig], bool]
    """Tells whether a model has it. It gets the flat keys, since a user's may not be valid yet."""
    implied: Mapping[str, Any] = {}
    """The keys that the recipe sets by itself."""


@RECIPES.register("pretrain")
class Recipe(Configurable):
    """A way to train: its model, its data, its initial weights and its loss."""

    needs_weights: ClassVar[bool] = False
    """Whether the recipe needs `init_from`."""
    adds: ClassVar[Addition | None] = None
    metrics: ClassVar[tuple[str, ...]] = ()
    """The names that `loss` passes to `prediction.log`."""

    def problems(self, config: Config) -> Iterable[str]:
        """Yield a sentence, with the fix, for each reason why the recipe cannot train `config`."""
        return ()

    # The model

    def transform_spec(self, spec: ModelSpec) -> ModelSpec:
        """Return the model with its layers changed, for example with another mixer in some of them.

        The result may depend only on `spec` and the recipe's options, since every reader of a checkpoint repeats it.
        """
        return spec

    def companions(self) -> Mapping[str, str]:
        """Name the frozen models whose predictions `loss` needs. Each value is anything that `init_from` takes."""
        return {}

    def first_weights(self, weights: "Weights") -> None:
        """Fill all pieces of a rank's weights. A run that resumes does not call this."""
        if weights.origin:
            weights.load(weights.pieces)
        else:
            weights.draw(weights.pieces)

    def trainable(self, model: "LanguageModel") -> Iterable["nn.Parameter"]:
        """Choose the parameters to train, from the whole model on the meta device.

        The others get no gradient, weight decay or optimizer state.
        """
        return model.parameters()

    def extras(self, inherited: Extras, config: Config, tokenizer: Tokenizer | None) -> Extras:
        """Return what the run's releases get beside the weights and the tokenizer, such as a chat template."""
        return inherited

    # The data

    def dataset(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        extras: Extras,
        continued: Checkpoint | None,
        say: Callable[[str], None],
    ) -> Dataset:
        """Find the run's sources, and prepare them if need be. `tokenizer` is that of the initial weights."""
        earlier = [*continued.known, *continued.validation] if continued else []
        tokenizer, earlier = under_first_rules(config, tokenizer, earlier)
        return resolve(config.data, config.model.vocab_size, tokenizer, say, earlier)

    def leaks(self, validation: Sequence[Source], training: Sequence[Source]) -> Iterable[Leak]:
        """Find how much of each validation source is training text in another source."""
        return find_leaks(validation, training) if self.reads_corpora else ()

    def training_samples(self, blend: Blend) -> Any:
        """Return the training `Samples`. They also have the `documents(index)` that `tools/batch.py` lists."""
        return TrainingSamples(blend)

    def validation_samples(self, source: Source, seq_length: int) -> Any:
        """Return the `Samples` of a validation source. They have a `count`, after which they are padding."""
        return ValidationSamples(source, seq_length)

    def random_sample(self, config: Config, random: np.random.Generator) -> Batch[np.ndarray]:
        """Make up a sample for `verify` and `plan`. This one has several documents, and padding of any length."""
        length = config.train.seq_length + 1
        end_token_share = min(2 / length, 0.1)  # So few that some documents fill whole tiles of a block mask.
        window = random.integers(config.model.vocab_size or 1, size=length) * (random.random(length) > end_token_share)
        window[random.integers(2, 2 * length) :] = PADDING
        return next_token_sample(window)

    def prepare(self, sample: Batch[np.ndarray]) -> Batch[np.ndarray]:
        """Return a changed copy of a sample, real or made up. It may mask labels or add extras."""
        return sample

    # The loss

    def loss(self, prediction: "Prediction", batch: Batch["Tensor"]) -> "Tensor":
        """Return the loss of this context rank's tokens as a sum. The trainer divides it by the step's denominator."""
        return prediction.cross_entropy()

    def denominator(self, batch: Batch["Tensor"]) -> "Tensor":
        """Return what a whole micro-batch adds to the number by which the step's loss and metrics are divided."""
        return (batch.labels != IGNORED).sum()

    # These tell the trainer which work it can spare.

    @property
    def transforms_spec(self) -> bool:
        return type(self).transform_spec is not Recipe.transform_spec

    @property
    def trains_all(self) -> bool:
        return type(self).trainable is Recipe.trainable

    @property
    def reads_corpora(self) -> bool:
        return type(self).dataset is Recipe.dataset

    @property
    def has_own_denominator(self) -> bool:
        return type(self).denominator is not Recipe.denominator
