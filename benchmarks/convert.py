"""Measure the time and memory of converting a 4 GB model in each direction, against copying it."""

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
from shardwright.convert.tensors import LazyTensor
from shardwright.data.tokenizer_training import train_tokenizer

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
PRINT_PEAK = "from benchmarks.measure import peak_megabytes; print(peak_megabytes())"
CONVERT = f"from shardwright.tools.convert import main; main(); {PRINT_PEAK}"
IMPORTS = f"import shardwright.convert.targets, shardwright.models.language_model; {PRINT_PEAK}"


def make_model(folder: Path) -> dict[str, LazyTensor]:
    """Write a Hugging Face folder with random weights, and return its tensors."""
    values = torch.randn(32000 * 2048).mul_(0.02).bfloat16()
    tensors = {
        name: LazyTensor(shape, values.dtype, partial(values[: torch.Size(shape).numel()].view, shape))
        for name, shape in lay_out(MODEL, LLAMA.links).their_shapes.items()
    }
    write_weights(folder, tensors)
    (folder / "config.json").write_text(json.dumps(write_config(MODEL, LLAMA, 2048)))
    train_tokenizer([Path(__file__).read_text()], 300).save(folder)
    return tensors


def timed(*command: object) -> tuple[float, str]:
    """Run a command once earlier writes have reached the disk, and return its seconds and its output."""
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
        original = Path(scratch, "original")
        ours = Path(scratch, "ours")
        megatron = Path(scratch, "megatron")
        out = Path(scratch, "out")
        tensor_megabytes = [lazy.nbytes() / 1e6 for lazy in make_model(original).values()]
        python = [sys.executable, "-c"]
        commands = {
            "cp and sync": ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*', original, out],
            "hf to shardwright": [*python, CONVERT, original, ours, "--to=shardwright"],
            "shardwright to hf": [*python, CONVERT, ours, out, "--to=hf", "--no-verify"],
            "shardwright to gguf": [*python, CONVERT, ours, out / "model.gguf", "--to=gguf"],
            "shardwright to megatron": [*python, CONVERT, ours, megatron, "--to=megatron"],
            "megatron to shardwright": [*python, CONVERT, megatron, out, "--to=shardwright"],
        }
        seconds = defaultdict(list)
        peak_megabytes = defaultdict(list)
        for _ in range(args.turns):
            for folder in (ours, megatron):
                shutil.rmtree(folder, ignore_errors=True)
            for name, command in commands.items():
                took, output = timed(*command)
                seconds[name].append(took)
                peak_megabytes[name] += map(float, output.splitlines()[-1:])  # The copy prints no peak.
                shutil.rmtree(out, ignore_errors=True)
        import_seconds, output = timed(*python, IMPORTS)
    interpreter_megabytes = float(output)
    print(f"{sum(tensor_megabytes):,.0f} MB, the largest tensor {max(tensor_megabytes):.0f} MB")
    print(f"The interpreter with its imports: {import_seconds:.1f} s, {interpreter_megabytes:.0f} MB")
    for name, times in seconds.items():
        ratio = statistics.median(
            took / copy_took for took, copy_took in zip(times, seconds["cp and sync"], strict=True)
        )
        line = (
            f"{name:25}{statistics.median(times):5.1f} s ({min(times):.1f} to {max(times):.1f}), {ratio:.2f} × the copy"
        )
        if peak := max(peak_megabytes[name], default=0):
            in_largest_tensors = (peak - interpreter_megabytes) / max(tensor_megabytes)
            line += f"; {peak:.0f} MB: the interpreter and {in_largest_tensors:.2f} × that tensor"
        print(line)


if __name__ == "__main__":
    main()
