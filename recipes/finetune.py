"""Supervised fine-tuning: the loss is on the answers of conversations, packed so that they do not see each other."""

import hashlib
import io
import json
import re
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Encoding, normalizers, processors

from shardwright.conf.advice import without_effect
from shardwright.conf.schema import Config, as_list
from shardwright.convert.extras import chat_templates, stop_ids
from shardwright.data.batch import IGNORED, PADDING, Batch
from shardwright.data.blend import Blend
from shardwright.data.cache import Cache, default_cache
from shardwright.data.corpus import RULES
from shardwright.data.dataset import Source
from shardwright.data.documents import DAMAGE, decompressor_of
from shardwright.data.inputs import InputFile, find_files
from shardwright.data.leaks import Leak, find_example_leaks
from shardwright.data.resolve import Dataset, blended, distinct, refuse_overlap
from shardwright.data.storage import open_stream, refuse_pointer_of
from shardwright.data.tokenizer import Tokenizer, load_tokenizer
from shardwright.errors import UserError, refuse
from shardwright.files import locked, sync, write_whole
from shardwright.recipes.pretrain import Recipe
from shardwright.registry import ATTENTIONS, RECIPES
from shardwright.stored.checkpoint import Checkpoint
from shardwright.stored.extras import Extras

ROLES = ("system", "user", "assistant", "tool")
_TODAY = date(2025, 1, 1)  # for templates that state the date, since a run's data must not depend on when it starts
_MARK = "\U0010fffe"  # within a special token that a message only spells. The tokenizer drops it after matching those
_TOKENS, _INDEX = "tokens.bin", "index.npz"  # of a source in the cache
_AS_OPTION = "with +recipe_options.chat_template=FILE"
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
        chat, stops = Chat(tokenizer, extras), stop_ids(extras, tokenizer)
        try:
            (example,) = chat.examples({"prompt": "Hello", "completion": "Hi"})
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
            raise UserError("recipe=finetune needs conversations. Give their JSON Lines as data.path.")
        share = 0 if data.val_path else data.val_fraction
        cache, chat = Cache(Path(data.cache_dir or default_cache()), data.text_field, say), Chat(tokenizer, extras)

        def sources(name: str, files: list[InputFile], held_out: float) -> tuple[Source, Source]:
            facts = chat.facts, self.drop_long, length, held_out, data.val_tokens
            folder = cache.entry("examples", files, tokenizer, *facts)
            with locked(folder.with_suffix(".lock")):
                if not (folder / _INDEX).exists():
                    say(f"Tokenizing the examples of {name}")
                    examples, dropped = _tokenize(files, chat, length, self.drop_long, folder)
                    _write_index(examples, dropped, held_out, data.val_tokens, length, folder)
            with np.load(folder / _INDEX) as index:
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
        return find_example_leaks(validation, training, _INDEX)

    def training_samples(self, blend: Blend) -> "TrainingRows":
        return TrainingRows(blend)

    def validation_samples(self, source: Source, seq_length: int) -> "Rows":
        return Rows(source, seq_length)

    def random_sample(self, config: Config, random: np.random.Generator) -> Batch[np.ndarray]:
        length = config.train.seq_length
        ids = random.integers(config.model.vocab_size or 1, size=random.integers(length // 2, length) + 1)
        marked = np.where(random.random(len(ids)) < 0.5, ids, ~ids)
        return _packed(np.split(marked, np.unique(random.integers(len(ids), size=3))), length)


class Example(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # where they start and stop in it


class Chat:
    """From a record to text, as transformers' `apply_chat_template` writes it. Templates run in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer, extras: Extras) -> None:
        self.encoder, self._end = tokenizer.prompt_encoder(), tokenizer.end_token
        steps = [normalizers.Replace(_MARK, ""), self.encoder.normalizer]
        self.encoder.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self.encoder.post_processor = processors.Sequence([])  # the template writes the special tokens
        special = {n: token.content for n, token in self.encoder.get_added_tokens_decoder().items() if token.special}
        self._special_ids = [*special, tokenizer.end_id]
        self._special_tokens = tuple(sorted({*special.values(), self._end}, key=len, reverse=True))
        self._special = re.compile("|".join(map(re.escape, self._special_tokens)))
        self._start = "".join(str(self.encoder.id_to_token(each)) for each in tokenizer.start_ids)
        self._names = {"bos_token": self._start or self._end, "eos_token": self._end}
        self._names |= {key: token for key, token in extras.tokenizer.items() if key.endswith("_token")}
        sources = {each["name"]: each["template"] for each in chat_templates(extras)}
        self.facts = sources, self._names

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals |= {"raise_exception": _raise, "strftime_now": _TODAY.strftime}
        try:  # `generation` is a tag of transformers that writes nothing
            self._templates = {
                name: jinja.from_string(re.sub(r"(\{%-?\s*)(end)?generation\b", r"\1\2with", source))
                for name, source in sources.items()
            }
        except TemplateError as error:
            raise UserError(f"the chat template is not valid Jinja ({error}). Give another, {_AS_OPTION}") from None

    def examples(self, record: Any) -> list[Example]:
        """One for a conversation. Where the template rewrites earlier turns, an answer gets one of its own."""
        record = self._escaped(record)
        messages, first = _messages(record)
        if not self._templates:
            if not isinstance(record.get("prompt"), str) or len(messages) > 2:
                raise UserError(f"the model has no chat template for the examples' messages. Give one, {_AS_OPTION}")
            prompt = self._start + record["prompt"]
            text = prompt + record["completion"] + self._end
            return [Example(text, [(len(prompt), len(text))])]
        found: list[Example] = []
        for number, message in enumerate(messages[first:], first):
            if message["role"] == "assistant" and message.get("weight") != 0:
                prompt, answer = self._turn(messages[: number + 1], record)
                answer = answer.removesuffix(self._trailer).rstrip()
                text = prompt + answer + self._end * (not answer.endswith(self._special_tokens))
                earlier = found.pop().answers if found and text.startswith(found[-1].text) else []
                found.append(Example(text, [*earlier, (len(prompt), len(text))]))
        if not found:
            raise ValueError("it has no answer to learn. It needs a message with the role assistant")
        return found

    def _turn(self, messages: list[Any], record: dict[str, Any]) -> tuple[str, str]:
        """The prompt as a chat would send it, and all that the template writes for the last message."""
        prompt, text = self._render(messages[:-1], record, is_prompt=True), self._render(messages, record)
        # Mistral's drops the system message once it is answered. The answer still follows the prompt's last marker.
        marker = prompt[max([0, *(token.start() for token in self._special.finditer(prompt))]) :]
        *before, answer = text.split(marker, prompt.count(marker)) if marker else [text]
        if marker and len(before) < prompt.count(marker):
            raise ValueError(f"the chat template changes a prompt once it is answered. Give another, {_AS_OPTION}")
        if not all(word in answer for word in re.findall(r"\w+", messages[-1].get("content") or "")[-1:]):
            raise ValueError(f"the chat template leaves out the content of an answer. Give another, {_AS_OPTION}")
        return prompt, answer

    @cached_property
    def _trailer(self) -> str:
        """What the template writes after the token that ends an answer."""
        prompt, answer = self._turn(_messages({"prompt": "Question", "completion": "Answer"})[0], {})
        if "Question" not in prompt:
            raise ValueError(f"the chat template leaves out the user's message. Give another, {_AS_OPTION}")
        end = self._special.search(answer, answer.rindex("Answer"))
        return answer[end.end() :] if end else ""

    def marked_ids(self, example: Example, encoding: Encoding) -> np.ndarray:
        """Its tokens, with each that the loss leaves out as its complement, ~id."""
        ids, (starts, stops) = np.array(encoding.ids, "<i4"), np.array(encoding.offsets).T
        for place in np.flatnonzero(np.isin(ids, self._special_ids)):
            if _MARK in (spelled := example.text[starts[place] : stops[place]]):
                raise ValueError(f"this tokenizer cannot take {spelled.replace(_MARK, '')} as text. Remove it")
        counted = np.any([(stops > start) & (starts < stop) for start, stop in example.answers], axis=0)
        return np.where(counted, ids, ~ids)

    def _escaped(self, value: Any) -> Any:
        """A message that spells a special token must not end there."""
        if isinstance(value, dict):
            return {key: self._escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._escaped(each) for each in value]
        if not isinstance(value, str):
            return value
        value.encode()  # which refuses half a character
        return self._special.sub(lambda token: token[0][0] + _MARK + token[0][1:], value)

    def _render(self, messages: list[Any], record: dict[str, Any], is_prompt: bool = False) -> str:
        name = "tool_use" if record.get("tools") and "tool_use" in self._templates else "default"
        inputs = {"messages": messages, "tools": record.get("tools"), "documents": None, **self._names}
        try:
            return self._templates[name].render(**inputs, add_generation_prompt=is_prompt)
        except Exception as error:  # a template may fail in any way that an expression can
            raise ValueError(f"the chat template refuses it ({error})") from None


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _messages(record: Any) -> tuple[list[dict[str, Any]], int]:
    """And the number of the first that may be an answer to learn."""
    keys = {key for key, value in record.items() if value is not None} if isinstance(record, dict) else set()
    if "messages" in keys and "completion" not in keys:
        messages, first = record["messages"], 0
    elif {"prompt", "completion"} <= keys and "messages" not in keys:
        prompt, completion = record["prompt"], record["completion"]
        if isinstance(prompt, str) and isinstance(completion, str):
            prompt, completion = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": completion}]
        if not (isinstance(prompt, list) and isinstance(completion, list)):
            raise ValueError("prompt and completion must both be text, or both lists of messages")
        messages, first = prompt + completion, len(prompt)
    else:
        raise ValueError(f"it needs either messages, or prompt and completion, and has {sorted(keys) or 'no fields'}")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError('messages must be a list such as [{"role": "user", "content": "..."}]')
    if record.get("system"):
        messages, first = [{"role": "system", "content": record["system"]}, *messages], first + 1
    for number, message in enumerate(messages, 1):
        role, content = message.get("role"), message.get("content")
        if role not in ROLES:
            raise ValueError(f"message {number} has the role {role!r}, and not {' or '.join(ROLES)}")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise ValueError(f"the content of message {number} must be text")
        if role == "assistant" and not (content or "").strip() and not message.get("tool_calls"):
            raise ValueError(f"it has no answer in message {number}, which is empty")
        if message.get("weight") not in (None, 0, 1):
            raise ValueError(f"the weight of message {number} must be 0 or 1")
    return messages, first


def _lines(files: Sequence[InputFile]) -> Iterator[tuple[str, bytes]]:
    """Those that are not blank, each with its place."""
    for file in files:
        refuse_pointer_of(file.location, file.size)
        decompress = decompressor_of(file)
        try:
            with open_stream(file.location, file.size) as raw:
                for number, line in enumerate(decompress(raw) if decompress else raw, 1):
                    if line.decode("utf-8-sig", "replace").strip():
                        yield f"{file.location}, line {number}", line
        except DAMAGE as error:
            raise UserError(f"cannot read {file.location}: {error}. Mend it, or leave it out.") from None


def _tokenize(files: Sequence[InputFile], chat: Chat, length: int, drop: bool, folder: Path) -> tuple[np.ndarray, int]:
    """Write the tokens. Returns each example's start, length, record, hash and labels, and the number dropped."""
    examples, problems, longest, dropped, position = [], list[tuple[int, str]](), 0, 0, 0
    folder.mkdir(exist_ok=True)
    with (folder / _TOKENS).open("wb") as out:
        lines = enumerate(_lines(files))
        while some := list(islice(lines, _RECORDS_AT_ONCE)):
            rendered = []
            for number, (place, line) in some:
                try:
                    found = chat.examples(record := json.loads(line.decode("utf-8-sig")))
                except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
                    problems.append((number, f"{place}: it is not one JSON object in UTF-8 ({error})"))
                except UserError:  # of the model, and not of this line
                    raise
                except ValueError as error:
                    problems.append((number, f"{place}: {error}"))
                else:
                    content = json.dumps(_messages(record)[0], sort_keys=True)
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
    sync(folder / _TOKENS)
    return np.array(examples), dropped


def _write_index(examples: np.ndarray, dropped: int, share: float, most: int, length: int, folder: Path) -> None:
    """A record's hash decides whether it is held out, so neither its place nor a copy of it can change that."""
    examples = examples[np.argsort(examples[:, 3], kind="stable")]
    lengths, keys = examples[:, 1], examples[:, 3]
    beyond = keys[lengths.cumsum() - lengths >= most]
    held = int(np.searchsorted(keys, min([int(share * 2**56), *beyond[:1]])))
    training, validation = _pack(lengths, range(held, len(keys)), length), _pack(lengths, range(held), length)
    order = examples[[number for row in training + validation for number in row], :3]
    firsts = np.array(list(accumulate(map(len, training + validation), initial=0)))
    with (folder / _TOKENS).open("rb") as file:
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
    write_whole(folder / _INDEX, index.getvalue())


def _pack(lengths: np.ndarray, numbers: range, length: int) -> list[list[int]]:
    """Each example goes into the fullest row that has room for it."""
    rows, rooms = list[list[int]](), list[tuple[int, int]]()
    for number in numbers:
        size = int(lengths[number])
        if (at := bisect_left(rooms, (size, 0))) == len(rooms):
            rooms.append((length, len(rows)))
            rows.append([])
        room, row = rooms.pop(at)
        rows[row].append(number)
        insort(rooms, (room - size, row))
    return rows


def _packed(examples: Sequence[np.ndarray], length: int) -> Batch[np.ndarray]:
    """One sample, from the `marked_ids` of its examples."""
    tokens, labels, documents, at = np.zeros(length, int), np.full(length, IGNORED), np.full(length, PADDING), 0
    for number, ids in enumerate(each for each in examples if len(each)):
        stop = at + len(ids)
        tokens[at:stop], documents[at:stop] = np.where(ids < 0, ~ids, ids), number
        labels[at : stop - 1], at = np.where(ids[1:] < 0, IGNORED, ids[1:]), stop
    return Batch(tokens, labels, documents)


class Rows:
    """A source's packed samples in order, and then padding."""

    def __init__(self, source: Source, length: int) -> None:
        folder, ((start, stop),) = Path(source.location), source.ranges
        if not (folder / _INDEX).exists():
            raise UserError(
                f"the examples of {source.name} are no longer cached. The run's command prepares them again."
            )
        with np.load(folder / _INDEX) as index:
            self._examples, self._firsts = index["examples"], index["firsts"][start // length :]
        self._tokens = np.memmap(folder / _TOKENS, "<i4", "r")
        self._length, self.count = length, stop // length - start // length

    def examples(self, row: int) -> list[list[int]]:
        return self._examples[self._firsts[row] : self._firsts[row + 1]].tolist() if row < self.count else []

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        return _packed([self._tokens[at : at + size] for at, size, _ in self.examples(index)], self._length)


class TrainingRows:
    def __init__(self, blend: Blend) -> None:
        self._blend, self._length = blend, blend.cursors[0].seq_length
        self._sources = [Rows(source, self._length) for source in blend.sources]

    def sample(self, index: int, vocab_size: int) -> Batch[np.ndarray]:
        source, _, start = self._blend.place(index)
        return self._sources[source].sample(start // self._length, vocab_size)

    def documents(self, index: int) -> list[int]:
        """The numbers of its records in their source, from 0."""
        source, _, start = self._blend.place(index)
        return [record for *_, record in self._sources[source].examples(start // self._length)]
