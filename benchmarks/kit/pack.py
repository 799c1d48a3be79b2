"""Pack the source, and the wheels that a PyTorch machine usually lacks, for a GPU machine without a network."""

import argparse
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = "3.12"  # of that machine
WHEELS = ["hydra-core", "omegaconf", "webdataset", "braceexpand", "backports.zstd", "torchao"]
WHEELS += ["requests", "urllib3", "charset-normalizer", "idna", "certifi"]  # for OLMo-core
FROM_SOURCE = ["antlr4-python3-runtime"]  # It has no wheel to download, and is pure Python.
MARK = ".gpu-kit"  # A folder with this file in it is a kit, and may be packed again.
RUN = """#!/bin/sh
# The GPU tests, then the benchmark. --help lists the options.
kit=$(dirname "$0")
PYTHONPATH="$kit/source" exec "${PYTHON:-python3}" -P -m benchmarks.kit.run "$@"
"""


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments, "--no-deps"], check=True)


def pack(kit: Path) -> None:
    """Fill the folder `kit` with the source, the wheels and the script `run`."""
    if kit.exists() and not (kit / MARK).exists():
        sys.exit(f"error: {kit} exists, and is not a kit. Move it away.")
    for part in ("source", "wheels", "packages"):  # An earlier kit's results stay.
        shutil.rmtree(kit / part, ignore_errors=True)
    kit.mkdir(exist_ok=True)
    (kit / MARK).touch()
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1]:
        if (ROOT / name).exists():
            (kit / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, kit / "source" / name, follow_symlinks=False)

    megatron = re.findall(r"(megatron-core==\S+); python_version >=", (ROOT / "pyproject.toml").read_text())
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_28", "_2_24", "2014")]
    peers = re.findall(r"^(?!torchtitan)\S+==\S+", (ROOT / "benchmarks/peers.txt").read_text(), re.MULTILINE)
    requirements = [*megatron, *peers, *(f"{name}=={version(name)}" for name in WHEELS)]
    pip(
        "download",
        *requirements,
        "--dest",
        kit / "wheels",
        "--only-binary=:all:",
        f"--python-version={PYTHON}",
        *platforms,
    )
    pip("wheel", *(f"{name}=={version(name)}" for name in FROM_SOURCE), "--wheel-dir", kit / "wheels")
    (kit / "run").write_text(RUN)
    (kit / "run").chmod(0o755)
    size = sum(path.lstat().st_size for path in kit.rglob("*"))
    print(f"Packed {size / 2**20:.0f} MiB. Copy {kit} to the GPU machine, and there run {kit.name}/run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path, help="the folder to fill")
    pack(parser.parse_args().kit)
