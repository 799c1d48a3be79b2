"""Writing a tokenizer into a GGUF file. llama.cpp has its pre-tokenizers built in, and knows them by name."""

import json
from typing import Any

import gguf

from shardwright.convert.extras import chat_templates, start_id, stop_ids
from shardwright.convert.pre_tokenizers import BYTE_TOKENS, pre_tokenizer_name, sentencepiece_adds_space
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.stored.extras import Extras

MAX_STOP_TOKENS = 3  # GGUF has one each for the end of a text, of a turn and of a message.


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, extras: Extras, embedding_rows: int) -> None:
    """Add the vocabulary, special tokens and chat templates. GGUF needs a token for every row of the embedding."""
    backend = tokenizer.decoder()
    definition = json.loads(backend.to_str())  # The library writes it in its current format, whatever it has read.
    pre_tokenizer = pre_tokenizer_name(tokenizer)
    adds_space = sentencepiece_adds_space(definition)
    if pre_tokenizer is None and adds_space is None:
        raise UserError(
            "--to gguf takes a SentencePiece BPE as in Llama 2, or a byte-level BPE that splits text as that of GPT-2, "
            "SmolLM, Llama 3, Qwen2 or Qwen3.5 does, and this model's tokenizer is another. Export --to hf, and give "
            "that to llama.cpp's own converter."
        )
    if len(tokenizer.start_ids) > 1 or tokenizer.appended_ids not in ([], [tokenizer.end_id]):
        raise UserError(
            "llama.cpp adds at most one start token and the end token to a prompt, and this tokenizer adds "
            f"{tokenizer.start_ids} before it and {tokenizer.appended_ids} after. Change its post_processor."
        )
    tokens = [backend.id_to_token(token_id) for token_id in range(embedding_rows)]
    merges = definition["model"]["merges"]
    if pre_tokenizer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_sentencepiece_scores(tokens, merges))
        writer.add_add_space_prefix(bool(adds_space))
    writer.add_token_list([f"[PAD{token_id}]" if token is None else token for token_id, token in enumerate(tokens)])
    writer.add_token_types(_token_types(tokens, definition, has_byte_tokens=not pre_tokenizer))
    _add_special_tokens(writer, tokenizer, extras, embedding_rows)
    if templates := chat_templates(extras):
        writer.add_chat_template(templates)
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    writer.add_add_eos_token(bool(tokenizer.appended_ids))


def _sentencepiece_scores(tokens: list[str | None], merges: list[list[str]]) -> list[float]:
    """Score tokens by the rank of their first merge. SentencePiece merges the pair whose result scores highest."""
    ranks: dict[str | None, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _token_types(tokens: list[str | None], definition: dict[str, Any], has_byte_tokens: bool) -> list[gguf.TokenType]:
    types = [gguf.TokenType.UNUSED if token is None else gguf.TokenType.NORMAL for token in tokens]
    for added in definition["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    if has_byte_tokens:
        for byte_token in BYTE_TOKENS:
            types[definition["model"]["vocab"][byte_token]] = gguf.TokenType.BYTE
    return types


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Tokenizer, extras: Extras, embedding_rows: int) -> None:
    """Add the ids of the start, stop, padding and unknown tokens, leaving out any that is absent or out of range."""
    backend = tokenizer.decoder()
    pad_id = backend.token_to_id(extras.tokenizer.get("pad_token", ""))
    if pad_id is None:
        pad_id = (extras.ids | extras.generation).get("pad_token_id")
    unknown_id = backend.token_to_id(extras.tokenizer.get("unk_token", ""))
    stop_adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    optional_ids = [
        *zip(stop_adders, stop_ids(extras, tokenizer), strict=False),
        (writer.add_pad_token_id, pad_id),
        (writer.add_unk_token_id, unknown_id),
    ]
    writer.add_bos_token_id(start_id(tokenizer))
    for add_id, token_id in optional_ids:
        if isinstance(token_id, int) and 0 <= token_id < embedding_rows:
            add_id(token_id)
