"""Making a file or folder appear whole, or not at all."""

import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardwright.errors import UserError
from shardwright.files import locked, sync


@contextmanager
def published(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a path at which to make a file or folder. It is synced and renamed to `path` if the block succeeds.

    `overwrite` replaces a file with a file, or a folder and all in it with a folder.
    """
    path = path.resolve()  # The work must be done on the file system that a link leads to.
    _check_free(path, overwrite)
    with ExitStack() as cleanup:
        # SIGTERM is treated like Ctrl-C, since a scheduler's would otherwise leave gigabytes in a hidden folder.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        cleanup.callback(signal.signal, signal.SIGTERM, previous_handler)
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
            elif not folder.is_dir():
                raise UserError(f"{folder} is a file, so it cannot hold {path.name}. Choose another name.")
        new, old = cleanup.enter_context(_scratch(path))
        _check_free(path, overwrite)  # `_scratch` may have restored what a killed process had moved away.
        yield new
        for written in (*new.rglob("*"), new):
            sync(written)
        _check_free(path, overwrite)
        if path.exists() and path.is_dir() != new.is_dir():
            raise UserError(f"{path} is a {'folder' if path.is_dir() else 'file'}. Choose another name.")
        if overwrite and path.is_dir():
            path.rename(old)
        new.replace(path)
        sync(path.parent)


@contextmanager
def _scratch(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield hidden places for the new version of `path` and for the old one.

    They are the same each time, so what a killed process has left there is cleared by the next.
    """
    folder = path.with_name(f".{path.name}.partial")
    new = folder / path.name
    old = folder / f"{path.name}.old"
    lock = folder / f"{path.name}.lock"

    def clear() -> None:
        """Put the old version back unless it has been replaced, and remove whatever else is left."""
        if old.exists() and not path.exists():
            old.rename(path)
        for leftover in (new, old):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            leftover.unlink(missing_ok=True)

    with ExitStack() as after_unlock, ExitStack() as while_locked:
        busy = f"another process is writing {path}. Wait for it, or choose another name."
        while_locked.enter_context(locked(lock, busy))
        # These two run once the lock file is closed, since NFS would keep it in the folder until then.
        after_unlock.callback(_remove_if_empty, folder)
        after_unlock.callback(lock.unlink, missing_ok=True)
        while_locked.callback(clear)
        clear()
        yield new, old


def is_occupied(path: Path) -> bool:
    """Tell whether `path` is a file, or a folder that is not empty."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def _check_free(path: Path, overwrite: bool) -> None:
    if not overwrite and is_occupied(path):
        raise UserError(f"{path} exists already. Move it away, or choose another name.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
