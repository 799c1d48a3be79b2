"""Rules that join several keys. Each broken rule names the nearest sizes that work."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shardwright.conf.schema import Config, DataConfig, ModelConfig, as_list, step_range
from shardwright.errors import refuse


def check(config: Config) -> None:
    """Raise a `UserError` that lists every broken rule."""
    parallel = config.parallel
    problems = [
        *model_problems(config.model, parallel.tensor, parallel.pipeline, parallel.virtual_pipeline),
        *_layout_problems(config),
        *_batch_problems(config),
        *_run_problems(config),
        *_data_problems(config.data),
    ]
    refuse("the config is not valid", problems)


def model_problems(model: ModelConfig, tensor: int, pipeline: int, virtual: int) -> Iterator[str]:
    """What keeps `model` from being built on these parallel sizes."""
    heads, groups, layers = model.num_attention_heads, model.query_groups, model.num_layers
    if model.arch == "retro":
        yield "model.arch=retro is not in this release; use transformer"
    if model.kv_channels is None and model.hidden_size % heads:
        yield (
            f"model.num_attention_heads={heads} must divide model.hidden_size={model.hidden_size}, unless "
            f"model.kv_channels is set; {_nearest(heads, partial(_divides, model.hidden_size))}"
        )
    elif model.position_embedding_type == "rope" and model.head_size % 2:
        yield f"rotary positions need an even head size, not {model.head_size}; set an even model.kv_channels"
    if heads % groups:
        yield (
            f"model.num_query_groups={groups} must divide model.num_attention_heads={heads}; "
            f"{_nearest(groups, partial(_divides, heads))}"
        )

    split = {"num_attention_heads": heads, "ffn_hidden_size": model.ffn_hidden_size}
    if model.num_query_groups:
        split["num_query_groups"] = groups
    if uneven := [f"model.{key}={size}" for key, size in split.items() if size % tensor]:
        yield (
            f"parallel.tensor={tensor} must divide {' and '.join(uneven)}; "
            f"{_nearest(tensor, lambda n: all(size % n == 0 for size in split.values()))}"
        )
    if pipeline > layers:
        yield f"parallel.pipeline={pipeline} leaves a stage without a layer; use at most {layers}"
    elif virtual > 1 and layers % (pipeline * virtual):
        yield (
            f"parallel.pipeline={pipeline} × parallel.virtual_pipeline={virtual} must divide "
            f"model.num_layers={layers}; for virtual_pipeline, "
            f"{_nearest(virtual, lambda n: n == 1 or layers % (pipeline * n) == 0)}"
        )

    if model.activation != "gelu":
        yield from _idle(model, "model.openai_gelu", f"model.activation={model.activation}")
    positions = f"model.position_embedding_type={model.position_embedding_type}"
    if model.position_embedding_type != "rope":
        yield from _idle(model, "model.rotary_base", positions)
    if model.position_embedding_type != "learned_absolute":
        yield from _idle(model, "model.max_position_embeddings", positions)


def _layout_problems(config: Config) -> Iterator[str]:
    parallel, seq_length = config.parallel, config.train.seq_length
    if parallel.context > 1:
        yield "parallel.context above 1 is not in this release; use parallel.tensor with parallel.sequence"
    if parallel.expert > 1:
        yield "parallel.expert above 1 needs a mixture of experts, which is not in this release"
    if parallel.tensor == 1:
        yield from _idle(parallel, "parallel.sequence", "parallel.tensor=1")
    elif parallel.sequence and seq_length % parallel.tensor:
        yield (
            f"with parallel.sequence, train.seq_length={seq_length} must be a multiple of "
            f"parallel.tensor={parallel.tensor}; {_nearest_multiples(seq_length, parallel.tensor)}"
        )
    if parallel.pipeline == 1:
        yield from _idle(parallel, "parallel.virtual_pipeline", "parallel.pipeline=1")


def _batch_problems(config: Config) -> Iterator[str]:
    parallel, batch = config.parallel, config.train.global_batch_size
    factors = {"train.micro_batch_size": config.train.micro_batch_size or 1, "parallel.data": parallel.data or 1}
    if parallel.virtual_pipeline > 1:
        factors["interleaved parallel.pipeline"] = parallel.pipeline
    unit = math.prod(factors.values())
    if batch % unit == 0:
        return
    fixes = [f"for train.global_batch_size, {_nearest_multiples(batch, unit)}"]
    for key in ("train.micro_batch_size", "parallel.data"):
        if batch % (others := unit // factors[key]) == 0:
            fixes.append(f"for {key}, {_nearest(factors[key], partial(_divides, batch // others))}")
    rule = " × ".join(f"{key}={size}" for key, size in factors.items())
    yield f"train.global_batch_size={batch} must be a multiple of {rule}; {'; '.join(fixes)}"


def _divides(total: int, size: int) -> bool:
    return total % size == 0


def _run_problems(config: Config) -> Iterator[str]:
    train, positions = config.train, config.model.max_position_embeddings
    if positions is not None and train.seq_length > positions:
        yield f"train.seq_length={train.seq_length} must be at most model.max_position_embeddings={positions}"
    if train.stop_at is not None and train.stop_at > train.steps:
        yield f"train.stop_at={train.stop_at} must be at most train.steps={train.steps}"
    if late := [entry for entry in train.skip_steps or () if step_range(entry)[-1] > train.steps]:
        yield f"train.skip_steps={spell(late)} lies past train.steps={train.steps}"
    if config.init_from and config.resume_from:
        yield "give init_from (weights only) or resume_from (the whole state), not both"
    schedule = config.optim.schedule
    if schedule != "wsd":
        yield from _idle(config.optim, "optim.decay_fraction", f"optim.schedule={schedule}")
    if schedule == "constant":
        yield from _idle(config.optim, "optim.min_lr_ratio", "optim.schedule=constant")


def _data_problems(data: DataConfig) -> Iterator[str]:
    sources = len(as_list(data.path))
    if sources < 2:
        yield from _idle(data, "data.weights", "a single source")
    elif data.weights and len(data.weights) != sources:
        yield f"data.weights has {len(data.weights)} entries for the {sources} of data.path; give one for each"
    if data.val_path:
        yield from _idle(data, "data.val_fraction", "data.val_path")
    elif data.val_fraction == 0:
        yield from _idle(data, "data.val_tokens", "data.val_fraction=0")


def _idle(section: Any, key: str, cause: str) -> Iterator[str]:
    """Refuse a value that `cause` leaves without effect, so that no option is silently ignored."""
    name = key.rpartition(".")[2]
    default = getattr(type(section), name)
    if getattr(section, name) != default:
        yield f"{key} has no effect with {cause}; set {key}={spell(default)}"


def spell(value: Any) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _nearest(size: int, works: Callable[[int], bool]) -> str:
    below = next((n for n in range(size - 1, 0, -1) if works(n)), 0)
    above = next((n for n in range(size + 1, 4 * size) if works(n)), 0)
    return _suggest(below, above)


def _nearest_multiples(size: int, unit: int) -> str:
    return _suggest(size // unit * unit, (size // unit + 1) * unit)


def _suggest(below: int, above: int) -> str:
    return f"{' or '.join(str(size) for size in (below, above) if size)} would work"
