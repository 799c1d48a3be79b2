"""The time and memory of converting a 4 GB model in each direction, against copying it."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch

from benchmarks.measure import machine
from shardwright.conf.model_schema import ModelConfig
from shardwright.convert.families.llama import LLAMA
from shardwright.convert.hf_config import write_config
from shardwright.convert.hf_folder import write_weights
from shardwright.convert.layout import lay_out
from shardwright.convert.tensors import Lazy
from shardwright.data.tokenizer import train_tokenizer

MODEL = ModelConfig(
    num_layers=41,
    hidden_size=2048,
    ffn_hidden_size=5632,
    num_attention_heads=16,
    num_query_groups=4,
    vocab_size=32000,
    activation="swiglu",
    share_embeddings_and_output_weights=False,
    **LLAMA.options,
)
PEAK = "from benchmarks.measure import peak_megabytes; print(peak_megabytes())"
CONVERT = f"from shardwright.tools.convert import main; main(); {PEAK}"
IMPORTS = f"import shardwright.convert.targets, shardwright.models.language_model; {PEAK}"


def make_model(folder: Path) -> dict[str, Lazy]:
    values = torch.randn(32000 * 2048).mul_(0.02).bfloat16()
    tensors = {
        name: Lazy(shape, values.dtype, partial(values[: torch.Size(shape).numel()].view, shape))
        for name, shape in lay_out(MODEL, LLAMA.links).theirs.items()
    }
    write_weights(folder, tensors)
    (folder / "config.json").write_text(json.dumps(write_config(MODEL, LLAMA, 2048)))
    train_tokenizer([Path(__file__).read_text()], 300).save(folder)
    return tensors


def timed(*command: object) -> tuple[float, str]:
    subprocess.run(["sync"], check=True)
    began = time.perf_counter()
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - began, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--dir", help="on the disk to measure; it needs 16 GB")
    args = parser.parse_args()
    print(machine("torch", "safetensors"))
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        original, ours, theirs, out = (Path(scratch, name) for name in ("original", "ours", "theirs", "out"))
        sizes = [lazy.size() / 1e6 for lazy in make_model(original).values()]
        python = [sys.executable, "-c"]
        commands = {
            "cp and sync": ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*', original, out],
            "hf to shardwright": [*python, CONVERT, original, ours, "--to=shardwright"],
            "shardwright to hf": [*python, CONVERT, ours, out, "--to=hf", "--no-verify"],
            "shardwright to gguf": [*python, CONVERT, ours, out / "model.gguf", "--to=gguf"],
            "shardwright to megatron": [*python, CONVERT, ours, theirs, "--to=megatron"],
            "megatron to shardwright": [*python, CONVERT, theirs, out, "--to=shardwright"],
        }
        seconds, peaks = defaultdict(list), defaultdict(list)
        for _ in range(args.turns):
            for folder in (ours, theirs):
                shutil.rmtree(folder, ignore_errors=True)
            for name, command in commands.items():
                took, output = timed(*command)
                seconds[name].append(took)
                peaks[name] += map(float, output.splitlines()[-1:])
                shutil.rmtree(out, ignore_errors=True)
        start, interpreter = timed(*python, IMPORTS)
    print(f"{sum(sizes):,.0f} MB, the largest tensor {max(sizes):.0f} MB")
    print(f"The interpreter with its imports: {start:.1f} s, {float(interpreter):.0f} MB")
    for name, times in seconds.items():
        ratio = statistics.median(one / copy for one, copy in zip(times, seconds["cp and sync"], strict=True))
        line = (
            f"{name:25}{statistics.median(times):5.1f} s ({min(times):.1f} to {max(times):.1f}), {ratio:.2f} × the copy"
        )
        if peak := max(peaks[name], default=0):
            line += f"; {peak:.0f} MB: the interpreter and {(peak - float(interpreter)) / max(sizes):.2f} × that tensor"
        print(line)


if __name__ == "__main__":
    main()
