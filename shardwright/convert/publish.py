"""Making a file or folder appear whole, or not at all."""

import secrets
import shutil
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardwright.errors import UserError
from shardwright.files import locked, sync
from shardwright.store.folders import BucketStore, in_order, transfers_for
from shardwright.store.lease import Lease
from shardwright.store.url_path import AnyPath, UrlPath

UNFINISHED = ".unfinished-export"  # A folder in a bucket has this file while it is being filled.
# A reader takes a folder for a model once it has one of these files.
_HEADS = ("config.json", "adapter_config.json", "checkpoint.json", "latest_checkpointed_iteration.txt")


@contextmanager
def published(path: AnyPath, overwrite: bool = False) -> Iterator[AnyPath]:
    """Yield a path at which to make a file or folder. It is moved to `path` if the block succeeds.

    `overwrite` replaces a file with a file, or a folder and all in it with a folder.
    """
    path = path.resolve()  # The work must be done on the file system that a link leads to.
    _check_free(path, overwrite)
    with ExitStack() as cleanup:
        # SIGTERM is treated like Ctrl-C, since a scheduler's would otherwise leave gigabytes in a hidden folder.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        cleanup.callback(signal.signal, signal.SIGTERM, previous_handler)
        if isinstance(path, UrlPath):
            yield cleanup.enter_context(_copied(path, overwrite))
        else:
            yield cleanup.enter_context(_renamed(path, overwrite))


@contextmanager
def _copied(path: UrlPath, overwrite: bool) -> Iterator[UrlPath]:
    """Make the new version in a hidden folder of the bucket, and have the server copy it into place, its head last.

    So an old version stays whole until the new one is complete, and a mixture of the two never looks like a model.
    """
    if len(path.key.parts) < 2:
        raise UserError(f"{path} is a whole bucket. Name a place in it, such as {path}/NAME.")
    scratch = path.with_name(f".{path.name}.partial")
    attempts = scratch / "attempts"
    new = attempts / secrets.token_hex(8) / path.name
    mark = new.parent / ".mark"  # A process that takes over from this one, while it is frozen, removes this first.
    lease = Lease(scratch / "lease")
    with lease.held(f"another process is writing {path}. Wait for it, or choose another name."):
        with suppress(OSError):  # This needs rights of its own.
            scratch.abort_uploads()
        _remove(attempts.rglob(mark.name))
        _remove(attempts.rglob("*"))
        mark.touch()
        try:
            yield new
            if not mark.exists():
                raise UserError(f"another process has taken over writing {path}, since this one was silent for long.")
            _check_free(path, overwrite)
            if new.is_file():
                new.copy_to(path)
            else:
                _copy_folder(new, path)
        finally:
            with suppress(OSError):
                _remove(new.parent.rglob("*"))
    with suppress(OSError):
        lease.forget()


def _copy_folder(new: UrlPath, path: UrlPath) -> None:
    destinations = {file: path / str(file.key.relative_to(new.key)) for file in new.rglob("*")}
    heads = [file for file in destinations if file.parent == new and file.name in _HEADS]
    (path / UNFINISHED).touch()
    _remove(path / name for name in _HEADS)
    _remove(set(path.rglob("*")) - {path / UNFINISHED})
    for files in (destinations.keys() - heads, heads):
        list(in_order(lambda file: file.copy_to(destinations[file]), files, transfers_for(path)))
    (path / UNFINISHED).unlink()


def _remove(files: Iterable[UrlPath]) -> None:
    list(in_order(UrlPath.unlink, files, BucketStore.transfers))


@contextmanager
def _renamed(path: Path, overwrite: bool) -> Iterator[Path]:
    """Make the new version in a hidden folder on the disk, sync it, and rename it."""
    with ExitStack() as cleanup:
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


def is_occupied(path: AnyPath) -> bool:
    """Tell whether `path` is a file, or a folder with more than what a killed conversion has left."""
    if not path.is_dir():
        return path.exists()
    names = {entry.name for entry in path.iterdir()}
    return bool(names) and (UNFINISHED not in names or not names.isdisjoint(_HEADS))


def _check_free(path: AnyPath, overwrite: bool) -> None:
    if not overwrite and is_occupied(path):
        raise UserError(f"{path} exists already. Move it away, or choose another name.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
