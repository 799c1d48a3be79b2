"""Filling in the config's `model.transforms`, `companions` and `base`.

A companion is a frozen model whose predictions the loss needs, such as a teacher. The base is the frozen model that
LoRA's adapters belong to. A run pins both to one checkpoint or revision, and to the digest of its weights.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace

from shardwright.conf.model_keys import SpecTransform
from shardwright.conf.model_schema import Companion, ModelConfig, PinnedWeights
from shardwright.conf.schema import Config
from shardwright.convert.digest import weights_digest
from shardwright.convert.find import find_weights
from shardwright.convert.pinned import find_again, find_base, pin
from shardwright.data.tokenizer import Tokenizer, has_any_tokenizer
from shardwright.errors import UserError
from shardwright.models.checks import model_problems, spec_problems
from shardwright.models.spec import model_spec
from shardwright.registry import RECIPES, choice_problems, require_plugins
from shardwright.store.url_path import path_of
from shardwright.stored.checkpoint import Checkpoint
from shardwright.training.start import run_folder


def with_recipe_models(config: Config, continued: Checkpoint | None) -> Config:
    """Fill in `model.transforms`, `companions` and `base`. A run stores them, so its checkpoints say what was trained.

    `continued` is the checkpoint that the run resumes or forks, whose last transform is then the run's own.
    """
    if choice_problems(config, RECIPES):  # The config's check reports them, together with all other problems.
        return config
    recipe = RECIPES.of(config)
    model = config.model
    if recipe.transforms_spec:
        # The model of `init_from` keeps its transforms, and the same one is not applied twice in a row.
        inherited = list(model.transforms or ())
        transform = SpecTransform(recipe=config.recipe, options=config.recipe_options)
        if inherited and (inherited[-1] == transform or (continued and inherited[-1].recipe == config.recipe)):
            inherited.pop()
        model = replace(model, transforms=[*inherited, transform])

    earlier = {companion.name: companion for companion in (continued and continued.config.companions) or ()}
    companions = []
    for name, source in recipe.companions(config).items():
        if source is not None or name in earlier:
            companions.append(_companion(name, source or earlier[name].source, earlier.get(name), config))
    if companions and not continued:
        model = replace(model, vocab_size=model.vocab_size or companions[0].model.vocab_size)
    config = replace(config, model=model, companions=companions or None)
    return replace(config, base=_base(config, continued))


def _companion(name: str, source: str, earlier: Companion | None, config: Config) -> Companion:
    """Open a companion. A run folder or a Hugging Face name keeps the meaning that it had `earlier` in the run."""
    pinned_path = find_again(earlier) if earlier and earlier.source == source else None
    try:
        checkpoint = find_weights(str(pinned_path or source), run_folder(config))
    except UserError as error:
        advice = " If it has moved, name its new place, and give the same run.name." if earlier else ""
        raise UserError(f"for the recipe's {name}, {error}{advice}") from None
    require_plugins(checkpoint.config, checkpoint.path)
    model = replace(
        checkpoint.config.model.plainly_computed(),
        reset_attention_mask=config.model.reset_attention_mask,
        mtp_num_layers=0,
        mtp_loss_scaling_factor=ModelConfig.mtp_loss_scaling_factor,
    )
    return Companion(name=name, model=model, **asdict(pin(source, checkpoint.path)))


def _base(config: Config, continued: Checkpoint | None) -> PinnedWeights | None:
    """Pin `init_from` if the model has adapters. A run that continues must have the base that it began with."""
    if continued and continued.config.base:
        earlier = continued.config.base
        # `init_from` may say where the base has moved to.
        new_source = None if config.init_from == earlier.source else config.init_from
        return pin(new_source or earlier.source, find_base(continued, new_source))
    if continued or not config.init_from or spec_problems(config.model) or not model_spec(config.model).has_adapters:
        return None
    return pin(config.init_from, find_weights(config.init_from, run_folder(config)).path)


def check_pinned_weights(config: Config) -> None:
    """Refuse weights that have changed since the config was resolved, which a queued or requeued job may find."""
    for pinned in config.pinned_weights:
        path = path_of(pinned.path)
        if not path.exists() or weights_digest(path) != pinned.digest:
            raise UserError(f"{path} no longer has the weights that this run was started with. Put them back.")


def companion_problems(config: Config) -> Iterator[str]:
    """Yield the reasons why a companion cannot run beside the trained model."""
    for companion, companion_config in zip(config.companions or (), config.companion_configs().values(), strict=True):
        model = companion_config.model
        # A dense companion has no experts, so it treats the expert-parallel ranks as data-parallel ranks.
        layout = config.parallel if model.has_experts else replace(config.parallel, expert=1)
        problems = list(model_problems(model, layout))
        if model_spec(model).retrieval_layers:
            problems.append("a retrieval model cannot be a companion; `convert --base` gives its transformer")
        if config.train.seq_length > (model.max_position_embeddings or config.train.seq_length):
            problems.append(f"train.seq_length must be at most its {model.max_position_embeddings} learned positions")
        for problem in problems:
            yield f"for the recipe's {companion.name} ({companion.path}), {problem}"


def companion_tokenizer(config: Config) -> Tokenizer | None:
    """Return the first companion's tokenizer, which a model that starts at random takes unless the user names one."""
    if config.data.tokenizer or not config.companions:
        return None
    return _tokenizer_of(config.companions[0])


def check_companion_tokenizers(config: Config, tokenizer: Tokenizer) -> None:
    """Refuse a companion for which the run's token ids would stand for other text."""
    for companion in config.companions or ():
        if _tokenizer_of(companion).digest != tokenizer.digest:
            raise UserError(
                f"the recipe's {companion.name} ({companion.path}) has another tokenizer than the run, so their logits "
                f"cannot be compared. Choose a {companion.name} with the run's tokenizer. A model that starts at "
                "random takes the right one if data.tokenizer is left out."
            )


def _tokenizer_of(companion: Companion) -> Tokenizer:
    if not has_any_tokenizer(companion.path):
        raise UserError(f"the recipe's {companion.name} has no tokenizer.json. Copy the model's into {companion.path}.")
    return find_weights(companion.path).load_tokenizer()
