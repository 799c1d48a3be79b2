"""The base of the recipes that train on plain text by default, and with an option on conversations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardwright.conf.schema import Config
from shardwright.data.batch import Batch
from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.data.leaks import Leak
from shardwright.data.resolve import Dataset
from shardwright.data.tokenizer import Tokenizer
from shardwright.recipes.finetune import Finetune
from shardwright.recipes.pretrain import Recipe
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.extras import Extras


class TextOrChat(Recipe):
    """A recipe that leaves all that concerns its data to pretraining or to fine-tuning."""

    conversations: bool = False
    """Train on the answers of conversations, as `recipe=finetune` does, and not on plain text."""
    chat_template: str | None = None
    """With `conversations`, a Jinja file to use in place of the model's own chat template."""
    drop_long: bool = False
    """With `conversations`, leave out the examples that are longer than `train.seq_length`."""

    @property
    def data(self) -> Recipe:
        """The recipe that reads the data."""
        return Finetune(chat_template=self.chat_template, drop_long=self.drop_long) if self.conversations else Recipe()

    @property
    def reads_corpora(self) -> bool:
        return self.data.reads_corpora

    def problems(self, config: Config) -> Iterator[str]:
        yield from self.data.problems(config)
        if not self.conversations and (self.chat_template or self.drop_long):
            yield "chat_template and drop_long are options for conversations; add +recipe_options.conversations=true"

    def extras(self, inherited: Extras, config: Config, tokenizer: Tokenizer | None) -> Extras:
        return self.data.extras(inherited, config, tokenizer)

    def dataset(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        extras: Extras,
        continued: Checkpoint | None,
        say: Callable[[str], None],
    ) -> Dataset:
        return self.data.dataset(config, tokenizer, extras, continued, say)

    def leaks(self, validation: Sequence[Source], training: Sequence[Source]) -> Iterable[Leak]:
        return self.data.leaks(validation, training)

    def training_samples(self, blend: Blend) -> Any:
        return self.data.training_samples(blend)

    def validation_samples(self, source: Source, seq_length: int) -> Any:
        return self.data.validation_samples(source, seq_length)

    def random_sample(self, config: Config, random: np.random.Generator) -> Batch[np.ndarray]:
        return self.data.random_sample(config, random)
