"""Supervised fine-tuning: the loss is on the answers of conversations, packed so that they do not see each other."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.conf.advice import without_effect
from shardwright.conf.schema import Config, as_list
from shardwright.conf.stages import stages_of
from shardwright.convert.extras import chat_templates, stop_ids
from shardwright.data.batch import Batch
from shardwright.data.blend import Blend
from shardwright.data.cache import Cache, default_cache
from shardwright.data.chat import Chat
from shardwright.data.conversations import FIELDS, conversation_of
from shardwright.data.corpus import RULES
from shardwright.data.dataset import Source
from shardwright.data.inputs import InputFile, find_files
from shardwright.data.leaks import Leak, find_example_leaks
from shardwright.data.packing import INDEX, TOKENS, Rows, TrainingRows, pack, packed_sample
from shardwright.data.records import Row, Unusable
from shardwright.data.resolve import Dataset, blended, distinct, refuse_overlap
from shardwright.data.rows import read_rows
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError, refuse
from shardwright.files import locked, sync, write_whole
from shardwright.recipes.pretrain import Recipe
from shardwright.registry import ATTENTIONS, RECIPES
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.extras import Extras

# Part of a cache entry's name, and raised when a record gives other tokens than before. The first version had none. A
# run that began with an entry of that version goes on with it, and so keeps its batches.
_RENDERING = 2
_RECORDS_AT_ONCE, _MOST_PROBLEMS, _MARKS = 1024, 10, 32


@RECIPES.register("finetune")
class Finetune(Recipe):
    needs_weights = True
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template."""
    drop_long: bool = False
    """Leave out the examples that are longer than `train.seq_length`. Otherwise they are an error."""

    def problems(self, config: Config) -> Iterator[str]:
        if config.model.arch != "transformer":
            yield f"recipe=finetune cannot train model.arch={config.model.arch}; `convert --base` gives a transformer"
        if "reset_attention_mask" not in ATTENTIONS.of(config.model).keys:
            yield f"recipe=finetune packs examples, and model.attention={config.model.attention} has no document masks"
        yield from without_effect(config.data, "data.text_field", "recipe=finetune")
        yield from without_effect(config.model, "model.reset_attention_mask", "recipe=finetune, which masks examples")

    def extras(self, inherited: Extras, config: Config, tokenizer: Tokenizer | None) -> Extras:
        """A release gets the template that it was trained with, and stops at the token that ends an answer there."""
        tokenizer, extras = tokenizer or load_tokenizer(config.data.tokenizer or ""), inherited
        if self.chat_template:
            try:
                template = Path(self.chat_template).expanduser().read_text("utf-8-sig")
            except UnicodeDecodeError:
                raise UserError(f"the chat template {self.chat_template} is not UTF-8 text. Save it as that.") from None
            settings = {key: value for key, value in extras.tokenizer.items() if key != "chat_template"}
            extras = replace(extras, templates={"default": template}, tokenizer=settings)
        chat, stops = _chat_of(tokenizer, extras), stop_ids(extras, tokenizer)
        try:
            (example,) = chat.examples(conversation_of(Row({"prompt": "Hello", "completion": "Hi"})))
        except ValueError as error:
            raise UserError(f"a plain question and its answer cannot be trained on: {error}") from None
        if (end := chat.encoder.encode(example.text).ids[-1]) in stops:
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
        data, length = config.data, config.train.seq_length
        tokenizer = tokenizer or load_tokenizer(data.tokenizer or "")
        if data.path is None:
            raise UserError("recipe=finetune needs conversations. Give their files as data.path.")
        share = 0 if data.val_path else data.val_fraction
        cache, chat = Cache(Path(data.cache_dir or default_cache()), data.text_field, say), _chat_of(tokenizer, extras)

        is_planned = continued is not None and _was_planned_with_first_rendering(data.path, continued)

        def sources(name: str, files: list[InputFile], held_out: float) -> tuple[Source, Source]:
            facts = chat.facts, self.drop_long, length, held_out, data.val_tokens
            folder = cache.entry("examples", files, tokenizer, *facts)
            if not ((is_planned or _is_in_use(folder, continued)) and (folder / INDEX).exists()):
                folder = cache.entry("examples", files, tokenizer, *facts, _RENDERING)
            with locked(folder.with_suffix(".lock")):
                if not (folder / INDEX).exists():
                    say(f"Tokenizing the examples of {name}")
                    examples, dropped = _tokenize(files, chat, length, self.drop_long, folder)
                    _write_index(examples, dropped, held_out, data.val_tokens, length, folder)
            with np.load(folder / INDEX) as index:
                rows, trained, marks = len(index["firsts"]) - 1, int(index["trained"]), [*map(str, index["marks"])]
                source = Source(name, str(folder), str(index["identity"]), [], 0, RULES)
                say(f"{name} has {index['summary']}")
            if held_out < 1 and not trained:
                raise UserError(f"{name} has no example to train on. Give more, or set data.val_fraction=0.")
            # A source's positions count whole rows, so that the order of samples is that of pretraining.
            return (
                replace(source, ranges=[[0, trained * length + 1]], weight=trained, marks=marks),
                replace(source, ranges=[[trained * length + 1, rows * length + 1]], weight=rows - trained),
            )

        paths, val_paths = as_list(data.path), as_list(data.val_path)
        files, val_files = ([find_files([path], cache.folder, say) for path in each] for each in (paths, val_paths))
        refuse_overlap(*([file.location for each in side for file in each] for side in (files, val_files)))
        pairs = [sources(name, each, share) for name, each in zip(distinct(paths), files, strict=True)]
        apart = [sources(name, each, 1)[1] for name, each in zip(distinct(val_paths), val_files, strict=True)]
        return blended(data, tokenizer, pairs, apart)

    def leaks(self, validation: Sequence[Source], training: Sequence[Source]) -> Iterator[Leak]:
        return find_example_leaks(validation, training, INDEX)

    def training_samples(self, blend: Blend) -> TrainingRows:
        return TrainingRows(blend)

    def validation_samples(self, source: Source, seq_length: int) -> Rows:
        return Rows(source, seq_length)

    def random_sample(self, config: Config, random: np.random.Generator) -> Batch[np.ndarray]:
        length = config.train.seq_length
        ids = random.integers(config.model.vocab_size or 1, size=random.integers(length // 2, length) + 1)
        marked = np.where(random.random(len(ids)) < 0.5, ids, ~ids)
        return packed_sample(np.split(marked, np.unique(random.integers(len(ids), size=3))), length)


def _chat_of(tokenizer: Tokenizer, extras: Extras) -> Chat:
    templates = {template["name"]: template["template"] for template in chat_templates(extras)}
    return Chat(tokenizer, templates, {key: token for key, token in extras.tokenizer.items() if key.endswith("_token")})


def _is_in_use(folder: Path, continued: Checkpoint | None) -> bool:
    sources = [*continued.known, *continued.validation] if continued else []
    return any(source.location == str(folder) for source in sources)


def _was_planned_with_first_rendering(path: str | list[str], continued: Checkpoint) -> bool:
    """Tell whether a stage of a run that began with the first version reads `path`. Its start has cached all stages."""

    def is_of_first_version(index_path: Path) -> bool:
        with np.load(index_path) as index:
            return "trained_keys" not in index

    indexes = [Path(source.location) / INDEX for source in continued.known]
    is_in_a_stage = any(stage["data"]["path"] == path for stage in stages_of(continued.config))
    return is_in_a_stage and any(is_of_first_version(index) for index in indexes if index.exists())


def _records(files: Sequence[InputFile]) -> Iterator[tuple[str, Row | Unusable]]:
    """Each record with its place."""
    for file in files:
        for row in read_rows(file, FIELDS):
            yield f"{file.location}, {row.place}", row


def _tokenize(files: Sequence[InputFile], chat: Chat, length: int, drop: bool, folder: Path) -> tuple[np.ndarray, int]:
    """Write the tokens. Returns each example's start, length, record, hash and labels, and the number dropped."""
    examples, problems, longest, dropped, position = [], list[tuple[int, str]](), 0, 0, 0
    folder.mkdir(exist_ok=True)
    with (folder / TOKENS).open("wb") as out:
        records = enumerate(_records(files))
        while some := list(islice(records, _RECORDS_AT_ONCE)):
            rendered = []
            for number, (place, row) in some:
                try:
                    if isinstance(row, Unusable):
                        raise ValueError(row.problem)
                    found = chat.examples(conversation := conversation_of(row))
                except UnicodeError:
                    problems.append((number, f"{place}: it is not UTF-8 text, or has half a character"))
                except RecursionError:
                    problems.append((number, f"{place}: it is nested too deeply"))
                except UserError:  # of the model, and not of this line
                    raise
                except ValueError as error:
                    problems.append((number, f"{place}: {error}"))
                else:
                    content = json.dumps(conversation.messages, sort_keys=True, default=str)
                    key = int.from_bytes(hashlib.sha256(content.encode()).digest()[:7])
                    rendered += [(number, place, key, example) for example in found]
            encodings = chat.encoder.encode_batch([example.text for *_, example in rendered])
            for (number, place, key, example), encoding in zip(rendered, encodings, strict=True):
                try:
                    ids = chat.marked_ids(example, encoding)
                except ValueError as error:
                    problems.append((number, f"{place}: {error}"))
                    continue
                if len(ids) <= length:
                    examples.append((position, len(ids), number, key, np.count_nonzero(ids[1:] >= 0)))
                    position += out.write(ids.tobytes()) // ids.itemsize
                elif drop:
                    dropped += 1
                else:
                    longest = max(longest, len(ids))
                    problems.append(
                        (number, f"{place}: it has {len(ids):,} tokens, and train.seq_length is {length:,}")
                    )
    listed = [text for _, text in sorted(problems)[:_MOST_PROBLEMS]]
    listed += [f"and {len(problems) - _MOST_PROBLEMS:,} more"] * (len(problems) > _MOST_PROBLEMS)
    if longest:
        listed.append(f"all would fit train.seq_length={longest}; +recipe_options.drop_long=true leaves long ones out")
    refuse("some examples cannot be trained on", listed)
    if not examples:
        raise UserError(f"{files[0].location} has no examples{' that fit train.seq_length' * bool(dropped)}.")
    sync(folder / TOKENS)
    return np.array(examples), dropped


def _write_index(examples: np.ndarray, dropped: int, share: float, most: int, length: int, folder: Path) -> None:
    """A record's hash decides whether it is held out, so neither its place nor a copy of it can change that."""
    examples = examples[np.argsort(examples[:, 3], kind="stable")]
    lengths, keys = examples[:, 1], examples[:, 3]
    beyond = keys[lengths.cumsum() - lengths >= most]
    held = int(np.searchsorted(keys, min([int(share * 2**56), *beyond[:1]])))
    training, validation = pack(lengths, range(held, len(keys)), length), pack(lengths, range(held), length)
    order = examples[[number for row in training + validation for number in row], :3]
    firsts = np.array(list(accumulate(map(len, training + validation), initial=0)))
    with (folder / TOKENS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(order.tobytes() + firsts.tobytes() + f"{len(training)} {length}".encode())
    summary = (
        f"{len(keys):,} examples with {examples[:, 4].sum():,} answer tokens, of which {held:,} example(s) are for "
        f"validation. They fill {lengths.sum() / (len(firsts) - 1) / length:.0%} of {len(firsts) - 1:,} samples"
    ) + f". Dropped {dropped:,} example(s) longer than {length:,} tokens" * bool(dropped)
    # A resumed run knows its training examples by those that would be the first to be held out.
    index, marks = io.BytesIO(), np.unique(keys[held:])[:_MARKS]
    facts: dict[str, Any] = {"trained": len(training), "identity": digest.hexdigest(), "summary": summary}
    np.savez(index, examples=order, firsts=firsts, held=keys[:held], trained_keys=keys[held:], marks=marks, **facts)
    write_whole(folder / INDEX, index.getvalue())
