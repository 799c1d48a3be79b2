"""Reading the list of all its arguments that Megatron-LM prints when it starts."""

import ast
import re
from typing import Any

from shardwright.convert.families.table import Json
from shardwright.errors import UserError

_START = re.compile(r"-{3,} arguments -{3,}")
_END = re.compile(r"-{3,} end of arguments -{3,}")
# A launcher may put a rank's label before each line, and other ranks may print in between.
_LINE = re.compile(r"(?:^|[\s:\]])(?P<name>[a-z]\w*) \.+ (?P<value>.*)")
# All releases print these, so a list without one has lost lines.
_ALWAYS_PRINTED = "adam_beta1 adam_beta2 adam_eps clip_grad fp16 hidden_dropout lr_decay_style min_lr seed weight_decay"
# These arguments are printed under other names than those of their flags.
_FLAG_NAMES = {"fp8": "fp8_format", "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank"}


def printed_arguments(log: str, where: str) -> Json | None:
    """Return the values in a log's last list of arguments by the names of their flags, or None if it has no list."""
    _, *lists = _START.split(log)
    if not lists and not _END.search(log):
        return None
    last_list, *after_end = _END.split(lists[-1] if lists else "")
    values = {}
    for line in last_list.splitlines():
        if match := _LINE.search(line):
            values[_FLAG_NAMES.get(match["name"], match["name"])] = _parse_printed(match["value"].strip())
    if not after_end or not values.keys() >= set(_ALWAYS_PRINTED.split()):
        raise UserError(
            f"{where} has only a part of Megatron-LM's list of arguments. Give all of it, from the line "
            "`--- arguments ---` to `--- end of arguments ---`."
        )
    return values


def _parse_printed(text: str) -> Any:
    """Parse a value that was printed with `str`, so that text has no quotes and an enum's member has its class."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text.removeprefix("PositionEmbeddingType.")
