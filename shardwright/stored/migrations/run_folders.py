"""Reading what a run folder of version 1 records differently. Nothing here imports torch."""

from collections.abc import Mapping
from typing import Any

from shardwright.data.blend import Blend
from shardwright.data.dataset import Source
from shardwright.data.order import Cursor


def stored_blend(stretch: Mapping[str, Any], sources: list[Source], seq_length: int) -> Blend:
    """Rebuild the blend of `sources` that an entry of data.json records.

    Version 1 recorded no cursors, because it began the blend anew at each start.
    """
    if "cursors" not in stretch:
        return Blend.begin(sources, seq_length, stretch["seed"])
    return Blend(sources, [Cursor(**cursor) for cursor in stretch["cursors"]], stretch["blend_start"])
