"""A tokenizer in GGUF's terms. llama.cpp has its ways of splitting text built in, and knows them by name."""

import json

import gguf

from shardwright.convert.extras import chat_templates, stop_ids
from shardwright.convert.splitters import BYTE_TOKENS, sentencepiece_adds_space, splitter_of
from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError
from shardwright.stored.extras import Extras

MOST_STOP_TOKENS = 3  # the ends of a text, of a turn and of a message


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, extras: Extras, rows: int) -> None:
    """`rows` is the size of the embedding, each of whose rows needs a token."""
    backend = tokenizer.decoder()
    definition = json.loads(backend.to_str())  # in the library's present spelling
    splitter, adds_space = splitter_of(tokenizer), sentencepiece_adds_space(definition)
    if splitter is None and adds_space is None:
        raise UserError(
            "--to gguf takes a SentencePiece BPE as in Llama 2, or a byte-level BPE that splits text as that of GPT-2, "
            "SmolLM, Llama 3 or Qwen2 does, and this model's tokenizer is another. Export --to hf, and give that to "
            "llama.cpp's own converter."
        )
    if len(tokenizer.start_ids) > 1 or tokenizer.appended_ids not in ([], [tokenizer.end_id]):
        raise UserError(
            "llama.cpp adds at most one start token and the end token to a prompt, and this tokenizer adds "
            f"{tokenizer.start_ids} before it and {tokenizer.appended_ids} after. Change its post_processor."
        )
    tokens, model = [backend.id_to_token(number) for number in range(rows)], definition["model"]
    kinds = [gguf.TokenType.UNUSED if token is None else gguf.TokenType.NORMAL for token in tokens]
    for added in definition["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2" if splitter else "llama")
    writer.add_tokenizer_pre(splitter or "default")
    if splitter:
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    else:  # which merges the pair that makes the token of the highest score
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(model["merges"])])}
        writer.add_token_scores([-float(ranks.get(token or "", len(model["merges"]))) for token in tokens])
        writer.add_add_space_prefix(bool(adds_space))
        for byte in BYTE_TOKENS:
            kinds[model["vocab"][byte]] = gguf.TokenType.BYTE
    writer.add_token_list([f"[PAD{number}]" if token is None else token for number, token in enumerate(tokens)])
    writer.add_token_types(kinds)
    writer.add_bos_token_id([*tokenizer.start_ids, tokenizer.end_id][0])
    stops = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    named = {key: backend.token_to_id(extras.tokenizer.get(key, "")) for key in ("pad_token", "unk_token")}
    padding = (extras.ids | extras.generation).get("pad_token_id") if named["pad_token"] is None else named["pad_token"]
    others = (writer.add_pad_token_id, padding), (writer.add_unk_token_id, named["unk_token"])
    for add, token in (*zip(stops, stop_ids(extras, tokenizer), strict=False), *others):
        if isinstance(token, int) and 0 <= token < rows:
            add(token)
    if templates := chat_templates(extras):
        writer.add_chat_template(templates)
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    writer.add_add_eos_token(bool(tokenizer.appended_ids))
