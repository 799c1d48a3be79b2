"""What a stage validates on: all that the stages before it did, and never text that the run trains on."""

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

_TOLERATED_SHARE = 0.01  # of a validation source, since unrelated corpora have a few documents in common
_MOST_NAMES = 3


def with_earlier_validation(dataset: Dataset, config: Config, before: Config, earlier: Sequence[Source]) -> Dataset:
    """Go on with the `earlier` validation sources, which the run had under the config `before`."""
    holds_out_alike = all(
        getattr(config.data, key) == getattr(before.data, key) for key in ("val_path", "val_fraction", "val_tokens")
    )
    if config.data.val_path or not holds_out_alike or not cuts_alike(before, config):
        return dataset
    validation = continued_validation(earlier, dataset.validation)
    dropped = [source for source in validation if not any(map(source.has_tokens_of, dataset.validation))]
    gone = [source for source in dropped if is_gone(source, config)]
    return replace(dataset, validation=validation, dropped=dropped, gone=gone)


def cuts_alike(before: Config, config: Config) -> bool:
    """Whether the same files are the same source under both. Packed examples are so only at one sequence length."""
    is_same_length = before.train.seq_length == config.train.seq_length
    return before.recipe == config.recipe and (RECIPES.of(config).reads_corpora or is_same_length)


def refuse_trained_validation(
    config: Config, dataset: Dataset, known: Sequence[Source], validated: Sequence[Source], say: Callable[[str], None]
) -> None:
    """The run has trained on the sources `known` and validated on those `validated`, so these two are not compared."""
    sources = dataset.readable_validation
    new = [source for source in sources if not any(map(source.has_tokens_of, validated))]
    old = [source for source in sources if source not in new]
    added = [source for source in dataset.training if not any(map(source.has_tokens_of, known))]
    _refuse_known_corpora(new, known)
    if not is_first_rank():  # the search reads much text, and one rank's refusal ends them all
        return
    recipe = RECIPES.of(config)
    large = [*too_large_to_search(new, [*known, *added]), *too_large_to_search(old, added)]
    if large and recipe.reads_corpora:
        names = ", ".join(list(dict.fromkeys(source.name for source in large))[:_MOST_NAMES])
        say(f"Note    large sources, such as {names}, have not been searched for the other sources' validation text")
    for leak in [*recipe.leaks(new, [*known, *added]), *recipe.leaks(old, added)]:
        if leak.share <= _TOLERATED_SHARE:
            continue
        remedy = (
            "Take that text out of one of the two."
            if config.data.val_path
            else "Let no two sources share text: give a part that is also used alone as a source of its own from the "
            "start, and keep data.val_fraction and data.val_tokens. Or name other text with data.val_path."
        )
        trains = "will have" if leak.training in added else "has had"
        raise UserError(
            f"{leak.share:.0%} of the validation text of {leak.validation.name} is text that this run {trains} for "
            f"training, in {leak.training.name}. {remedy}"
        )


def _refuse_known_corpora(validation: Sequence[Source], known: Sequence[Source]) -> None:
    """These checks read no corpus, so they hold at any size."""
    for source in validation:
        if any(map(source.overlaps, known)):
            raise UserError(
                f"validation would be on tokens of {source.name} that this run has had for training. Keep its "
                "data.val_fraction and data.val_tokens, or name other text with data.val_path."
            )
    familiar = {source.identity for source in known}
    for source in validation:
        if source.identity not in familiar and (old := next(filter(source.is_remade_of, known), None)):
            raise UserError(
                f"{source.name} has text that this run has trained on as {old.name}, with other files or in another "
                "order, so validation would be on training text. Give the old files as they were, and the new ones "
                "as another source of data.path. Or name other text with data.val_path."
            )
