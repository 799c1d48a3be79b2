"""The tokenizer that a run takes from a checkpoint, and the tokens that `data.add_tokens` adds to it."""

from dataclasses import replace
from typing import NamedTuple

from shardwright.conf.schema import Config, as_list
from shardwright.convert.find import is_foreign
from shardwright.data.storage import absolute
from shardwright.data.tokenizer import Tokenizer, has_any_tokenizer, load_tokenizer
from shardwright.errors import UserError
from shardwright.registry import RECIPES, choice_problems
from shardwright.stored.checkpoint import Checkpoint

_KEYS = "data.add_tokens and data.add_special_tokens"


class InheritedTokenizer(NamedTuple):
    tokenizer: Tokenizer | None  # This is None if the checkpoint has none, so that `data.tokenizer` decides.
    new_ids: range  # The checkpoint has no weights for these tokens.


def inherited_tokenizer(checkpoint: Checkpoint, config: Config, is_continued: bool) -> InheritedTokenizer:
    """Return the checkpoint's tokenizer, with the added tokens. A run that continues has added them before."""
    tokenizer = _stored_tokenizer(checkpoint, config)
    data = config.data
    if not data.new_tokens:
        return InheritedTokenizer(tokenizer, range(0))
    tokenizer = tokenizer or load_tokenizer(data.tokenizer or "")
    missing = tokenizer.missing(data.new_tokens)
    if is_continued and missing:
        raise UserError(
            f"{checkpoint.path} has no token {missing[0]!r}, and a run cannot gain tokens once it has begun. Start a "
            f"new run with init_from={checkpoint.path} run.name=NAME."
        )
    if not is_continued and (present := [token for token in data.new_tokens if token not in missing]):
        raise UserError(f"the tokenizer of {checkpoint.path} has the token {present[0]!r} already. Leave it out.")
    grown = _with_new_tokens(tokenizer, config)
    return InheritedTokenizer(grown, range(tokenizer.vocab_size, grown.vocab_size))


def _with_new_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    return tokenizer.with_tokens(as_list(config.data.add_tokens), as_list(config.data.add_special_tokens))


def _stored_tokenizer(checkpoint: Checkpoint, config: Config) -> Tokenizer | None:
    """Return the checkpoint's tokenizer, which `data.tokenizer` must agree with, or None if it comes without one."""
    name = config.data.tokenizer
    if is_foreign(checkpoint.path) and not has_any_tokenizer(str(checkpoint.path)):
        if name is None:
            raise UserError(f"{config.init_from} has no tokenizer.json. Name the model's with data.tokenizer=.")
        return None
    tokenizer = checkpoint.load_tokenizer()
    # A Hugging Face name keeps the meaning that it had for the checkpoint, whatever has changed there since.
    if name and not (name == checkpoint.config.data.tokenizer and absolute(name) != name):
        named = _with_new_tokens(load_tokenizer(name), config)  # Either may have the run's new tokens already.
        if named.digest != _with_new_tokens(tokenizer, config).digest:
            raise UserError(f"data.tokenizer is not the tokenizer of {checkpoint.path}. Set data.tokenizer=null.")
    return tokenizer


def with_grown_vocabulary(config: Config, checkpoint: Checkpoint | None, is_continued: bool) -> Config:
    """Raise `model.vocab_size` to make room for the added tokens, unless the embedding has spare rows for them."""
    if not config.data.new_tokens:
        return config
    if checkpoint is None:
        raise UserError(f"{_KEYS} add to the tokenizer of a trained model. Name that model with init_from=.")
    recipe = None if choice_problems(config, RECIPES) else RECIPES.of(config)
    if recipe and recipe.reshapes:
        raise UserError(f"recipe={config.recipe} keeps the model's vocabulary. Use {_KEYS} in a later run.")
    trains_all = not recipe or recipe.trains_all
    if config.model.freeze_embedding or not trains_all:
        cause = "model.freeze_embedding" if trains_all else f"recipe={config.recipe}"
        raise UserError(f"{cause} freezes weights, so the tokens of {_KEYS} would not be learned. Leave them out.")
    tokenizer, _ = inherited_tokenizer(checkpoint, config, is_continued)
    assert tokenizer
    vocab_size = max(config.model.vocab_size or checkpoint.config.model.vocab_size or 0, tokenizer.vocab_size)
    return replace(config, model=replace(config.model, vocab_size=vocab_size))
