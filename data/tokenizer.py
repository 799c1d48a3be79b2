"""A tokenizer with its end-of-document token: loaded, extended, and stored beside what it produced."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import AddedToken, models, processors

from shardwright.data.storage import absolute, read_file, size_of
from shardwright.data.tokenizer_formats import convert_tokenizer, find_other_format, is_other_format
from shardwright.data.tokenizer_settings import apply_settings, named_token
from shardwright.errors import UserError
from shardwright.files import write_json, write_whole
from shardwright.store.url_path import AnyPath
from shardwright.urls import is_url

END_OF_TEXT = "<|endoftext|>"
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

    def missing(self, tokens: Sequence[str]) -> list[str]:
        """Return those of the `tokens` that the vocabulary lacks."""
        backend = self.decoder()
        return [token for token in tokens if backend.token_to_id(token) is None]

    def with_tokens(self, ordinary: Sequence[str], special: Sequence[str] = ()) -> Self:
        """Return this tokenizer with new ids for the tokens that it lacks, first the ordinary ones."""
        new_tokens = self.missing([*ordinary, *special])
        if not new_tokens:
            return self
        backend = self.decoder()
        for expected_id, token in enumerate(dict.fromkeys(new_tokens), self.vocab_size):
            backend.add_tokens([AddedToken(token, special=token in special, normalized=False)])
            if backend.token_to_id(token) != expected_id:
                raise UserError(f"the tokenizer cannot give {token!r} the next id, since its ids have gaps.")
            decoded = backend.decode([expected_id], skip_special_tokens=False)
            if decoded.strip() != token.strip():  # A byte-level decoder takes letters such as é for bytes.
                raise UserError(f"this tokenizer would decode the added token {token!r} as {decoded!r}. Leave it out.")
        return self.parse(backend.to_str(), self.end_token, "with the added tokens")

    def encodes_like(self, digest: str, vocab_size: int) -> bool:
        """Tell whether documents get the ids that the tokenizer with this digest and size gives them.

        That also holds if this one has gained special tokens, since documents never have those.
        """
        if digest == self.digest or vocab_size >= self.vocab_size:
            return digest == self.digest
        definition = json.loads(self.definition)
        kept = [token for token in definition["added_tokens"] if token["id"] < vocab_size or not token["special"]]
        shorter = json.dumps(definition | {"added_tokens": kept})
        return self.end_id < vocab_size and self.parse(shorter, self.end_token, "").digest == digest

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


def has_any_tokenizer(folder: str) -> bool:
    """Tell whether a folder has a tokenizer.json, or a tokenizer in another format that `load_tokenizer` reads."""
    return has_tokenizer(folder) or find_other_format(folder) is not None


def load_tokenizer(name: str, end_token: str | None = None) -> Tokenizer:
    """Load a tokenizer's file, a folder that holds one (a corpus, a checkpoint), or a Hugging Face name."""
    location = absolute(name)
    if is_url(location) or Path(location).exists() or name.startswith(("/", ".", "~")):
        definition = _file_at(location)
        if definition.lower().endswith("merges.txt"):
            raise UserError(f"{name} is only a part of a tokenizer. Give the vocab.json beside it.")
    else:
        definition = _download(name)
    settings = f"{definition.rpartition('/')[0]}/{_SETTINGS}"
    content = b"{}" if size_of(settings) is None else read_file(settings)
    try:
        values = json.loads(content) | {}  # This raises a `TypeError` for anything but an object.
    except (ValueError, TypeError) as error:
        raise UserError(f"{settings} is not valid JSON, or no object: {error}") from None
    end_token = end_token or named_token(values, "eos_token", settings)
    if is_other_format(definition):
        converted = convert_tokenizer(definition, values, end_token or END_OF_TEXT)
        return Tokenizer.parse(converted.definition, end_token or converted.end_token, name)
    text = read_file(definition).decode("utf-8-sig", "replace")
    if values.keys() & {"add_prefix_space", "added_tokens_decoder"}:
        with _reading(name):
            text = apply_settings(text, values, settings)
    return Tokenizer.parse(text, end_token, name)


def _file_at(location: str) -> str:
    """Return the file that defines the tokenizer at a path or URL, which may be that of its folder."""
    # Servers answer for a folder's own URL in many ways, so that is asked for after its tokenizer.json.
    if has_tokenizer(location):
        return f"{location}/{_DEFINITION}"
    if size_of(location) is not None:
        return location
    return find_other_format(location) or f"{location}/{_DEFINITION}"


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
