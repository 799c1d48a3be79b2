"""Turn a Megatron-LM launch script, or a log of its run, into an experiment file. A script is read, and never run.

  shardwright from_megatron train_llama.sh TOKENIZER=/models/llama > my_conf/exp/llama.yaml
  shardwright from_megatron slurm-1234.out > my_conf/exp/llama.yaml
  shardwright train --config-dir my_conf +exp=llama

A log has the list of arguments that Megatron-LM prints at start, so it works however the script has built them.
Flags without an equivalent are listed at the top of the file and on the terminal. ??? marks a key for you to fill in.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import yaml

from shardwright.convert.megatron.experiment import USE_THE_LOG, experiment_keys
from shardwright.convert.megatron.flags import Flags
from shardwright.convert.megatron.printed import printed_arguments
from shardwright.convert.megatron.script import training_words
from shardwright.errors import UserError, reported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "script", type=Path, metavar="SCRIPT_OR_LOG", help="a shell script that calls pretrain*.py, or its output"
    )
    parser.add_argument(
        "variables",
        nargs="*",
        metavar="NAME=VALUE",
        help="a value for one of the script's variables; give $1 as 1=VALUE",
    )
    args = parser.parse_args()
    for word in args.variables:
        if "=" not in word:
            parser.error(f"{word} is not NAME=VALUE")
    with reported():
        flags = _read_flags(args.script, dict(word.split("=", 1) for word in args.variables))
        try:
            keys = experiment_keys(flags, str(args.script))
        except UserError:
            raise
        except (TypeError, ValueError, AttributeError, ZeroDivisionError, IndexError) as error:
            raise UserError(f"a flag in {args.script} has a value of the wrong kind ({error}). Mend it.") from None
    notes = _notes(flags)
    print("# @package _global_", *notes, _as_yaml(keys), sep="\n", end="")
    if not sys.stdout.isatty():
        print(*notes, sep="\n", file=sys.stderr)


def _read_flags(path: Path, variables: dict[str, str]) -> Flags:
    """Read the flags from a log if the file is one, and otherwise from a script with these values for its variables."""
    text = path.read_text("utf-8-sig", "replace")
    printed = printed_arguments(text, str(path))
    if printed is not None:
        if variables:
            raise UserError(f"{path} is a log, which has no variables. Leave {next(iter(variables))}= out.")
        return Flags.from_printed(printed)
    calls = training_words(text, variables)
    if len(calls) != 1:
        how_many = f"{len(calls)} different calls" if calls else "no call"
        raise UserError(
            f"{path} has {how_many} of a pretrain*.py that can be read without running it. Give {USE_THE_LOG}."
        )
    return Flags.from_words(calls[0])


def _notes(flags: Flags) -> list[str]:
    """Return YAML comments that list the flags which the experiment does not reflect."""
    sections = {
        "These change the model, and the one below lacks them": flags.model_changes,
        "Not read; give a variable as NAME=VALUE, or give the log of a run in place of the script": (
            flags.unreadable_notes()
        ),
        "These have no equal": flags.without_equivalent(),
        "These are not needed": [" ".join(flags.needless())],
    }
    notes = []
    for title, lines in sections.items():
        if any(lines):
            notes.append(f"# {title}:")
            # Escaping keeps a line break in the script's text from ending the comment.
            notes += [f"#   {ascii(line)[1:-1]}" for line in lines]
    return notes


def _as_yaml(keys: dict[str, Any]) -> str:
    """Nest the dotted keys, and format them as an experiment file."""
    nested: dict[str, Any] = {"defaults": [{"override /model": None}, {"override /data": "own"}]}
    for key, value in keys.items():
        section, _, name = key.rpartition(".")
        if section:
            nested.setdefault(section, {})[name] = value
        else:
            nested[name] = value
    return yaml.safe_dump(nested, sort_keys=False)


if __name__ == "__main__":
    main()
