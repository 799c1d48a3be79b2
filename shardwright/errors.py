"""Failures that the user can mend, and how commands report them."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_SECONDS_TO_PRINT = 3
_BULLET = "\n  - "


class UserError(ValueError):
    """A failure whose message names the cause and the fix. Commands print it without a traceback."""

    exit_status = 1

    @property
    def problems(self) -> list[str]:
        """Those that `refuse` has listed, or else the message."""
        return str(self).split(_BULLET)[1:] or [str(self)]


class RankError(UserError):
    """A rank crashed, hung or was killed. Unlike a mistake, that may not happen again."""

    exit_status = os.EX_SOFTWARE


class SharedError(UserError):
    """One that all ranks raise together in mid-run, so that one message is enough."""


def refuse(heading: str, problems: Sequence[str]) -> None:
    """Raise one error that lists all `problems`, if there are any."""
    if problems:
        raise UserError(_BULLET.join([f"{heading}:", *problems]))


def missing_extra(purpose: str, extra: str, package: str) -> UserError:
    return UserError(f"{purpose} needs the `{extra}` extra. Install it with: pip install {package}")


@contextmanager
def reported(interrupted: str = "The same command goes on from what was last saved.") -> Iterator[None]:
    """Turn a user's mistake, or a refusal by the file system, into one message and an exit status.

    `interrupted` says where Ctrl-C leaves the user.
    """
    try:
        yield
    except UserError as error:
        # Under torchrun or srun, only what all ranks meet gets here, and one on each host says so.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {error}", file=sys.stderr)
        else:
            time.sleep(_SECONDS_TO_PRINT)  # the launcher kills all ranks when the first exits
        sys.exit(error.exit_status)
    except OSError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print(f"Interrupted. {interrupted}".strip(), file=sys.stderr)
        sys.exit(130)
