"""Training a new tokenizer: a byte-level BPE with tokens for chat."""

from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from shardwright.data.tokenizer import END_OF_TEXT, Tokenizer
from shardwright.errors import UserError

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
DESIGN = "chat and reserved tokens, single digits"  # A cache key has this, so change it with what is trained.
_BYTES = 256
SMALLEST_VOCABULARY = _BYTES + 1  # There is a token for every byte, and one for the end of a document.
_TOKENS_PER_RESERVED = 256
_MOST_RESERVED = 64


def special_tokens(vocab_size: int) -> list[str]:
    """List the special tokens of a vocabulary, which get the first ids. A tiny one has as many as there is room for."""
    reserved = [f"<|reserved_{number}|>" for number in range(min(vocab_size // _TOKENS_PER_RESERVED, _MOST_RESERVED))]
    return [END_OF_TEXT, TURN_START, TURN_END, *reserved][: vocab_size - _BYTES]


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train a BPE that splits text as SmolLM's does, which every runtime knows: into single digits, and then words."""
    if vocab_size < SMALLEST_VOCABULARY:
        raise UserError(f"a byte-level vocabulary needs at least {SMALLEST_VOCABULARY} tokens, not {vocab_size}.")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=special_tokens(vocab_size),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer.parse(backend.to_str(), END_OF_TEXT, "that was trained")
