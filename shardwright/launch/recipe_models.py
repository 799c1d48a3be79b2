"""Writing into a config the models that its recipe makes: the transformed one, and the frozen companions."""

from collections.abc import Iterator
from dataclasses import replace

from shardwright.conf.model_keys import SpecTransform
from shardwright.conf.model_schema import Companion, ModelConfig
from shardwright.conf.schema import Config
from shardwright.convert.find import find_weights
from shardwright.data.tokenizer import Tokenizer, has_tokenizer
from shardwright.errors import UserError
from shardwright.models.checks import model_problems
from shardwright.models.spec import model_spec
from shardwright.registry import RECIPES, choice_problems, require_plugins


def with_recipe_models(config: Config) -> Config:
    """Fill in `model.transforms` and `companions`. A run stores both, so its checkpoints say what was trained."""
    if choice_problems(config, RECIPES):  # The config's check reports them, together with all other problems.
        return config
    recipe = RECIPES.of(config)
    model = config.model
    if recipe.transforms_spec:
        # The model of `init_from` keeps the transforms of other recipes.
        inherited = [transform for transform in model.transforms or () if transform.recipe != config.recipe]
        transform = SpecTransform(recipe=config.recipe, options=config.recipe_options)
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
    return Companion(name=name, path=str(checkpoint.path), model=model)


def companion_problems(config: Config) -> Iterator[str]:
    """Yield the reasons why a companion cannot run beside the trained model."""
    for companion in config.companions or ():
        model = companion.model
        # A dense companion has no use for the expert ranks, which are data ranks to it.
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
