"""The list of arguments that Megatron-LM prints when it starts, which has the value of every one."""

import ast
import re
from typing import Any

from shardwright.convert.families.table import Json
from shardwright.errors import UserError

_START = re.compile(r"-{3,} arguments -{3,}")
_END = re.compile(r"-{3,} end of arguments -{3,}")
# A launcher may put a rank's label before each line, and other ranks may print in between.
_LINE = re.compile(r"(?:^|[\s:\]])([a-z]\w*) \.+ (.*)")
# All releases print these, so a list without one has lost lines.
_ALWAYS_PRINTED = "adam_beta1 adam_beta2 adam_eps clip_grad fp16 hidden_dropout lr_decay_style min_lr seed weight_decay"
_FLAG_NAMES = {"fp8": "fp8_format", "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank"}


def printed_arguments(log: str, where: str) -> Json | None:
    """The values in the log's last list, by the names of their flags. None if it has no list."""
    _, *lists = _START.split(log)
    if not lists and not _END.search(log):
        return None
    listed, *after = _END.split(lists[-1]) if lists else [""]
    matches = filter(None, map(_LINE.search, listed.splitlines()))
    values = {_FLAG_NAMES.get(match[1], match[1]): _value(match[2].strip()) for match in matches}
    if not after or not values.keys() >= set(_ALWAYS_PRINTED.split()):
        raise UserError(
            f"{where} has only a part of Megatron-LM's list of arguments. Give all of it, from the line "
            "`--- arguments ---` to `--- end of arguments ---`."
        )
    return values


def _value(text: str) -> Any:
    """Values are printed with `str`, so text has no quotes, and a member of an enum has its class before it."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text.removeprefix("PositionEmbeddingType.")
