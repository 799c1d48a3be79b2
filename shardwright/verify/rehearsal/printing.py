"""How a rehearsal prints its ranks' counts, and the modelled speed of the step."""

from collections.abc import Iterator, Sequence

from shardwright.conf.schema import Config
from shardwright.devices import flops_of
from shardwright.models.flops import training_flops
from shardwright.plan.cluster import GIB, Cluster
from shardwright.plan.stages import Sizes
from shardwright.plan.timing import scheduled_seconds
from shardwright.report.table import aligned
from shardwright.verify.rehearsal.result import Rehearsed
from shardwright.verify.rehearsal.timeline import Cost, CostKind, Price

_ROW = "{:>5}  {:>6}  {:>8}  {:>9}  {:>11}  {:>6}  {:>9}  {:>6}  {:>10}"
_HEADINGS = ("stage", "rank", "peak GiB", "launches", "collectives", "waits", "moved GiB", "graphs", "recompiles")
_TOTALS: dict[CostKind, str] = {"matmul": "all matmuls", "attention": "all attention", "other": "all other kernels"}
_COSTLIEST = 8  # kernels in the table
_LONGEST_NAME = 64
_HELD_UP = 1.1  # A step that the host makes this much longer gets a warning.


def print_rank(stage: int, rank: int, result: Rehearsed) -> None:
    """Print a row of the table of ranks, and before the first stage's also its heading."""
    if stage == 0:
        print(f"Kernels  {result.kernels}; torch {result.torch}\n")
        print(_ROW.format(*_HEADINGS))
    price = result.price
    row = _ROW.format(
        stage,
        rank,
        f"{result.peak / GIB:,.2f}",
        f"{price.kernels.launches:,.0f}",
        f"{price.total('collective').launches:,.0f}",
        f"{price.waits:,.0f}",
        f"{price.total('other').size / GIB:,.1f}",
        result.graphs,
        result.recompiles,
    )
    print(row, flush=True)


def step_seconds(config: Config, stages: Sequence[float]) -> float:
    """Return a step's time with the pipeline's bubble, from the seconds that each pipeline rank is busy."""
    count = Sizes(config).micro_batches
    return scheduled_seconds(max(stages) / count, sum(stages) / count, count, config.parallel.virtual_pipeline)


def speed_lines(config: Config, cluster: Cluster, prices: Sequence[Price]) -> Iterator[str]:
    """Yield the modelled speed, from the `prices` of the pipeline's stages, and the slowest stage in detail."""
    train = config.train
    slowest = max(prices, key=lambda price: price.seconds)
    seconds = step_seconds(config, [price.seconds for price in prices])
    speed = train.global_batch_size * train.seq_length / config.parallel.world_size / seconds
    peak = flops_of(cluster.device, "fp32" if train.precision == "fp32" else "bf16") or 1
    yield (
        f"Speed    modelled, not measured: {speed:,.0f} tokens/s a GPU, {_ms(seconds)} ms a step, "
        f"{speed * training_flops(config) / peak:.0%} MFU"
    )
    if len(prices) > 1:
        stage = prices.index(slowest)
        bubble = 1 - slowest.seconds / seconds
        yield f"         The rest is of stage {stage}, the slowest. It waits for other stages {bubble:.0%} of the time."
    yield from price_lines(slowest)
    held_up = step_seconds(config, [price.seconds_with_host for price in prices])
    if held_up > _HELD_UP * seconds:
        remedy = "Raise train.micro_batch_size"
        if not train.compile:
            remedy += " or set train.compile=true"
        yield (
            f"Warning  the host would hold the GPU up. With a core like this machine's, the modelled step takes "
            f"{_ms(held_up)} ms, and gives {speed * seconds / held_up:,.0f} tokens/s a GPU. {remedy}."
        )


def price_lines(price: Price) -> Iterator[str]:
    """Yield the tables of the costliest kernels and of the collectives, and the host's time."""
    kernels = [(name, cost) for (kind, name), cost in price.costs.items() if kind != "collective"]
    costliest = sorted(kernels, key=lambda item: -item[1].seconds)[:_COSTLIEST]
    totals = [(label, price.total(kind)) for kind, label in _TOTALS.items()]
    rows = [_kernel_row(name, cost, price) for name, cost in costliest + totals]
    yield from _table([["kernel", "launches", "GB", "TFLOP", "modelled ms", "of the step"], *rows])

    collectives = [(name, cost) for (kind, name), cost in price.costs.items() if kind == "collective" and cost.seconds]
    if collectives:
        rows = [_collective_row(name, cost, 1 - cost.exposed / cost.seconds) for name, cost in sorted(collectives)]
        rows.append(_collective_row("all collectives", price.total("collective"), price.hidden_share or 0))
        yield from _table([["collective", "calls", "GB sent", "modelled ms", "hidden by compute"], *rows])
    yield (
        f"\nHost     {_ms(price.host_seconds)} ms a step on this machine, without the driver's own work, against "
        f"{_ms(price.kernels.seconds)} modelled ms of kernels"
    )


def _kernel_row(name: str, cost: Cost, price: Price) -> list[str]:
    name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 8]}...{name[-5:]}"
    amounts = (f"{amount:,.1f}" if amount else "" for amount in (cost.size / 1e9, cost.flops / 1e12))
    return [name, f"{cost.launches:,.0f}", *amounts, _ms(cost.seconds), f"{cost.seconds / price.seconds:.0%}"]


def _collective_row(name: str, cost: Cost, hidden: float) -> list[str]:
    return [name, f"{cost.launches:,.0f}", f"{cost.size / 1e9:,.1f}", _ms(cost.seconds), f"{max(hidden, 0):.0%}"]


def _table(rows: list[list[str]]) -> list[str]:
    return ["", *aligned(rows, right=range(1, len(rows[0])))]


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.1f}"
