"""What `shardwright plan` does: list the layouts that fit, or say what to change so that one does."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from shardwright.conf.advice import spell
from shardwright.conf.schema import Config, DataConfig, with_sizes
from shardwright.conf.stages import longest_sequence
from shardwright.data.resolve import DEFAULT_VOCAB_SIZE
from shardwright.data.tokenizer import load_tokenizer
from shardwright.devices import check_precision
from shardwright.errors import UserError, refuse
from shardwright.launch.checks import check_choices
from shardwright.launch.inherit import resolve_models
from shardwright.launch.length import with_counted_length
from shardwright.launch.machine import fit_to_machine
from shardwright.models.spec import model_spec
from shardwright.optim.groups import check_groups
from shardwright.plan.cluster import GIB, Cluster
from shardwright.plan.printing import detail_lines, heading_lines, spelled, table_lines
from shardwright.plan.search import (
    SEARCHED,
    Plan,
    Search,
    estimate,
    fixed_keys,
    value_of,
    with_smallest_stage_micro_batches,
)
from shardwright.plan.trace import Traces

_LARGE_VOCABULARY = 131_072


def plan(config: Config, given: Collection[str], cluster: Cluster, top: int) -> None:
    """Print the `top` layouts. `given` has the keys that the command line set. It is a `UserError` if none fits."""
    config = completed(with_counted_length(resolve_models(config, given), print), cluster)
    fixed = fixed_keys(config, given)
    traces = Traces(cluster.device.capability)
    has_frozen_layers = any(name.startswith("decoder") for name in traces.frozen(config))
    if has_frozen_layers and not model_spec(config.model).has_adapters:
        print("Note: some layers are frozen. They need fewer activations and less time than these estimates say.")
    search = Search(config, fixed, cluster, traces)
    plans = sorted(search.plans(), key=lambda plan: plan.cost(cluster))
    if not plans:
        raise UserError(_why_none_is_valid(config, fixed, search))
    print(*heading_lines(plans[0].config, fixed, cluster), "", sep="\n")

    fitting = [plan for plan in plans if plan.fits(cluster)]
    shown = fitting[:top] or [min(plans, key=lambda plan: plan.memory.total)]
    rows = {str(number): plan for number, plan in enumerate(shown, 1)}
    with suppress(UserError):  # The config's own layout may be for another number of GPUs.
        rows["yours"] = estimate(fit_to_machine(config, cluster.gpus, cluster.gpus), cluster, traces)
    if fitting:
        print(f"{len(fitting)} of {len(plans)} valid ways to split the GPUs fit. The best, by time and free memory:\n")
    else:
        print(f"None of {len(plans)} valid ways to split the GPUs fits. Estimates for the closest:\n")
    print(*table_lines(rows, cluster), "", *detail_lines(shown[0]), sep="\n", flush=True)
    if not fitting:
        need = f"nothing fits: the closest needs {shown[0].memory.total / GIB:,.1f} GiB of {cluster.room / GIB:,.1f}"
        refuse(f"{need}. Change one of these", list(_remedies(config, fixed, cluster, traces, shown[0])))

    print("\nAdd to your command:")
    for number, planned in enumerate(shown, 1):
        print(f"{number:>3}  {' '.join(overrides(search.config, planned.config)) or '(nothing)'}")


def overrides(config: Config, planned: Config) -> list[str]:
    """Return the command-line overrides that turn `config` into `planned`.

    `parallel.data` is left to fill the GPUs, unless the config has a value of its own.
    """
    keys = [key for key in SEARCHED if key != "parallel.data" or config.parallel.data]
    return [f"{key}={spell(value_of(planned, key))}" for key in keys if value_of(planned, key) != value_of(config, key)]


def completed(config: Config, cluster: Cluster, say: Callable[[str], None] = print) -> Config:
    """Check a config, and fill in what a run on the cluster's GPUs would derive, apart from its layout."""
    train = config.train
    check_choices(config)
    check_precision(cluster.name, train.precision)
    config = with_sizes(config, config.model.vocab_size or _vocabulary(config.data, say), longest_sequence(config))
    config = replace(config, train=replace(train, precision=train.precision or "bf16"))
    check_groups(config)
    return config


def _vocabulary(data: DataConfig, say: Callable[[str], None]) -> int:
    """Find the vocabulary's size without reading any data, or else assume one."""
    if data.tokenizer:
        return load_tokenizer(data.tokenizer).vocab_size
    if data.path is None:
        return DEFAULT_VOCAB_SIZE
    say(f"Note: without data, this assumes a vocabulary of {_LARGE_VOCABULARY:,}. Give model.vocab_size=N.")
    return _LARGE_VOCABULARY


def _why_none_is_valid(config: Config, fixed: Sequence[str], search: Search) -> str:
    kept = f" with {spelled(config, fixed)}" if fixed else ""
    start = f"no layout of {search.cluster.gpus} GPUs is valid{kept}."
    if not search.refusals:
        return f"{start} Tensor × pipeline × context × data must be --gpus. Change that, or leave a size out."
    nearest = min(search.refusals, key=lambda message: message.count("\n"))
    return f"{start} For the one that breaks the fewest rules, {nearest}"


def _remedies(config: Config, fixed: Sequence[str], cluster: Cluster, traces: Traces, closest: Plan) -> Iterator[str]:
    """Yield what the user could change so that a layout fits."""

    def any_fits(config: Config, kept: Sequence[str], cluster: Cluster) -> bool:
        return any(plan.fits(cluster) for plan in Search(config, kept, cluster, traces).plans())

    if fixed and any_fits(config, [], cluster):
        yield f"leave out {spelled(config, fixed)}: another layout fits"
    smaller, settings = with_smallest_stage_micro_batches(config)
    if settings and any_fits(smaller, fixed, cluster):
        yield f"smaller micro-batches in a stage: a layout fits with {settings}"
    most_doublings = 6 if cluster.gpus < 64 else 2
    for doublings in range(1, most_doublings + 1):
        gpus = cluster.gpus * 2**doublings
        if any_fits(config, fixed, replace(cluster, gpus=gpus)):
            yield f"more GPUs: a layout fits with --gpus {gpus}"
            break
    memory = math.ceil(closest.memory.total / cluster.room * cluster.memory)
    yield f"larger GPUs: this layout fits with --memory {memory}"
    if not config.model.has_fused_attention:
        yield "model.use_flash_attention=true, which never holds all of attention's scores"
    yield "a smaller model or train.seq_length, which makes it another run"
