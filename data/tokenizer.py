"""A tokenizer with its end-of-document token: loaded, trained, and stored beside what it produced."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from shardwright.data.storage import absolute, read_file, size_of
from shardwright.data.tokenizer_settings import apply_settings, named_token
from shardwright.errors import UserError
from shardwright.files import write_json, write_whole
from shardwright.store.url_path import AnyPath
from shardwright.urls import is_url

END_OF_TEXT = "<|endoftext|>"
SMALLEST_VOCABULARY = 257  # There is a token for every byte, and one for the end of a document.
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_NO_CHARACTER = "\U0010ffff"
# How a tokenizer encodes this shows how it normalises and splits. It is part of every stored digest.
_PROBE = "It's THE  e\u0301 \u00e9\ufb01 12345.67,\t(a_b)!\r\n\n    \u901f\u5ea6 \U0001f642 "
_DEFINITION = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"


@dataclass(frozen=True)
class Tokenizer:
    """A Hugging Face tokenizer as plain values that can be sent to a rank, with the token that ends a document."""

    definition: str = field(repr=False)  # This is the text of tokenizer.json.
    end_token: str
    end_id: int
    vocab_size: int
    digest: str  # Tokenizers that give the same ids have the same digest, however their files are written.

    @classmethod
    def parse(cls, definition: str, end_token: str | None, where: str) -> Self:
        """Make one from the text of a tokenizer.json. Without an `end_token`, it takes the first usual one it has."""
        with _reading(where):
            backend = _whole_text_backend(definition)
            vocabulary = backend.get_vocab()
            probe = backend.encode(_PROBE, add_special_tokens=False).ids
        candidates = [end_token] if end_token else _USUAL_END_TOKENS
        end_token = next((token for token in candidates if token in vocabulary), None)
        if end_token is None:
            raise UserError(
                f"the tokenizer {where} has no token {' or '.join(candidates)} to end documents with. Name one "
                f"as eos_token in a {_SETTINGS} beside it, or with `prepare --eod-token`."
            )
        stored_merges = json.loads(definition)["model"].get("merges", [])
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in stored_merges]
        digest = hashlib.sha256(json.dumps([sorted(vocabulary.items()), merges, probe, end_token]).encode()).hexdigest()
        return cls(definition, end_token, vocabulary[end_token], max(vocabulary.values()) + 1, digest)

    def decoder(self) -> tokenizers.Tokenizer:
        """Return the library's tokenizer, exactly as it is defined."""
        return tokenizers.Tokenizer.from_str(self.definition)

    def encoder(self) -> tokenizers.Tokenizer:
        """Return the library's tokenizer for documents, in which the spelling of a special token is ordinary text."""
        definition = json.loads(self.definition)
        model = definition["model"]
        if "merges" not in model:
            # These models look text up in a vocabulary that has the special tokens too, so those are renamed.
            renamed = {}
            for token in definition["added_tokens"]:
                if token["special"] and token["content"] != model.get("unk_token"):
                    renamed[token["content"]] = _NO_CHARACTER + token["content"]
                    token["content"] = renamed[token["content"]]
            if isinstance(model["vocab"], dict):
                model["vocab"] = {renamed.get(text, text): token_id for text, token_id in model["vocab"].items()}
            else:
                model["vocab"] = [(renamed.get(text, text), score) for text, score in model["vocab"]]
        return _whole_text_backend(json.dumps(definition))

    def prompt_encoder(self) -> tokenizers.Tokenizer:
        """Return the library's tokenizer for prompts. As in transformers, it matches and adds special tokens."""
        backend = _whole_text_backend(self.definition)
        backend.encode_special_tokens = False
        return backend

    def encode_prompt(self, text: str) -> list[int]:
        return self.prompt_encoder().encode(text).ids

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a prompt, and those that it puts after it."""
        encoding = _whole_text_backend(self.definition).encode(_PROBE)
        text_positions = [position for position, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        if not text_positions:
            return encoding.ids, []
        return encoding.ids[: text_positions[0]], encoding.ids[text_positions[-1] + 1 :]

    @property
    def start_ids(self) -> list[int]:
        """The ids that the tokenizer puts before a prompt, as Llama's does."""
        return self._frame[0]

    @property
    def appended_ids(self) -> list[int]:
        """The ids that the tokenizer puts after a prompt."""
        return self._frame[1]

    @property
    def document_start_ids(self) -> list[int]:
        """The ids that begin a document. If that is the end token, the end of the document before serves."""
        return [] if self.start_ids == [self.end_id] else self.start_ids

    def with_start(self, ids: list[int]) -> Self:
        """Return this tokenizer, changed to put `ids` before a prompt and nothing after it."""
        if (self.start_ids, self.appended_ids) == (ids, []):
            return self
        post_processor = None
        if ids:
            special = {"id": "start", "ids": ids, "tokens": [*map(self.decoder().id_to_token, ids)]}
            template = processors.TemplateProcessing("start $A", "start $A start:1 $B:1", [special])
            post_processor = json.loads(template.__getstate__())
        return replace(self, definition=json.dumps(json.loads(self.definition) | {"post_processor": post_processor}))

    def save(self, folder: AnyPath, more_settings: Mapping[str, object] | None = None) -> None:
        """Write the two files from which `load_tokenizer`, and transformers, read it."""
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end_token}
        write_json(folder / _SETTINGS, {**settings, **(more_settings or {})})
        write_whole(folder / _DEFINITION, self.definition)


@contextmanager
def _reading(where: str) -> Iterator[None]:
    """Turn the library's failure to read a tokenizer into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The library raises no narrower class.
        raise UserError(f"{where} is not in the format of Hugging Face's {_DEFINITION}: {error}") from None


def _whole_text_backend(definition: str) -> tokenizers.Tokenizer:
    """Load the library's tokenizer without truncation, padding or dropout, and with special tokens as text."""
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    return backend


def has_tokenizer(folder: str) -> bool:
    return size_of(f"{folder}/{_DEFINITION}") is not None


def load_tokenizer(name: str, end_token: str | None = None) -> Tokenizer:
    """Load a tokenizer.json, a folder that holds one (a corpus, a checkpoint), or a Hugging Face name."""
    location = absolute(name)
    if is_url(location) or Path(location).exists() or name.startswith(("/", ".", "~")):
        # Servers answer for a folder's own URL in many ways, so that is asked for last.
        is_folder = has_tokenizer(location) or size_of(location) is None
        definition = f"{location}/{_DEFINITION}" if is_folder else location
    else:
        definition = _download(name)
    settings = f"{definition.rpartition('/')[0]}/{_SETTINGS}"
    content = b"{}" if size_of(settings) is None else read_file(settings)
    try:
        values = json.loads(content) | {}  # This raises a `TypeError` for anything but an object.
    except (ValueError, TypeError) as error:
        raise UserError(f"{settings} is not valid JSON, or no object: {error}") from None
    end_token = end_token or named_token(values, "eos_token", settings)
    text = read_file(definition).decode("utf-8-sig", "replace")
    if values.keys() & {"add_prefix_space", "added_tokens_decoder"}:
        with _reading(name):
            text = apply_settings(text, values, settings)
    return Tokenizer.parse(text, end_token, name)


def _download(name: str) -> str:
    """Download a tokenizer from Hugging Face, and return the path of its tokenizer.json."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        definition = hf_hub_download(name, _DEFINITION)
    except Exception as error:  # The library's errors share no base class.
        raise UserError(
            f"the tokenizer {name} is no file or folder here, and Hugging Face gave no {_DEFINITION} for it "
            f"({str(error).splitlines()[0]}). Check the name, or give the path of a {_DEFINITION}."
        ) from None
    with suppress(EntryNotFoundError):
        hf_hub_download(name, _SETTINGS)  # This file lands in the same folder.
    return definition


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train a byte-level BPE that splits text as GPT-2's does, which every runtime knows."""
    if vocab_size < SMALLEST_VOCABULARY:
        raise UserError(f"a byte-level vocabulary needs at least {SMALLEST_VOCABULARY} tokens, not {vocab_size}.")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer.parse(backend.to_str(), END_OF_TEXT, "that was trained")
