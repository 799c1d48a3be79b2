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
    path = path.resolve()  # so that the work is done on the file system that a link leads to
    _check_free(path, overwrite)
    with ExitStack() as cleanup:
        # A scheduler's SIGTERM would leave gigabytes in a hidden folder.
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
            elif not folder.is_dir():
                raise UserError(f"{folder} is a file, so it cannot hold {path.name}. Choose another name.")
        new, old = cleanup.enter_context(_scratch(path))
        _check_free(path, overwrite)  # which may have just got back what a killed process had moved away
        yield new
        for each in (*new.rglob("*"), new):
            sync(each)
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
    new, old, lock = folder / path.name, folder / f"{path.name}.old", folder / f"{path.name}.lock"

    def clear() -> None:
        if old.exists() and not path.exists():
            old.rename(path)
        for leftover in (new, old):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            leftover.unlink(missing_ok=True)

    with ExitStack() as cleanup, ExitStack() as held:
        held.enter_context(locked(lock, f"another process is writing {path}. Wait for it, or choose another name."))
        # Once the lock's file is closed, since NFS would keep it in the folder until then.
        cleanup.callback(_remove_if_empty, folder)
        cleanup.callback(lock.unlink, missing_ok=True)
        held.callback(clear)
        clear()
        yield new, old


def _check_free(path: Path, overwrite: bool) -> None:
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists already. Move it away, or choose another name.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
