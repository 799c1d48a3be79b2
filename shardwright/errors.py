"""Failures that the user can fix, and how commands report them."""

import errno
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_SECONDS_TO_PRINT = 3
_BULLET = "\n  - "
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_LOGIN = re.compile(r"(https?://)[^\s/]*@|(://)[^\s/:]*:[^\s/]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*[^\s'\".,:)]")


def redacted(text: str) -> str:
    """Return `text` without the passwords and queries of the URLs in it."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1\2", text))


class UserError(ValueError):
    """A failure whose message names the cause and the fix. Commands print it without a traceback."""

    exit_status = 1

    def __init__(self, message: object) -> None:
        super().__init__(redacted(str(message)))  # The message may quote the command line, or a library's error.

    @property
    def problems(self) -> list[str]:
        """Return the problems that `refuse` listed in this error, or else its whole message as the only one."""
        return str(self).split(_BULLET)[1:] or [str(self)]


class TransientError(UserError):
    """A server, a file system or a node has failed. Unlike a mistake, that may not happen again, so a job requeues."""


class RankError(TransientError):
    """A rank crashed, hung or was killed."""

    exit_status = os.EX_SOFTWARE


class SharedError(UserError):
    """An error that all ranks raise together in mid-run, so that one message is enough."""


class SharedTransientError(SharedError, TransientError):
    """An error that all ranks raise together, and that may not happen again."""


def is_transient(error: BaseException) -> bool:
    """Tell whether starting again may get past `error`. A full disk stays full, so it is not transient."""
    if isinstance(error, UserError) and isinstance(error.__context__, TransientError):
        return True  # This error only adds where the transient one happened.
    if isinstance(error, OSError):
        return error.errno not in _FULL_DISK
    return isinstance(error, TransientError)


def shared_error(message: str, cause: BaseException) -> SharedError:
    """Return an error for all ranks to raise, which is transient if its `cause` is."""
    return SharedTransientError(message) if is_transient(cause) else SharedError(message)


def refuse(heading: str, problems: Sequence[str]) -> None:
    """Raise one error that lists all `problems`, if there are any."""
    if problems:
        raise UserError(_BULLET.join([f"{heading}:", *problems]))


def missing_extra(purpose: str, extra: str, package: str) -> UserError:
    """Return the error for a feature whose optional dependency is not installed."""
    return UserError(f"{purpose} needs the `{extra}` extra. Install it with: pip install {package}")


@contextmanager
def reported(interrupted: str = "The same command goes on from what was last saved.") -> Iterator[None]:
    """Turn a user's mistake, or a refusal by the file system, into one message and an exit status.

    `interrupted` is printed after Ctrl-C, and says how to go on.
    """
    try:
        yield
    except UserError as error:
        # Under torchrun or srun, only errors that all ranks raise get here, and one rank per host prints them.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {error}", file=sys.stderr)
        else:
            time.sleep(_SECONDS_TO_PRINT)  # The launcher kills all ranks when the first exits.
        sys.exit(error.exit_status)
    except OSError as error:
        advice = ". Free some space there, and repeat the command." if error.errno in _FULL_DISK else ""
        sys.exit(f"error: {redacted(str(error))}{advice}")
    except KeyboardInterrupt:
        print(f"Interrupted. {interrupted}".strip(), file=sys.stderr)
        sys.exit(130)
