"""Describing an exception from a process that has the mock driver, by the line of the model that raised it."""

import os
import re
import sysconfig
import traceback
from pathlib import Path

import torch

from shardwright.errors import UserError


def is_refusal(error: Exception) -> bool:
    """Tell whether an exception says what to do, or is the mock's own fault. Otherwise the step has crashed."""
    return isinstance(error, UserError) or "mock driver" in str(error)


def describe_failure(error: Exception) -> str:
    """Return an exception's first paragraph, and for a crash the line of the model that raised it."""
    if isinstance(error, UserError):
        return str(error)
    message = re.split(r"\n\n|\nSet TORCH", str(error).strip())[0]
    if is_refusal(error):
        return f"the mock lacks something that this step needs. That says nothing of a real GPU.\n{message}"
    # The compiler's errors keep the stack of the traced code in `real_stack`.
    stack = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    return f"{type(error).__name__}: {message}\nat {place_in(stack)}"


def place_in(stack: traceback.StackSummary) -> str:
    """Return the innermost line that belongs neither to a library nor to the checks themselves."""
    standard_library = Path(sysconfig.get_path("stdlib"))
    torch_folder = Path(torch.__file__).parent
    our_folder = Path(__file__).parents[2]
    skipped = [
        torch_folder,
        torch_folder.parent / "triton",
        Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]),
        our_folder / "verify",
        our_folder / "plan",
    ]
    for frame in reversed(stack):
        path = Path(frame.filename)
        is_standard = path.is_relative_to(standard_library) and "site-packages" not in path.parts
        if frame.line and not is_standard and not any(map(path.is_relative_to, skipped)):
            return f"{frame.filename}:{frame.lineno}: {frame.line}"
    return "PyTorch"
