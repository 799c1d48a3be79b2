"""The rules that join several keys of a run. Each broken rule names the nearest sizes that work."""

import math
from collections.abc import Iterator

import shardwright.plugins  # noqa: F401
from shardwright.conf.advice import nearest_divisors, nearest_multiples, spell, without_effect
from shardwright.conf.launch_checks import launch_problems
from shardwright.conf.model_schema import PRECISIONS
from shardwright.conf.parse import number_range
from shardwright.conf.schema import Config, DataConfig, OptimConfig, as_list
from shardwright.conf.stages import describe_stage, expand_stages
from shardwright.errors import UserError, refuse
from shardwright.launch.recipe_models import companion_problems
from shardwright.models.checks import model_problems, spec_problems
from shardwright.models.spec import model_spec
from shardwright.registry import ARCHITECTURES, OPTIMIZERS, RECIPES, choice_problems

_HEADING = "the config is not valid"
_FP8_MULTIPLE = 16  # A GPU's fp8 matmul needs each side of a matrix to be a multiple of this.


def check(config: Config) -> None:
    """Raise a `UserError` that lists every broken rule."""
    check_choices(config)
    problems = [
        *model_problems(config.model, config.parallel),
        *companion_problems(config),
        *RECIPES.of(config).problems(config),
        *ARCHITECTURES.of(config.model).run_problems(config),
        *_factory_problems(config),
        *_layout_problems(config),
        *_batch_problems(config),
        *_run_problems(config),
        *_optim_problems(config.optim),
        *_fp8_problems(config),
        *_data_problems(config.data),
        *launch_problems(config),
    ]
    refuse(_HEADING, problems)


def check_stages(config: Config) -> None:
    """Check the config of each stage."""
    first_stage, *later_stages = expand_stages(config)
    check(first_stage)
    for number, staged in enumerate(later_stages, 1):
        assert staged.stages
        stage = staged.stages[number]
        try:
            check(staged)
            refuse(_HEADING, list(_optim_problems(OptimConfig(**stage.get("optim", {})))))
        except UserError as error:
            refuse(f"{describe_stage(stage, number)} is not valid", error.problems)


def check_choices(config: Config) -> None:
    """Refuse a config that names a part which is not registered, or gives it wrong options."""
    problems = spec_problems(config.model) + choice_problems(config, RECIPES)
    refuse(_HEADING, problems + choice_problems(config.optim, OPTIMIZERS))


def _factory_problems(config: Config) -> Iterator[str]:
    """Refuse the keys that `get_decoder_model` takes, and that a run cannot use."""
    model = config.model
    train = config.train
    if model.decoder_attn_mask_type == "padding":
        yield "model.decoder_attn_mask_type=padding shows each token the next, which it is to predict; use causal"
    if "decoder" in model.layer_types:
        yield "model.layer_type=decoder attends to a context, and next-token training has none; use encoder"
    yield from without_effect(model, "model.megatron_legacy", "a run, which loads no state dict")
    if model.precision is not None and PRECISIONS[model.precision] != train.precision:
        yield f"a run takes model.precision from train.precision; set train.precision={PRECISIONS[model.precision]}"
    if model.sequence_parallel not in (None, config.parallel.sequence):
        yield "a run takes model.sequence_parallel from parallel.sequence; set that, and leave this one null"
    if train.kernels != "apex":
        yield from without_effect(model, "model.persist_layer_norm", f"train.kernels={train.kernels}")
    if (
        model.activations_checkpoint_granularity == "pointwise"
        and train.compile is False
        and config.run.device != "cpu"
    ):
        yield "model.activations_checkpoint_granularity=pointwise is the compiler's work; leave train.compile=false out"
    if train.kernels != "torch" and model.onnx_safe:
        yield "model.onnx_safe allows plain operators only; set train.kernels=torch"


def _layout_problems(config: Config) -> Iterator[str]:
    parallel = config.parallel
    seq_length = config.train.seq_length
    if parallel.tensor == 1:
        yield from without_effect(parallel, "parallel.sequence", "parallel.tensor=1")
    if parallel.pipeline == 1:
        yield from without_effect(parallel, "parallel.virtual_pipeline", "parallel.pipeline=1")
    if parallel.data and parallel.data % parallel.expert:
        yield (
            f"parallel.data={parallel.data} must be a multiple of parallel.expert={parallel.expert}; "
            f"{nearest_multiples(parallel.data, parallel.expert)}"
        )
    if parallel.shard != "full":
        yield from without_effect(parallel, "parallel.shard_size", f"parallel.shard={parallel.shard}")
    elif parallel.data and parallel.replicas() % parallel.shards():
        yield (
            f"parallel.shard_size={parallel.shard_size} must divide parallel.data={parallel.data} × parallel.context="
            f"{parallel.context}; {nearest_divisors(parallel.shards(), parallel.replicas())}"
        )
    splits = {"parallel.context": parallel.context}
    if parallel.sequence or config.model.has_experts:  # Tensor ranks share out an MoE layer's tokens.
        splits["parallel.tensor"] = parallel.tensor
    unit = math.prod(splits.values())
    if seq_length % unit:
        rule = " × ".join(f"{key}={size}" for key, size in splits.items() if size > 1)
        yield f"train.seq_length={seq_length} must be a multiple of {rule}; {nearest_multiples(seq_length, unit)}"


def _batch_problems(config: Config) -> Iterator[str]:
    parallel = config.parallel
    train = config.train
    name = "train.ramp_batch_size" if train.ramp_batch_size else "train.global_batch_size"
    batch = train.ramp_batch_size or train.global_batch_size
    if (train.ramp_batch_size is None) != (train.ramp_steps is None):
        yield "a ramp of the batch size needs both train.ramp_batch_size and train.ramp_steps"
    elif train.ramp_steps and (train.global_batch_size % batch or batch == train.global_batch_size):
        yield f"{name}={batch} must be below train.global_batch_size={train.global_batch_size}, and divide it"
    elif train.ramp_steps and config.stages and train.ramp_steps > config.stages[0].get("steps", math.inf):
        yield f"train.ramp_steps={train.ramp_steps} must end within the first stage"
    factors = {"train.micro_batch_size": config.train.micro_batch_size or 1, "parallel.data": parallel.data or 1}
    if parallel.virtual_pipeline > 1:
        factors["interleaved parallel.pipeline"] = parallel.pipeline
    unit = math.prod(factors.values())
    if batch % unit == 0:
        return
    fixes = [f"for {name}, {nearest_multiples(batch, unit)}"]
    for key in ("train.micro_batch_size", "parallel.data"):
        other_factors = unit // factors[key]
        if batch % other_factors == 0:
            fix = f"for {key}, {nearest_divisors(factors[key], batch // other_factors)}"
            if key == "train.micro_batch_size" and config.model.depends_on_micro_batch:
                fix += ", but changes this MoE's results and so starts another run"
            fixes.append(fix)
    rule = " × ".join(f"{key}={size}" for key, size in factors.items())
    yield f"{name}={batch} must be a multiple of {rule}; {'; '.join(fixes)}"


def _run_problems(config: Config) -> Iterator[str]:
    train = config.train
    positions = config.model.max_position_embeddings
    if positions is not None and train.seq_length > positions:
        yield f"train.seq_length={train.seq_length} must be at most model.max_position_embeddings={positions}"
    if train.stop_at is not None and train.stop_at > train.steps:
        yield f"train.stop_at={train.stop_at} must be at most train.steps={train.steps}"
    if late := [entry for entry in train.skip_steps or () if number_range(entry)[-1] > train.steps]:
        yield f"train.skip_steps={spell(late)} lies past train.steps={train.steps}"
    if train.profile is not None:
        profiled = number_range(train.profile)
        last = train.stop_at or train.steps
        if profiled[-1] > last:
            yield f"train.profile={train.profile} lies past the last step, which is {last}"
        elif all(map(train.skips, profiled)):
            yield f"train.profile={train.profile} names only steps that train.skip_steps passes over"
    if train.on_spike != "rollback":
        for key in ("train.spike_steps", "train.max_rollbacks"):
            yield from without_effect(train, key, f"train.on_spike={train.on_spike}")
    elif train.spike_steps > train.max_nonfinite_steps:
        yield "train.max_nonfinite_steps would end the run before a rollback; raise it to train.spike_steps"
    if train.deterministic and config.parallel.pipeline > 1 and config.model.has_learned_attention_bias:
        yield (
            f"train.deterministic cannot sum the gradient of a {config.model.position_embedding_type} position bias "
            "exactly across pipeline stages; set parallel.pipeline=1"
        )
    if config.optim.mup_base_width and config.model.share_embeddings_and_output_weights:
        yield "muP scales the output layer and not the embedding; set model.share_embeddings_and_output_weights=false"
    if config.eval.tasks and not ARCHITECTURES.of(config.model).supports_tasks:
        yield "eval.tasks needs model.arch=transformer, since a task has no neighbours to retrieve"
    if config.init_from and config.resume_from:
        yield "give init_from (weights only) or resume_from (the whole state), not both"


def _optim_problems(optim: OptimConfig) -> Iterator[str]:
    if optim.schedule != "wsd":
        yield from without_effect(optim, "optim.decay_fraction", f"optim.schedule={optim.schedule}")
        yield from without_effect(optim, "optim.decay_steps", f"optim.schedule={optim.schedule}")
    elif optim.decay_steps:
        yield from without_effect(optim, "optim.decay_fraction", "optim.decay_steps")
    if optim.weight_decay == 0:
        yield from without_effect(optim, "optim.decay_embeddings", "optim.weight_decay=0")
    if optim.schedule == "constant":
        yield from without_effect(optim, "optim.min_lr_ratio", "optim.schedule=constant")
    for group in optim.groups or ():
        entry = f"the entry of optim.groups for {group.pattern}"
        tunes = group.lr_scale is not None or group.weight_decay is not None
        if group.freeze and tunes:
            yield f"{entry} freezes its parameters, so its lr_scale and weight_decay have no effect; leave them out"
        elif group.freeze is None and not tunes:
            yield f"{entry} changes nothing; give it lr_scale, weight_decay or freeze"


def _fp8_problems(config: Config) -> Iterator[str]:
    if config.train.precision != "fp8":
        return
    if config.train.kernels == "apex":
        yield "train.precision=fp8 cannot use Apex's kernels; set train.kernels=torch"
    for name, size, ranks in dict.fromkeys(_matmul_sizes(config)):
        unit = _FP8_MULTIPLE * ranks
        if size % unit:
            share = f" on each of {ranks} ranks" if ranks > 1 else ""
            yield (
                f"train.precision=fp8 needs a multiple of {_FP8_MULTIPLE}{share} for {name}, which is {size}; "
                f"{nearest_multiples(size, unit)}"
            )


def _matmul_sizes(config: Config) -> Iterator[tuple[str, int, int]]:
    """Yield the name and the value of each size of the fp8 matmuls, with the number of ranks that split it."""
    layout = config.parallel
    yield "train.seq_length", config.train.seq_length, layout.context
    for model in (config.model, *(companion.model for companion in config.companions or ())):
        yield "model.hidden_size", model.hidden_size, 1
        for layer in model_spec(model).all_layers:
            widths = layer.mixer.split_widths(layer.model) | layer.feed_forward.split_sizes(layer.model)
            yield from ((name, width, layout.tensor) for name, width in widths.items())


def _data_problems(data: DataConfig) -> Iterator[str]:
    sources = len(as_list(data.path))
    if sources < 2:
        yield from without_effect(data, "data.weights", "a single source")
    elif data.weights and len(data.weights) != sources:
        yield f"data.weights has {len(data.weights)} entries for the {sources} of data.path; give one for each"
    if len(set(data.new_tokens)) < len(data.new_tokens):
        yield "data.add_tokens and data.add_special_tokens name a token twice; name it once"
    if data.val_path:
        yield from without_effect(data, "data.val_fraction", "data.val_path")
    elif data.val_fraction == 0:
        yield from without_effect(data, "data.val_tokens", "data.val_fraction=0")
