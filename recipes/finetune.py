"""Supervised fine-tuning: the loss is on the answers of conversations, packed so that they do not see each other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardwright.conf.advice import without_effect
from shardwright.conf.schema import Config, as_list
from shardwright.convert.chat_template import chat_of, chatml_template
from shardwright.convert.extras import stop_ids
from shardwright.data.batch import Batch
from shardwright.data.blend import Blend
from shardwright.data.cache import Cache, cache_folder
from shardwright.data.dataset import Source
from shardwright.data.examples import ExampleCache
from shardwright.data.inputs import InputFile, find_files
from shardwright.data.leaks import Leak, find_example_leaks
from shardwright.data.packing import PackedSamples, PackedTrainingSamples, packed_sample
from shardwright.data.resolve import Dataset, Split, blended, distinct_names, refuse_overlap
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError
from shardwright.models.spec import model_spec
from shardwright.recipes.pretrain import Recipe
from shardwright.registry import RECIPES
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.extras import Extras
from shardwright.stored.migrations.examples import first_rendering_entry


@RECIPES.register("finetune")
class Finetune(Recipe):
    """The recipe that trains a pretrained model on conversations, rendered with its chat template."""

    needs_weights = True
    chat_template: str | None = None
    """A Jinja file, or `chatml`, to use in place of the model's own chat template."""
    drop_long: bool = False
    """Leave out the examples that are longer than `train.seq_length`. Otherwise they are an error."""

    def problems(self, config: Config) -> Iterator[str]:
        recipe = f"recipe={config.recipe}"
        spec = model_spec(config.model)
        if not spec.architecture.supports_packed_examples:
            yield f"{recipe} cannot train model.arch={config.model.arch}; `convert --base` gives a transformer"
        companions = [model_spec(companion.model) for companion in config.companions or ()]
        for layer in (layer for model in (spec, *companions) for layer in model.distinct_mixers()):
            if "reset_attention_mask" not in layer.mixer.keys:
                yield f"{recipe} packs examples, and the mixer {layer.mixer_name} has no document masks"
        yield from without_effect(config.data, "data.text_field", recipe)
        yield from without_effect(config.model, "model.reset_attention_mask", f"{recipe}, which masks examples")

    def extras(self, inherited: Extras, config: Config, tokenizer: Tokenizer | None) -> Extras:
        """Give exports the template that the model is trained with, and stop them at the token that ends an answer."""
        tokenizer = tokenizer or load_tokenizer(config.data.tokenizer or "")
        extras = inherited
        if self.chat_template:
            template = _read_template(self.chat_template, tokenizer)
            settings = {key: value for key, value in extras.tokenizer.items() if key != "chat_template"}
            extras = replace(extras, templates={"default": template}, tokenizer=settings)
        stops = stop_ids(extras, tokenizer)
        try:
            end = chat_of(tokenizer, extras).answer_end_id()
        except ValueError as error:
            raise UserError(f"a plain question and its answer cannot be trained on: {error}") from None
        if end in stops:
            return extras
        return replace(extras, generation=extras.generation | {"eos_token_id": [*stops, end]})

    def dataset(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        extras: Extras,
        continued: Checkpoint | None,
        say: Callable[[str], None],
    ) -> Dataset:
        """Tokenize and pack the conversations of every path, unless the cache has them."""
        data = config.data
        tokenizer = tokenizer or load_tokenizer(data.tokenizer or "")
        if data.path is None:
            raise UserError(f"recipe={config.recipe} needs conversations. Give their files as data.path.")
        data_path = data.path
        cache = Cache(cache_folder(data), data.text_field, say)
        chat = chat_of(tokenizer, extras)
        examples = ExampleCache(cache, tokenizer, chat, config.train.seq_length, self.drop_long, data.val_tokens)

        def files_by_name(paths: list[str]) -> dict[str, list[InputFile]]:
            names = distinct_names(paths)
            return {name: find_files([path], cache.folder, say) for name, path in zip(names, paths, strict=True)}

        def split(name: str, files: list[InputFile], val_fraction: float) -> Split:
            earlier_entry = first_rendering_entry(examples, files, val_fraction, continued, data_path)
            return examples.split(name, files, val_fraction, earlier_entry)

        inputs = files_by_name(as_list(data.path))
        val_inputs = files_by_name(as_list(data.val_path))
        refuse_overlap(_locations(inputs), _locations(val_inputs))
        val_fraction = 0 if data.val_path else data.val_fraction
        splits = [split(name, files, val_fraction) for name, files in inputs.items()]
        val_sources = [split(name, files, 1).validation for name, files in val_inputs.items()]
        return blended(data, tokenizer, splits, val_sources)

    def leaks(self, validation: Sequence[Source], training: Sequence[Source]) -> Iterator[Leak]:
        return find_example_leaks(validation, training)

    def training_samples(self, blend: Blend) -> PackedTrainingSamples:
        return PackedTrainingSamples(blend)

    def validation_samples(self, source: Source, seq_length: int) -> PackedSamples:
        return PackedSamples(source, seq_length)

    def random_sample(self, config: Config, random: np.random.Generator) -> Batch[np.ndarray]:
        """Make up a sample of up to four examples and some padding, in which about half the tokens are labels."""
        length = config.train.seq_length
        ids = random.integers(config.model.vocab_size or 1, size=random.integers(length // 2, length) + 1)
        marked = np.where(random.random(len(ids)) < 0.5, ids, ~ids)
        return packed_sample(np.split(marked, np.unique(random.integers(len(ids), size=3))), length)


def _read_template(name: str, tokenizer: Tokenizer) -> str:
    if name == "chatml" and not Path(name).exists():
        return chatml_template(tokenizer)
    try:
        return Path(name).expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"the chat template {name} is not UTF-8 text. Save it as that.") from None


def _locations(files_by_name: dict[str, list[InputFile]]) -> list[str]:
    return [file.location for files in files_by_name.values() for file in files]
