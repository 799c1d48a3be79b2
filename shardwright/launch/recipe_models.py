"""Filling in the config's `model.transforms` and `companions`.

A companion is a frozen model whose predictions the loss needs, such as a teacher.
"""

from collections.abc import Iterator
from dataclasses import replace

from shardwright.conf.model_keys import SpecTransform
from shardwright.conf.model_schema import Companion, ModelConfig
from shardwright.conf.schema import Config
from shardwright.convert.digest import weights_digest
from shardwright.convert.find import find_weights
from shardwright.data.tokenizer import Tokenizer, has_tokenizer
from shardwright.errors import UserError
from shardwright.models.checks import model_problems
from shardwright.models.spec import model_spec
from shardwright.registry import RECIPES, choice_problems, require_plugins


def with_recipe_models(config: Config, is_continued: bool) -> Config:
    """Fill in `model.transforms` and `companions`. A run stores both, so its checkpoints say what was trained.

    `is_continued` tells whether the run resumes or forks a checkpoint, whose last transform is then the run's own.
    """
    if choice_problems(config, RECIPES):  # The config's check reports them, together with all other problems.
        return config
    recipe = RECIPES.of(config)
    model = config.model
    if recipe.transforms_spec:
        # The model of `init_from` keeps its transforms, and the same one is not applied twice in a row.
        inherited = list(model.transforms or ())
        transform = SpecTransform(recipe=config.recipe, options=config.recipe_options)
        if inherited and (inherited[-1] == transform or (is_continued and inherited[-1].recipe == config.recipe)):
            inherited.pop()
        model = replace(model, transforms=[*inherited, transform])
    companions = [_companion(name, source, config) for name, source in recipe.companions().items()]
    return replace(config, model=model, companions=companions or None)


def _companion(name: str, source: str, config: Config) -> Companion:
    checkpoint = find_weights(source)
    require_plugins(checkpoint.config, checkpoint.path)
    model = replace(
        checkpoint.config.model.plainly_computed(),
        reset_attention_mask=config.model.reset_attention_mask,
        mtp_num_layers=0,
        mtp_loss_scaling_factor=ModelConfig.mtp_loss_scaling_factor,
    )
    digest = weights_digest(checkpoint.path)
    return Companion(name=name, source=source, path=str(checkpoint.path), digest=digest, model=model)


def companion_problems(config: Config) -> Iterator[str]:
    """Yield the reasons why a companion cannot run beside the trained model."""
    for companion in config.companions or ():
        model = companion.model
        # A dense companion has no experts, so it treats the expert-parallel ranks as data-parallel ranks.
        layout = config.parallel if model.has_experts else replace(config.parallel, expert=1)
        problems = list(model_problems(model, layout))
        if model_spec(model).retrieval_layers:
            problems.append("a retrieval model cannot be a companion; `convert --base` gives its transformer")
        if config.train.seq_length > (model.max_position_embeddings or config.train.seq_length):
            problems.append(f"train.seq_length must be at most its {model.max_position_embeddings} learned positions")
        for problem in problems:
            yield f"for the recipe's {companion.name} ({companion.path}), {problem}"


def check_companion_tokenizers(config: Config, tokenizer: Tokenizer) -> None:
    """Refuse a companion for which the run's token ids would stand for other text."""
    for companion in config.companions or ():
        name = companion.name
        path = companion.path
        if not has_tokenizer(path):
            raise UserError(f"the recipe's {name} has no tokenizer.json. Copy the model's into {path}.")
        if find_weights(path).load_tokenizer().digest != tokenizer.digest:
            raise UserError(f"the recipe's {name} has another tokenizer than the run. Set data.tokenizer={path}.")
        if companion.model.vocab_size != config.model.vocab_size:
            raise UserError(
                f"the recipe's {name} has logits for {companion.model.vocab_size} tokens, and the run's model for "
                f"{config.model.vocab_size}. Set model.vocab_size={companion.model.vocab_size}."
            )
