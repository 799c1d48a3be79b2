"""Command-line arguments and argument types that several commands share."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path

from shardwright.data.documents import FORMATS
from shardwright.data.overlap.index import DEFAULT_NGRAM
from shardwright.data.overlap.words import LONGEST_NGRAM
from shardwright.devices import DEFAULT_DEVICE, DEVICES, RESERVE
from shardwright.errors import UserError, reported
from shardwright.plugins import load_plugins
from shardwright.store.url_path import AnyPath, path_of
from shardwright.urls import is_url

_HYDRA_FLAG_PREFIXES = (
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
_DTYPE_OF_PRECISION = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PRECISION_OF_DTYPE = {dtype: precision for precision, dtype in _DTYPE_OF_PRECISION.items()}
_DTYPE_ALIASES = {"f32": "float32", "f16": "float16", **_DTYPE_OF_PRECISION}


def positive(kind: type) -> Callable[[str], float]:
    """Return an argparse type for a finite number above 0. `kind` is `int` or `float`."""

    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    number.__name__ = kind.__name__  # argparse names the type in its own message.
    return number


def share(holds: Callable[[float], bool]) -> Callable[[str], float]:
    """Return an argparse type for a fraction. `holds` tests its range, and so decides whether 0 and 1 are allowed."""

    def share(text: str) -> float:
        value = float(text)
        if not holds(value):
            raise argparse.ArgumentTypeError(f"{text} is not a share between 0 and 1, such as 0.5")
        return value

    return share


def path_or_url(text: str) -> AnyPath:
    """Parse a path on disk, or a URL in a bucket."""
    try:
        return path_of(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def task_entries(words: list[str] | None) -> list[str]:
    """Return the tasks of a flag such as `--tasks`. As for lm-evaluation-harness, commas may separate them too."""
    entries: list[str] = []
    for word in words or ():
        is_one = is_url(word) or "{" in word or Path(word).exists()
        entries += [word] if is_one else filter(None, word.split(","))
    return entries


def local_path(text: str) -> Path:
    """Parse a path on disk, and refuse a URL, which `Path` would take for a folder named after its scheme."""
    if is_url(text):
        scheme = text.partition("://")[0]  # The rest may hold a secret.
        raise argparse.ArgumentTypeError(f"it must be a path on disk, not a {scheme}:// URL. Upload it afterwards")
    return Path(text)


def separator(text: str) -> str:
    """Parse `--separator`, in which a backslash escapes n, t, f or itself."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return re.sub(r"\\([ntf\\])", lambda match: {"n": "\n", "t": "\t", "f": "\f"}.get(match[1], "\\"), text)


def add_document_reading(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how files of raw text are read."""
    add = parser.add_argument
    add(
        "--text-field",
        default="text",
        metavar="NAME",
        help="the JSON field, or the CSV or Parquet column (default: text)",
    )
    add(
        "--separator",
        type=separator,
        metavar="TEXT",
        help=r"the text that separates documents in a text file, such as '\n\n'",
    )
    add("--format", choices=FORMATS, help="the format of all inputs (default: by each file's suffix)")
    add("--skip-bad", action="store_true", help="drop and count documents that cannot be read")


def add_ngram(parser: argparse.ArgumentParser) -> None:
    """Add `--ngram`, which is None unless it is given."""

    def words(text: str) -> int:
        if not 1 <= int(text) <= LONGEST_NGRAM:
            raise argparse.ArgumentTypeError(f"{text} is not from 1 to {LONGEST_NGRAM}")
        return int(text)

    description = f"texts overlap if they share so many words in a row (default: {DEFAULT_NGRAM})"
    parser.add_argument("--ngram", type=words, metavar="N", help=description)


def add_gpus(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Add the flags that describe a job's GPUs. `--gpus` is required, unless `default` describes its default."""
    parser.add_argument(
        "--gpus",
        type=positive(int),
        required=not default,
        metavar="N",
        help="the total number of GPUs" + (f" (default: {default})" if default else ""),
    )
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=DEVICES,
        default=DEFAULT_DEVICE,
        metavar="NAME",
        help=f"the GPU: %(choices)s (default: {DEFAULT_DEVICE})",
    )
    parser.add_argument(
        "--memory", type=positive(float), metavar="GIB", help="the memory of each GPU (default: the device's)"
    )
    parser.add_argument(
        "--reserve",
        type=share(lambda value: 0 <= value < 1),
        default=RESERVE,
        metavar="SHARE",
        help="the share of memory left for CUDA, NCCL and fragmentation (default: %(default)s)",
    )


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the flags that `parser` knows, and leave the rest of the command line in `sys.argv` for Hydra."""
    args, remaining = parser.parse_known_args()
    sys.argv[1:] = remaining
    for word in remaining:
        if word.startswith("-") and not word.startswith(_HYDRA_FLAG_PREFIXES):
            parser.error(f"there is no option {word}; --help lists them")
    return args


def add_model(parser: argparse.ArgumentParser, name: str = "CHECKPOINT") -> None:
    """Add the positional argument `model`, shown as `name`, and `--plugins`."""
    parser.add_argument("model", metavar=name, help="a run folder, a checkpoint, or a Hugging Face folder or name")
    add_plugins(parser)


def add_plugins(parser: argparse.ArgumentParser) -> None:
    """Add `--plugins`, whose modules are imported as they are parsed."""

    def imported(module: str) -> str:
        with reported():
            load_plugins([module])
        return module

    parser.add_argument(
        "--plugins", type=imported, nargs="+", metavar="MODULE", help="the plugins that the model needs"
    )


def dtype_name(text: str) -> str:
    """Return PyTorch's name for a number format, such as `bfloat16` for `bf16`."""
    return _DTYPE_ALIASES.get(text.lower(), text.lower())


def precision_name(text: str) -> str:
    """Return the config's name for a number format, such as `bf16` for `bfloat16`."""
    return _PRECISION_OF_DTYPE.get(dtype_name(text), text)


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--precision",
        type=precision_name,
        choices=("fp32", "bf16"),
        default="fp32",
        help="bf16 halves the memory (default: %(default)s)",
    )


def add_retrieval(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Add the group of flags for retrieval models, and return its `add_argument` so that a command can add more."""

    def count(text: str) -> int:
        return 0 if text == "0" else int(positive(int)(text))

    group = parser.add_argument_group("for a retrieval model")
    group.add_argument("--database", metavar="DIR", help="the retrieval database (default: the run's)")
    group.add_argument(
        "--neighbors",
        type=count,
        metavar="K",
        help="neighbours for each chunk (default: as in training); 0 turns retrieval off",
    )
    return group.add_argument
