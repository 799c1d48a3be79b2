"""Measure checkpoints in a bucket, on an S3 server that this starts on loopback. It needs SeaweedFS's `weed`."""

import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import machine
from benchmarks.s3_server import Server
from shardwright.conf.parse import parse
from shardwright.conf.schema import Config, ParallelConfig
from shardwright.files import read_range
from shardwright.launch.build_trainer import build_trainer
from shardwright.launch.local import run_ranks
from shardwright.launch.machine import fit_to_machine
from shardwright.launch.run import plan_start
from shardwright.parallel.world import World
from shardwright.report.table import aligned
from shardwright.store.folders import BucketStore
from shardwright.store.url_path import AnyPath, path_of
from shardwright.stored.checkpoint import newest_checkpoint
from shardwright.stored.tensor_index import INDEX
from shardwright.training import tensor_store
from shardwright.training.loop import Loop
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import Start
from shardwright.training.trainer import Trainer

TURNS = 5
MODEL = {"num_layers": 4, "hidden_size": 1024, "ffn_hidden_size": 4096, "num_attention_heads": 8, "vocab_size": 8192}
RESUMED_ON = {
    "data 2": ParallelConfig(data=2),
    "data 3": ParallelConfig(data=3),
    "data 4, FSDP": ParallelConfig(data=4, shard="full"),
    "pipeline 2": ParallelConfig(pipeline=2),
    "tensor 2": ParallelConfig(tensor=2),
    "tensor 2, data 2": ParallelConfig(tensor=2, data=2),
}


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def plain_upload(folder: AnyPath, size: int) -> None:
    """Upload as many bytes from memory, in as many files at once, with nothing but fsspec."""
    content = os.urandom(1 << 20) * (BucketStore.file_bytes >> 20)
    sizes = [min(len(content), size - start) for start in range(0, size, len(content))]
    with ThreadPoolExecutor(BucketStore.transfers) as pool:
        list(pool.map(lambda number: (folder / str(number)).write_bytes(content[: sizes[number]]), range(len(sizes))))


def time_saves(world: World, start: Start) -> tuple[int, list[list[float]]]:
    """Return a checkpoint's bytes, and for each turn the seconds of the stall, of the whole save, and of an upload."""
    loop = Loop(build_trainer(world, start), start)
    size = 12 * loop.usage.parameters
    turns = []
    for _ in range(TURNS + 1):
        loop.train_step()
        stall = timed(lambda: loop.saver.save(blocking=False))
        turns.append([stall, stall + timed(loop.saver.finish)])
        if not isinstance(start.folder, Path):
            turns[-1].append(timed(lambda: plain_upload(start.folder / "plain", size)))
    return size, turns[1:]  # The first turn is the warm-up.


def bytes_read_over_needed(world: World, config: Config, checkpoint: AnyPath) -> float:
    state = Trainer(world, config, end_id=0).state()
    sizes = [(checkpoint / INDEX).stat().st_size]

    def counted(path: AnyPath, start: int, stop: int) -> bytes:
        sizes.append(stop - start)
        return read_range(path, start, stop)

    with patch.object(tensor_store, "read_range", counted):
        tensor_store.load(checkpoint, state)
    return sum(sizes) / sum(piece.values.nbytes for pieces in state.values() for piece in pieces)


def measure_saves(folder: str) -> tuple[Config, int, list[float]]:
    values = {"model": MODEL, "train": {"global_batch_size": 1, "seq_length": 16}, "run": {"dir": folder}}
    with redirect_stdout(io.StringIO()):
        start = plan_start(fit_to_machine(parse(Config, values), gpus=0, ranks=None), print)
    with RunFolder(start.folder).claimed(start):
        ((size, turns),) = run_ranks(start.config.parallel, time_saves, start)
    return start.config, size, [statistics.median(column) for column in zip(*turns, strict=True)]


def main() -> None:
    print(machine("torch", "s3fs"))
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "server").mkdir()
        server = Server(Path(scratch, "server"))
        os.environ.update(server.variables, CUDA_VISIBLE_DEVICES="")
        server.start()
        try:
            while not server.accepts_writes("bucket"):
                time.sleep(1)
            _, _, (disk_stall, disk_save) = measure_saves(f"{scratch}/run")
            config, size, (stall, save, upload) = measure_saves("s3://bucket/run")
            checkpoint = newest_checkpoint(path_of("s3://bucket/run"))
            rows = [["resumed on", "most bytes read over bytes needed"]]
            for name, layout in RESUMED_ON.items():
                train = replace(config.train, global_batch_size=12)
                resumed = fit_to_machine(replace(config, parallel=layout, train=train), gpus=0, ranks=None)
                rows.append(
                    [name, f"{max(run_ranks(resumed.parallel, bytes_read_over_needed, resumed, checkpoint)):.2f}"]
                )
        finally:
            server.stop()
    print(f"One rank saves {size / 1e6:,.0f} MB. Medians of {TURNS} turns:")
    print(f"To a disk: training stalls for {disk_stall:.3f} s, and the save takes {disk_save:.2f} s")
    print(f"To a bucket: training stalls for {stall:.3f} s, and the save takes {save:.2f} s")
    print(f"A plain parallel upload takes {upload:.2f} s, so a save has {upload / save:.2f} of its rate")
    print(*aligned(rows, right=[1]), sep="\n")


if __name__ == "__main__":
    main()
