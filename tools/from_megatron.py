"""Turn the flags of a Megatron-LM launch script into an experiment file. The script is read, and never run.

  python tools/from_megatron.py train_llama.sh TOKENIZER=/models/llama > my_conf/exp/llama.yaml
  python train.py --config-dir my_conf +exp=llama

Flags without an equivalent are listed at the top of the file and on the terminal. ??? marks a key for you to fill in.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import yaml

from shardwright.convert.megatron.flags import Flags, experiment
from shardwright.convert.megatron.script import training_words
from shardwright.errors import UserError, reported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", type=Path, metavar="SCRIPT", help="a shell script that calls pretrain*.py")
    parser.add_argument(
        "variables",
        nargs="*",
        metavar="NAME=VALUE",
        help="a value for one of the script's variables; give $1 as 1=VALUE",
    )
    args = parser.parse_args()
    if wrong := [word for word in args.variables if "=" not in word]:
        parser.error(f"{wrong[0]} is not NAME=VALUE")
    with reported():
        text = args.script.read_text("utf-8-sig", "replace")
        calls = training_words(text, dict(word.split("=", 1) for word in args.variables))
        if len(calls) != 1:
            raise UserError(
                f"{args.script} has {len(calls)} different calls of a pretrain*.py. Give a script with one call."
            )
        flags = Flags(calls[0])
        try:
            keys = experiment(flags, str(args.script))
        except UserError:
            raise
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise UserError(f"a flag in {args.script} has a value of the wrong kind ({error}). Mend it.") from None
    sections = {
        "These change the model, and the one below lacks them": flags.changing,
        "Left out; to read a variable, give it as NAME=VALUE": flags.unread,
        "These have no equal": flags.without_equal(),
        "These are not needed": [" ".join(flags.needless())],
    }
    notes = [f"# {line}" for title, lines in sections.items() if any(lines) for line in _listed(title, lines)]
    print("# @package _global_", *notes, _as_yaml(keys), sep="\n", end="")
    if not sys.stdout.isatty():
        print(*notes, sep="\n", file=sys.stderr)


def _listed(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(f"  {ascii(line)[1:-1]}" for line in lines)]


def _as_yaml(keys: dict[str, Any]) -> str:
    nested: dict[str, Any] = {"defaults": [{"override /model": None}, {"override /data": "own"}]}
    for key, value in keys.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return yaml.safe_dump(nested, sort_keys=False)


if __name__ == "__main__":
    main()
