"""Speed and memory of `shardwright overlap` on one core, from its start to its end, for two sizes of corpus.

The corpus is copies of the default one. It is searched for a task of made-up items, and for validation text.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import machine
from shardwright.data.inputs import standard_library

ITEMS = 20_000


def shardwright(*arguments: object) -> tuple[float, float]:
    """Run a command, and return its seconds and its peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "shardwright", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def write_lines(path: Path, rows: list[dict[str, object]], copies: int = 1) -> None:
    text = "".join(json.dumps(row) + "\n" for row in rows)
    with path.open("w") as file:
        for _ in range(copies):
            file.write(text)


def write_inputs(folder: Path, copies: int) -> None:
    """Write the task, the validation text, and two corpora, of which one has ten times the copies."""
    documents = [Path(file.location).read_text() for file in standard_library()]
    words = " ".join(documents[::10]).split()
    draw = random.Random(0)

    def sentence(most: int) -> str:
        return " ".join(draw.choices(words, k=draw.randint(2, most)))

    items = [{"context": sentence(50), "choices": [sentence(12), "no"], "answer": 0} for _ in range(ITEMS)]
    write_lines(folder / "task.jsonl", items)
    write_lines(folder / "val.jsonl", [{"text": text} for text in documents[::20]])
    training: list[dict[str, object]] = [{"text": text} for number, text in enumerate(documents) if number % 20]
    write_lines(folder / "small.jsonl", training, copies)
    write_lines(folder / "large.jsonl", training, 10 * copies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=3, help="of the default corpus, in the smaller input")
    copies = parser.parse_args().copies
    print(machine("numpy"))
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, copies)
        shardwright("prepare", folder / "small.jsonl", "--out", folder / "small")
        shardwright("prepare", folder / "large.jsonl", "--out", folder / "large", "--tokenizer", folder / "small")
        os.sched_setaffinity(0, {min(cores)})
        wanted = ["--tasks", folder / "task.jsonl", "--text", folder / "val.jsonl"]
        for size in ("small", "large"):
            tokens = json.loads((folder / size / "manifest.json").read_text())["tokens"] / 1e6
            for kind, corpus in {"prepared": size, "raw": f"{size}.jsonl"}.items():
                seconds, peak = shardwright("overlap", folder / corpus, *wanted)
                speed = f"{tokens / seconds:.1f} million tokens/s"
                print(f"{tokens:.0f} million tokens, {kind}: {seconds:.1f} s, {speed}, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
