"""Choosing what a stage validates on: all that the stages before it did, and never text that the run trains on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shardwright.conf.schema import Config
from shardwright.data.dataset import Source
from shardwright.data.leaks import too_large_to_search
from shardwright.data.resolve import Dataset, continued_validation
from shardwright.errors import UserError
from shardwright.launch.environment import is_first_rank
from shardwright.registry import RECIPES
from shardwright.training.validation_sources import is_gone

# This share of a validation source may be training text, since unrelated corpora have a few documents in common.
_TOLERATED_SHARE = 0.01
_MAX_LISTED_NAMES = 3


def not_among(sources: Sequence[Source], others: Sequence[Source]) -> list[Source]:
    """Return the `sources` that do not have the tokens of any of the `others`."""
    return [source for source in sources if not any(map(source.has_tokens_of, others))]


def with_earlier_validation(
    dataset: Dataset, config: Config, earlier_config: Config, earlier_sources: Sequence[Source]
) -> Dataset:
    """Add the validation sources that the run had under `earlier_config`, unless it holds out text differently now."""
    holds_out_alike = all(
        getattr(config.data, key) == getattr(earlier_config.data, key)
        for key in ("val_path", "val_fraction", "val_tokens")
    )
    if config.data.val_path or not holds_out_alike or not makes_same_sources(earlier_config, config):
        return dataset
    validation = continued_validation(earlier_sources, dataset.validation)
    dropped = not_among(validation, dataset.validation)
    gone = [source for source in dropped if is_gone(source, config)]
    return replace(dataset, validation=validation, dropped=dropped, gone=gone)


def makes_same_sources(earlier_config: Config, config: Config) -> bool:
    """Tell whether two configs make the same source of the same files. Packing depends on the sequence length."""
    is_same_length = earlier_config.train.seq_length == config.train.seq_length
    return earlier_config.recipe == config.recipe and (RECIPES.of(config).reads_corpora or is_same_length)


def refuse_trained_validation(
    config: Config,
    dataset: Dataset,
    trained_on: Sequence[Source],
    validated_on: Sequence[Source],
    say: Callable[[str], None],
) -> None:
    """Refuse validation text that the run has trained on or will train on.

    The run has already used the sources `trained_on` and `validated_on` together, so those are not compared again.
    """
    new_validation = not_among(dataset.readable_validation, validated_on)
    old_validation = [source for source in dataset.readable_validation if source not in new_validation]
    new_training = not_among(dataset.training, trained_on)
    all_training = [*trained_on, *new_training]
    _refuse_known_corpora(new_validation, trained_on)
    if not is_first_rank():  # The search reads much text, and one rank's refusal ends them all.
        return

    recipe = RECIPES.of(config)
    unsearched = [
        *too_large_to_search(new_validation, all_training),
        *too_large_to_search(old_validation, new_training),
    ]
    if unsearched and recipe.reads_corpora:
        distinct_names = list(dict.fromkeys(source.name for source in unsearched))
        names = ", ".join(distinct_names[:_MAX_LISTED_NAMES])
        say(f"Note    large sources, such as {names}, have not been searched for the other sources' validation text")
    for leak in [*recipe.leaks(new_validation, all_training), *recipe.leaks(old_validation, new_training)]:
        if leak.share <= _TOLERATED_SHARE:
            continue
        remedy = (
            "Take that text out of one of the two."
            if config.data.val_path
            else "Let no two sources share text: give a part that is also used alone as a source of its own from the "
            "start, and keep data.val_fraction and data.val_tokens. Or name other text with data.val_path."
        )
        tense = "will have" if leak.training in new_training else "has had"
        raise UserError(
            f"{leak.share:.0%} of the validation text of {leak.validation.name} is text that this run {tense} for "
            f"training, in {leak.training.name}. {remedy}"
        )


def _refuse_known_corpora(validation: Sequence[Source], trained_on: Sequence[Source]) -> None:
    """Refuse the leaks that the sources' descriptions show. This reads no corpus, so it works at any size."""
    for source in validation:
        if any(map(source.overlaps, trained_on)):
            raise UserError(
                f"validation would be on tokens of {source.name} that this run has had for training. Keep its "
                "data.val_fraction and data.val_tokens, or name other text with data.val_path."
            )
    trained_identities = {source.identity for source in trained_on}
    for source in validation:
        if source.identity in trained_identities:
            continue
        original = next(filter(source.is_remade_of, trained_on), None)
        if original:
            raise UserError(
                f"{source.name} has text that this run has trained on as {original.name}, with other files or in "
                "another order, so validation would be on training text. Give the old files as they were, and the new "
                "ones as another source of data.path. Or name other text with data.val_path."
            )
