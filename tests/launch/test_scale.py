"""Starting, saving and resuming cost a rank about the same among 512 as among 8.

Look-ups and requests are counted for one rank, whose peers are PyTorch's fake process group. Sockets are counted on
real ranks.
"""

import math
import multiprocessing
import os
import resource
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest.mock import DEFAULT, patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.utils import _DistWrapper

from shardwright.conf.schema import DataConfig, ParallelConfig
from shardwright.launch.local import run_ranks
from shardwright.launch.run import plan_start
from shardwright.parallel.host_groups import lazy_gloo_group
from shardwright.parallel.placement import Piece
from shardwright.parallel.world import gather, join
from shardwright.tools import prepare
from shardwright.training import state, tensor_store
from shardwright.training.feed import Feed
from shardwright.training.host_memory import empty_on_host
from shardwright.training.trainer import Trainer
from tests.data.support import documents_of, write_indexed
from tests.data.web import web_server
from tests.support import LLAMA, SMALL_RUN, small_config

RANK = 5


@contextmanager
def counting_look_ups(folder):
    """Count what asks the file system about a name within `folder`."""
    counts, stat, is_open = Counter(), os.stat, [True]

    def note(event, arguments):
        if is_open and event in ("open", "stat", "os.scandir", "os.listdir") and str(folder) in str(arguments[0]):
            counts[event] += 1

    def noted_stat(path, **options):
        note("stat", [path])
        return stat(path, **options)

    sys.addaudithook(note)
    with patch.object(os, "stat", noted_stat):
        yield counts
    is_open.clear()


def share(rank, ranks, value):
    return {"weight": [Piece("w", (ranks, 4), (rank, 0), torch.full((1, 4), float(value)), is_copy=False)]}


def save_as_all_ranks(folder, ranks):
    """Write a checkpoint of that many files, in the steps that `dcp.save` takes."""
    planners = [tensor_store._SavePlanner(share(rank, ranks, rank)) for rank in range(ranks)]
    writer = tensor_store._Writer(folder, before_index=lambda: None)
    plans, index = planners[0].create_global_plan([planner.create_local_plan() for planner in planners])
    folder.mkdir()
    plans = writer.prepare_global_plan(plans)
    writer.finish(index, [writer.write_data(*pair).wait() for pair in zip(plans, planners, strict=True)])
    return plans


def costs_of_one_rank(config, folder):
    """Count a rank's file look-ups as it starts and reads a batch, as it resumes, and as it saves."""
    ranks = config.parallel.world_size
    plans = save_as_all_ranks(folder / "saved", ranks)
    os.environ["RANK"] = str(RANK)
    with join(config.parallel, backend="fake") as world:
        # Threads that race to fill a cache would make the counts vary.
        in_turn = patch.object(ThreadPoolExecutor, "map", lambda _, function, items: map(function, items))
        with counting_look_ups(folder) as starting, in_turn:
            start = plan_start(config, print)
            feed = Feed(Trainer(world, start.config, end_id=0), start)
            list(feed.batches([1]))
        pieces = share(RANK, ranks, -1)
        with counting_look_ups(folder) as resuming, patch.object(dist, "all_gather_object"):
            state.load(world, folder / "saved", pieces)
        assert pieces["weight"][0].values.tolist() == [[RANK] * 4]

        leader = patch.multiple(
            _DistWrapper, gather_object=DEFAULT, broadcast_object=DEFAULT, scatter_object=lambda *_: plans[RANK]
        )
        with counting_look_ups(folder) as saving, leader:
            tensor_store.save(folder / "next", pieces)
        assert [path.name for path in (folder / "next").iterdir()] == [f"__{RANK}_0.distcp"]
    return starting, resuming, saving


def test_look_ups_and_requests_do_not_grow_with_the_ranks(call, text, tokenizer, tmp_path):
    assert call(prepare.main, text, "--out", "corpus", "--tokenizer", tokenizer).code == 0
    costs = {}
    for ranks in (8, 512):
        folder = tmp_path / f"{ranks}_ranks"
        folder.mkdir()
        for name in ("a", "b"):
            write_indexed(folder / name, [[document] for document in documents_of("corpus")])
        train = {"global_batch_size": 2 * ranks, "precision": "fp32", "compile": False}
        config = small_config(LLAMA | {"vocab_size": 300}, {"data": ranks}, train)
        with web_server() as server, multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
            data = DataConfig(path=f"{server.url}/corpus", val_path=f"{folder}/*.idx", workers=1)
            config = replace(config, data=data, run=replace(config.run, dir=str(folder / "run")))
            starting, resuming, saving = pool.apply(costs_of_one_rank, (config, folder))
        costs[ranks] = [starting.total(), resuming.total(), saving.total(), len(server.requests)]
    print(f"By ranks, look-ups to start, to resume and to save, and requests: {costs}")
    assert all(costs[8])
    assert costs[512] == costs[8]


def open_sockets():
    found = 0
    for descriptor in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):
            found += str(Path("/proc/self/fd", descriptor).readlink()).startswith("socket:")
    return found


def sockets_of_a_host_group(world, folder):
    """Count the sockets that a new group has once it has gathered, and once it has also saved."""

    def settled():
        dist.barrier()
        count = open_sockets()
        dist.barrier()
        return count

    before = settled()
    group = lazy_gloo_group(timedelta(minutes=5))
    assert gather(world.rank, group) == list(range(world.layout.world_size))
    gathered = settled() - before
    tensor_store.save(folder, share(world.rank, world.layout.world_size, 0), group)
    return gathered, settled() - before


@pytest.mark.parametrize("ranks", [4, 8])
def test_only_the_leader_has_a_socket_for_every_rank(tmp_path, ranks):
    """A rank listens, and has its two neighbours in a ring. Saving adds the leader, and a broadcast's tree."""
    gathered, saved = zip(*run_ranks(ParallelConfig(data=ranks), sockets_of_a_host_group, tmp_path), strict=True)
    print(f"Each rank's sockets after a gather: {gathered}, and after a save: {saved}")
    assert set(gathered) == {3}
    assert saved[0] == ranks
    assert max(saved[1:]) <= 3 + math.log2(ranks)


def watch_groups(world):
    """Note the sockets at each step, and refuse objects on the default group, which on a GPU is NCCL's."""
    step, find_device = Trainer.step, dist.distributed_c10d._get_object_coll_device

    def noted_step(*arguments):
        with Path(f"sockets_{world.rank}").open("a") as file:
            print(open_sockets(), file=file)
        return step(*arguments)

    def checked_device(group=None):
        assert group is not None and group in world.host_groups
        return find_device(group)

    Trainer.step, dist.distributed_c10d._get_object_coll_device = noted_step, checked_device


def test_stages_leak_no_sockets_and_no_object_takes_the_default_group(train, tamper):
    tamper(watch_groups)
    settings = [word for word in SMALL_RUN if not word.startswith("train.steps")]
    stages = "stages=[{steps:2},{steps:2},{steps:2}]"
    train("run", stages, "parallel.data=2", "checkpoint.every=1", "train.health_every=1", settings=settings)
    counts = Path("sockets_1").read_text().split()
    assert len(counts) == 6
    assert len(set(counts)) == 1


def limit_after_joining(store):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 2048))
    os.environ.update(RANK="0", GLOO_SOCKET_IFNAME="lo")
    with join(ParallelConfig(data=1), f"file://{store}"):
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def test_a_rank_may_open_as_many_files_as_the_system_allows(tmp_path):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply(limit_after_joining, [tmp_path / "store"]) == 2048


def test_a_saves_copy_is_not_doubled_by_rounding_up_to_powers_of_two():
    tensors = [torch.randn(65, 64) for _ in range(100)] + [torch.randn(3).bfloat16(), torch.empty(0, 2)]
    copies = empty_on_host(tensors)
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.copy_(tensor)
    assert all(map(torch.equal, copies, tensors))
    blocks = {copy.untyped_storage().data_ptr(): copy.untyped_storage().nbytes() for copy in copies}.values()
    assert all(size.bit_count() == 1 for size in blocks)
    assert sum(blocks) < 1.05 * sum(tensor.nbytes for tensor in tensors)
