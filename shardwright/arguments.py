"""Arguments that several commands share."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

from shardwright.devices import DEFAULT_DEVICE, DEVICES, RESERVE
from shardwright.errors import reported
from shardwright.plugins import load_plugins

_HYDRAS_FLAGS = (
    "--config-",
    "-c",
    "--cfg",
    "--resolve",
    "--package",
    "-p",
    "--info",
    "-i",
    "--hydra-help",
    "-m",
    "--multirun",
)
_DTYPES = {"f32": "float32", "f16": "float16", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    number.__name__ = kind.__name__  # for argparse's own message
    return number


def share(holds: Callable[[float], bool]) -> Callable[[str], float]:
    def share(text: str) -> float:
        if not holds(value := float(text)):
            raise argparse.ArgumentTypeError(f"{text} is not a share between 0 and 1, such as 0.5")
        return value

    return share


def local_path(text: str) -> Path:
    """A path on disk. `Path` alone would take a URL for a folder named after its scheme."""
    if "://" in text:
        scheme = text.partition("://")[0]  # the rest may hold a secret
        raise argparse.ArgumentTypeError(f"it must be a path on disk, not a {scheme}:// URL. Upload it afterwards")
    return Path(text)


def add_gpus(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """The GPUs that a job is to run on. Their number is required unless it has a `default`."""
    add, stated, leave = parser.add_argument, " (default: %(default)s)", share(lambda x: 0 <= x < 1)
    in_all = "the total number of GPUs" + (f" (default: {default})" if default else "")
    add("--gpus", type=positive(int), required=not default, metavar="N", help=in_all)
    add(
        "--device",
        type=str.lower,
        choices=DEVICES,
        default=DEFAULT_DEVICE,
        metavar="NAME",
        help=f"the GPU: %(choices)s (default: {DEFAULT_DEVICE})",
    )
    add("--memory", type=positive(float), metavar="GIB", help="the memory of each GPU (default: the device's)")
    add(
        "--reserve",
        type=leave,
        default=RESERVE,
        metavar="SHARE",
        help="the share of memory left for CUDA, NCCL and fragmentation" + stated,
    )


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """And leave the rest of the command line to Hydra."""
    args, sys.argv[1:] = parser.parse_known_args()
    if unknown := [word for word in sys.argv[1:] if word.startswith("-") and not word.startswith(_HYDRAS_FLAGS)]:
        parser.error(f"there is no option {unknown[0]}; --help lists them")
    return args


def add_model(parser: argparse.ArgumentParser, name: str = "CHECKPOINT") -> None:
    parser.add_argument("model", metavar=name, help="a run folder, a checkpoint, or a Hugging Face folder or name")
    add_plugins(parser)


def add_plugins(parser: argparse.ArgumentParser) -> None:
    """They are imported as they are parsed."""

    def imported(module: str) -> str:
        with reported():
            load_plugins([module])
        return module

    parser.add_argument(
        "--plugins", type=imported, nargs="+", metavar="MODULE", help="the plugins that the model needs"
    )


def dtype_name(text: str) -> str:
    """PyTorch's name of a number format, which may also be given as a config's."""
    return _DTYPES.get(text.lower(), text.lower())


def precision_name(text: str) -> str:
    return {dtype: name for name, dtype in _DTYPES.items()}.get(dtype_name(text), text)


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        type=precision_name,
        choices=("fp32", "bf16"),
        default="fp32",
        help="bf16 halves the memory (default: %(default)s)",
    )


def add_retrieval(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Returns the means to add more options for retrieval models."""

    def count(text: str) -> int:
        return 0 if text == "0" else int(positive(int)(text))

    add = parser.add_argument_group("for a retrieval model").add_argument
    add("--database", metavar="DIR", help="the retrieval database (default: the run's)")
    add(
        "--neighbors",
        type=count,
        metavar="K",
        help="neighbours for each chunk (default: as in training); 0 turns retrieval off",
    )
    return add
