"""A workload's entries on the mock H100, all priced by the rehearsal's ledger. No figure here is measured on a GPU."""

import os

from benchmarks.workloads import BenchmarkEntry, Workload
from shardwright.conf.schema import Config
from shardwright.devices import DEVICES, RESERVE
from shardwright.launch.machine import fit_to_machine
from shardwright.plan.cluster import GIB, Cluster
from shardwright.plan.command import completed
from shardwright.report.table import aligned
from shardwright.verify.mock.gpu import Mock
from shardwright.verify.rehearsal.command import call_or_fail, on_mock
from shardwright.verify.rehearsal.printing import price_lines
from shardwright.verify.rehearsal.result import Failed, Rehearsed

DEVICE = "h100"
_HEADINGS = ["tokens/s a GPU", "GB outside matmuls", "launches", "GB sent", "hidden", "host ms", "kernels' ms", "GiB"]


def compare_on_mock(
    mock: Mock, workload: Workload, entries: dict[str, BenchmarkEntry], is_toy: bool, in_detail: bool
) -> bool:
    """Print a row for each entry, and return whether all of them ran."""
    cluster = Cluster(workload.gpus, 8, DEVICE, DEVICES[DEVICE], DEVICES[DEVICE].memory, RESERVE)
    rows = [["modelled", *_HEADINGS]]
    for label, entry in entries.items():
        config = fit_to_machine(completed(workload.job(entry, is_toy), cluster), cluster.per_node, cluster.gpus)
        result = _rehearsed(mock, entry.trainer, config, cluster)
        if isinstance(result, Failed):
            print(f"{label} has failed: {result.cause}", flush=True)
            continue
        print(f"Priced {label}, on torch {result.torch}")
        if in_detail:
            print(*price_lines(result.price), sep="\n")
        rows.append([label, *_cells(result, config.train.global_batch_size * config.train.seq_length / cluster.gpus)])
    print("", *aligned(rows, right=range(1, len(rows[0]))), sep="\n", flush=True)
    return len(rows) > len(entries)


def _cells(result: Rehearsed, tokens: float) -> list[str]:
    """Return a row's figures under `_HEADINGS`, for a step with this many tokens on a GPU."""
    price = result.price
    return [
        f"{tokens / price.seconds:,.0f}",
        f"{price.total('other').size / 1e9:,.0f}",
        f"{price.kernels.launches:,.0f}",
        f"{price.total('collective').size / 1e9:,.1f}",
        f"{price.hidden_share:.0%}",
        f"{price.host_seconds * 1e3:,.0f}",
        f"{price.kernels.seconds * 1e3:,.0f}",
        f"{result.peak / GIB:.1f}",
    ]


def _rehearsed(mock: Mock, trainer: str, config: Config, cluster: Cluster) -> Rehearsed | Failed:
    if trainer == "shardwright":
        return on_mock(mock, config, cluster, rank=0)
    return call_or_fail(mock, _rehearse_peer, trainer, config, cluster)


def _rehearse_peer(trainer: str, config: Config, cluster: Cluster) -> Rehearsed:
    """Price a step of another trainer. This runs in the process that has the mock."""
    import torch

    from benchmarks.peers import PEERS
    from shardwright.verify.rehearsal.ledger import Ledger, compiling_for_the_mock, host_seconds
    from shardwright.verify.rehearsal.timeline import launches_in, price_of

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(cluster.gpus), NGPU=str(cluster.gpus))
    torch.nn.init._no_grad_trunc_normal_ = lambda tensor, *_, **__: tensor  # Its kernels need NVRTC, or values.
    ledger = Ledger(cluster)
    with compiling_for_the_mock():
        step = PEERS[trainer](config, "fake")
        step()  # The first step compiles.
        step()  # The second has the optimizer's state.
        torch.cuda.reset_peak_memory_stats()
        with ledger.recording():
            step()
        price = price_of(ledger.entries, host_seconds(step) / launches_in(ledger.entries))
    return Rehearsed(
        torch=str(torch.__version__),
        kernels="",
        peak=torch.cuda.max_memory_allocated(),
        price=price,
        graphs=0,
        recompiles=0,
        faults=[],
    )
