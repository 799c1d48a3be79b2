"""`Recipe`, which is both the base class of all recipes and the recipe for pretraining.

It predicts the next token of corpora, and trains every weight. Other recipes override what differs.
"""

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
    """What a recipe adds to the model of `init_from` by setting `model.*` keys, such as experts or retrieval."""

    result: str
    """Messages use this phrase for a model that has the addition, such as "an MoE model"."""
    options: tuple[str, ...]
    """These keys describe the addition. The run keeps its own values of them, and does not inherit `init_from`'s."""
    is_in: Callable[[ModelConfig], bool]
    """This tells whether a model has the addition. It takes no `ModelSpec`, since the keys may not be valid yet."""
    implied: Mapping[str, Any] = {}
    """The recipe sets these keys by itself."""


@RECIPES.register("pretrain")
class Recipe(Configurable):
    """A way to train: its model, its data, its initial weights and its loss."""

    needs_weights: ClassVar[bool] = False
    """This is true if the recipe needs `init_from`."""
    adds: ClassVar[Addition | None] = None
    reshapes: ClassVar[tuple[str, ...]] = ()
    """The user must set at least one of these `model` keys, in which the run may differ from `init_from`."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """These are the names that `loss` passes to `prediction.log`."""

    def problems(self, config: Config) -> Iterable[str]:
        """Yield a sentence, with the fix, for each reason why the recipe cannot train `config`."""
        return ()

    # The model

    def transform_spec(self, spec: ModelSpec) -> ModelSpec:
        """Return the model with its layers changed, for example with another mixer in some of them.

        The result may depend only on `spec` and the recipe's options, since every reader of a checkpoint repeats it.
        """
        return spec

    def companions(self, config: Config) -> Mapping[str, str | None]:
        """Name the frozen models whose predictions `loss` needs. Each value is anything that `init_from` takes.

        In a run that continues a checkpoint, None stands for the model that the checkpoint had under that name.
        """
        return {}

    def first_weights(self, weights: "Weights") -> None:
        """Initialize all of this rank's weights, from `init_from` or at random. A resumed run does not call this."""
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
        """Return what an export of the run gets beside the weights and the tokenizer, such as a chat template."""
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
        """Find the run's sources, and tokenize them if need be.

        `tokenizer` is that of the initial weights, and `continued` is the checkpoint that the run resumes or forks.
        """
        earlier = [*continued.known, *continued.validation] if continued else []
        # This changes nothing unless the run has a retrieval database of version 1.
        tokenizer, earlier = under_first_rules(config, tokenizer, earlier)
        return resolve(config.data, config.model.vocab_size, tokenizer, say, earlier, database=config.retrieval.path)

    def leaks(self, validation: Sequence[Source], training: Sequence[Source]) -> Iterable[Leak]:
        """Find how much of each validation source also occurs in the training text of another source."""
        return find_leaks(validation, training) if self.reads_corpora else ()

    def training_samples(self, blend: Blend) -> Any:
        """Return the training `Samples`. They also have the `documents(index)` that `shardwright batch` lists."""
        return TrainingSamples(blend)

    def validation_samples(self, source: Source, seq_length: int) -> Any:
        """Return the `Samples` of a validation source. Those numbered from their `count` on are only padding."""
        return ValidationSamples(source, seq_length)

    def random_sample(self, config: Config, random: np.random.Generator) -> Batch[np.ndarray]:
        """Make up a sample for `verify` and `plan`. This one has several documents, and padding of any length."""
        length = config.train.seq_length + 1
        # Token 0 ends a document. It is so rare that some documents fill whole tiles of FlexAttention's block mask.
        end_token_share = min(2 / length, 0.1)
        window = random.integers(config.model.vocab_size or 1, size=length)
        window[random.random(length) <= end_token_share] = 0
        # In about half of the samples, the padding starts beyond the end, so there is none.
        window[random.integers(2, 2 * length) :] = PADDING
        return next_token_sample(window)

    def prepare(self, sample: Batch[np.ndarray]) -> Batch[np.ndarray]:
        """Return a changed copy of a sample, real or made up. It may mask labels or add to `Batch.extras`."""
        return sample

    # The loss

    def loss(self, prediction: "Prediction", batch: Batch["Tensor"]) -> "Tensor":
        """Return the loss, summed over the tokens that this context-parallel rank has of a micro-batch.

        The trainer divides it by the sum of `denominator` over the global batch.
        """
        return prediction.cross_entropy()

    def denominator(self, batch: Batch["Tensor"]) -> "Tensor":
        """Return what a whole micro-batch adds to the number by which the step's loss and metrics are divided."""
        return (batch.labels != IGNORED).sum()

    # These tell which methods a subclass has overridden, so that callers can skip work that the defaults do not need.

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
