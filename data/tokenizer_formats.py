"""Converting a tiktoken, SentencePiece or `vocab.json` tokenizer to the text of a tokenizer.json, with transformers."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import tokenizers

from shardwright.data.storage import read_file, size_of
from shardwright.errors import UserError, missing_extra

_USUAL_NAMES = ("tokenizer.model", "spiece.model", "tiktoken.model", "vocab.json")
_SUFFIXES = (".model", ".tiktoken", "vocab.json")
# With these, transformers knows the model's own way to split text, and its special tokens.
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
_TIKTOKEN_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n")
_BYTES = 256
_PROBE = "a token"
_STRAY_SHARE = 2e-4  # A published vocabulary may have this share of tokens that its own split pattern never gives.


class ConvertedTokenizer(NamedTuple):
    definition: str  # This is the text of a tokenizer.json.
    end_token: str | None


def is_other_format(location: str) -> bool:
    return location.lower().endswith(_SUFFIXES)


def find_other_format(folder: str) -> str | None:
    """Return the file of a folder that holds a tokenizer in one of these formats, if there is one."""
    return next((f"{folder}/{name}" for name in _USUAL_NAMES if size_of(f"{folder}/{name}") is not None), None)


def convert_tokenizer(location: str, settings: Mapping[str, Any], end_token: str) -> ConvertedTokenizer:
    """Convert the file at `location`, beside which a tokenizer_config.json has these `settings`.

    A tiktoken file has no special tokens, so unless the settings list some it gets `end_token`.
    """
    content = read_file(location)
    kind = "SentencePiece"
    if location.lower().endswith(".json"):
        kind = "vocab.json"
    elif _TIKTOKEN_LINE.match(content):
        kind = "tiktoken"
    try:
        # transformers gets a folder of copies, so that it finds no code there, and so that a URL works too.
        with TemporaryDirectory(prefix="shardwright-") as scratch:
            if kind == "tiktoken":
                return _from_tiktoken(content, settings, end_token, Path(scratch))
            return _from_transformers(location, content, kind, Path(scratch))
    except ImportError:
        raise missing_extra(f"the {kind} tokenizer {location}", "transformers", "'.[transformers]'") from None
    except Exception as error:  # The libraries' errors share no base class.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"cannot read {location} as a {kind} tokenizer: {cause}.") from None


def _from_transformers(location: str, content: bytes, kind: str, scratch: Path) -> ConvertedTokenizer:
    """Convert a SentencePiece model, or a vocab.json with its merges."""
    import sentencepiece
    from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerFast

    folder, _, name = location.rpartition("/")
    for settings_file in _SETTINGS_FILES:
        if size_of(f"{folder}/{settings_file}") is not None:
            (scratch / settings_file).write_text(read_file(f"{folder}/{settings_file}").decode("utf-8-sig"), "utf-8")
    names_its_class = any(
        re.search(rb'"(tokenizer_class|model_type)"', file.read_bytes()) for file in scratch.iterdir()
    )

    plain_class: Any
    probe_ids = None
    if kind == "vocab.json":
        plain_class = GPT2Tokenizer
        merges = f"{folder}/{name[: -len('vocab.json')]}merges.txt"
        if size_of(merges) is None:
            raise ValueError(f"it needs {merges} beside it")
        (scratch / "vocab.json").write_text(content.decode("utf-8-sig"), "utf-8")
        (scratch / "merges.txt").write_text(
            "\n".join(re.split(r"\r?\n", read_file(merges).decode("utf-8-sig"))), "utf-8"
        )
    else:
        plain_class = PreTrainedTokenizerFast
        # This also refuses a damaged model, which transformers would take for tiktoken's.
        probe_ids = sentencepiece.SentencePieceProcessor(model_proto=content).encode(_PROBE)
        for usual_name in ("tokenizer.model", "spiece.model"):
            (scratch / usual_name).write_bytes(content)
    loaded = (AutoTokenizer if names_its_class else plain_class).from_pretrained(scratch, trust_remote_code=False)
    # A model's own class may number or split the pieces otherwise, on purpose.
    if probe_ids and not names_its_class and loaded.encode(_PROBE, add_special_tokens=False) != probe_ids:
        raise ValueError("transformers' conversion of it gives other ids. Upgrade transformers")
    return ConvertedTokenizer(loaded.backend_tokenizer.to_str(), loaded.eos_token)


def _from_tiktoken(content: bytes, settings: Mapping[str, Any], end_token: str, scratch: Path) -> ConvertedTokenizer:
    """Convert a tiktoken file, which has only the tokens. Its split pattern is Llama 3's, unless `pat_str` is set."""
    import tiktoken  # noqa: F401 (transformers would report its absence as a bad value)
    from transformers.convert_slow_tokenizer import TikTokenConverter

    (scratch / "tiktoken.model").write_bytes(content)
    pattern = {"pattern": settings["pat_str"]} if "pat_str" in settings else {}
    backend = TikTokenConverter(str(scratch / "tiktoken.model"), **pattern).converted()
    if sum(len(token) == 1 for token in backend.get_vocab()) < _BYTES:
        raise ValueError("it lacks a token for some of the 256 bytes, so text would be lost. Copy it again")
    _refuse_wrong_pattern(backend)

    listed = {int(number): token["content"] for number, token in settings.get("added_tokens_decoder", {}).items()}
    special_ids = range(backend.get_vocab_size(), max(listed, default=0) + 1)
    backend.add_special_tokens([listed.get(number, f"<|reserved_{number}|>") for number in special_ids] or [end_token])
    return ConvertedTokenizer(backend.to_str(), None)


def _refuse_wrong_pattern(backend: tokenizers.Tokenizer) -> None:
    """Refuse a split pattern that cuts up words or numbers which the vocabulary has as one token."""
    texts = backend.decode_batch([[token_id] for token_id in range(backend.get_vocab_size())])
    words = [text for text in texts if "\N{REPLACEMENT CHARACTER}" not in text and any(map(str.isalnum, text))]
    strays = [word for word in words if len(backend.pre_tokenizer.pre_tokenize_str(word)) > 1]
    if len(strays) > _STRAY_SHARE * len(texts):
        raise ValueError(
            f"it was made with another split pattern, since {len(strays):,} of its tokens, such as "
            f"{json.dumps(strays[0])}, could never occur. Give its regular expression as pat_str in a "
            "tokenizer_config.json beside it"
        )
