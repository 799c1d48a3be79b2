"""Speed and memory of preparation, speed of the loader, and start-up on a corpus of a trillion tokens.

The text is copies of the default corpus. Each measurement has a fresh process.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measure import machine, peak_megabytes
from shardwright.conf.schema import DataConfig
from shardwright.data.blend import Blend, TrainingSamples
from shardwright.data.inputs import find_files, standard_library
from shardwright.data.loader import Loader
from shardwright.data.prepare import prepare
from shardwright.data.resolve import resolve
from shardwright.data.tokenizer import Tokenizer
from shardwright.data.tokenizer_training import train_tokenizer

BATCH = 256


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def bare_encoder(text: Path, tokenizer: Tokenizer) -> float:
    """Time the library's fastest call on text that is already in memory, with its results thrown away."""
    documents = [json.loads(line)["text"] for line in text.open()]
    backend = tokenizer.encoder()
    began = time.perf_counter()
    for start in range(0, len(documents), 1000):
        backend.encode_batch_fast(documents[start : start + 1000], add_special_tokens=False)
    return time.perf_counter() - began


def preparation(text: Path, out: Path, tokenizer: Tokenizer) -> tuple[float, float]:
    """Return the seconds and peak megabytes from a file to a durable corpus, without the import of webdataset."""
    import webdataset  # noqa: F401 (it loads torch, which must not be timed)

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    began = time.perf_counter()
    prepare(find_files([str(text)], out), out, tokenizer)
    return time.perf_counter() - began, peak_megabytes()


def batches(corpus: Path, seq_length: int, step: int) -> Any:
    """Return an endless iterator over a corpus's batches, from that step on."""
    dataset = resolve(DataConfig(path=str(corpus)), None, None, print)
    loader = Loader(BATCH, 1, dataset.tokenizer.vocab_size, workers=DataConfig.workers)
    return loader.batches(
        TrainingSamples(Blend.begin(dataset.training, seq_length, 0)), itertools.count((step - 1) * BATCH, BATCH)
    )


def loader_speed(corpus: Path, seq_length: int) -> float:
    """Return the tokens a second that the loader reads on one core."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    stream = batches(corpus, seq_length, 1)
    began = time.perf_counter()
    tokens = sum(batch.tokens.size for batch in itertools.islice(stream, 200))
    return tokens / (time.perf_counter() - began)


def first_batch(corpus: Path, step: int) -> float:
    """Time opening the corpus and its tokenizer, choosing the validation documents, and reading one batch."""
    began = time.perf_counter()
    next(batches(corpus, 4096, step))
    return time.perf_counter() - began


def repeat_shards(corpus: Path, tokens: int) -> int:
    """List the corpus's shards again and again, until it has so many tokens. Return their number."""
    manifest = json.loads((corpus / "manifest.json").read_text())
    manifest["shards"] *= tokens // manifest["tokens"] + 1
    (corpus / "manifest.json").write_text(json.dumps(manifest))
    return len(manifest["shards"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=4, help="of the default corpus, in the smaller input")
    copies = parser.parse_args().copies
    print(machine("tokenizers", "webdataset", "numpy"))
    documents = [Path(file.location).read_text() for file in standard_library()]
    tokenizer = train_tokenizer(documents, 32768)
    lines = "".join(json.dumps({"text": document}) + "\n" for document in documents)

    with tempfile.TemporaryDirectory() as name:
        small = Path(name, "small.jsonl")
        large = Path(name, "large.jsonl")
        corpus = Path(name, "corpus")
        small.write_text(lines * copies)
        large.write_text(lines * copies * 10)
        turns = [
            (fresh(bare_encoder, small, tokenizer), *fresh(preparation, small, Path(name, str(turn)), tokenizer))
            for turn in range(5)
        ]
        bare, seconds, peak = map(statistics.median, zip(*turns, strict=True))
        size = small.stat().st_size / 1e6
        print(f"Bare encoder, {size:.0f} MB: {bare:.1f} s")
        print(f"Preparation, {size:.0f} MB: {seconds:.1f} s, {bare / seconds:.2f} × its speed, peak {peak:.0f} MB")
        longer, peak = fresh(preparation, large, corpus, tokenizer)
        print(f"Preparation, {10 * size:.0f} MB: {longer:.1f} s, {longer / seconds:.1f} × as long, peak {peak:.0f} MB")
        for seq_length in (128, 1024, 4096):
            speed = fresh(loader_speed, corpus, seq_length) / 1e6
            print(f"Loader on one core, sequence {seq_length}: {speed:.1f} million tokens/s")
        shards = repeat_shards(corpus, 10**12)
        for step in (1, 1_000_000):
            print(f"A trillion tokens in {shards:,} shards, step {step:,}: {fresh(first_batch, corpus, step):.2f} s")


if __name__ == "__main__":
    main()
