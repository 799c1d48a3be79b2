"""Reading byte ranges of files on disk or at a URL. A Git LFS pointer in the place of a file is refused here."""

import io
import itertools
import os
import stat
import time
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from shardwright.errors import TransientError, UserError, missing_extra
from shardwright.files import POINTER_SIZES, refuse_pointer
from shardwright.store.range_file import RangeFile
from shardwright.urls import is_url, set_secret_aside, signed_link_of, with_secret

RETRY_SECONDS = 120.0
LOOKUP_SECONDS = 10.0  # This is shorter, since a look-up is also what meets a mistyped address.
STALL_SECONDS = 30.0  # A web server may send nothing for this long.
_FEWEST_TRIES = 3
_HOLE = bytes(1 << 15)  # So many zeros in a row are taken for damage.


def absolute(location: str) -> str:
    """Return the name by which a run knows and stores a user's path. A URL loses its password and signature."""
    if is_url(location):
        return set_secret_aside(location).rstrip("/")
    # Symbolic links are not resolved, since one such as /data/current is the name that the user chose.
    return os.path.abspath(Path(location).expanduser())  # noqa: PTH100


def file_system(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for `url`, and the path within it."""
    import fsspec

    whole = with_secret(url)
    try:
        # A run or `prepare` may add files that this process looks for later, so a bucket's listing is never reused.
        options = _web_options(whole) if url.startswith("http") else {"use_listings_cache": False}
        return fsspec.url_to_fs(whole, **options)
    except ImportError as error:
        if url.startswith("s3"):
            raise missing_extra(url, "s3", "s3fs") from None
        raise UserError(f"cannot open {url}: {error}") from None
    except ValueError as error:
        raise UserError(f"cannot open {url}: {error}") from None


def _web_options(url: str) -> dict[str, Any]:
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    # `trust_env` reads https_proxy and .netrc. A signed link is sent as it is written, or its signature would fail.
    return {"client_kwargs": {"trust_env": True, "timeout": timeout}, "encoded": "?" in url}


def size_of(location: str) -> int | None:
    """Return a file's size, or None if there is no such file."""
    if is_url(location):
        info = look_up(location)
        return info["size"] if info else None
    try:
        status = Path(location).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def look_up(url: str) -> dict[str, Any] | None:
    """Return what fsspec knows of the file at `url`, or None if there is none. A refusal is not retried."""

    def request(system: Any, path: str) -> dict[str, Any] | None:
        try:
            return system.info(path)
        except Exception as error:
            # fsspec reports any failure of an HTTP request as a missing file, with the true one as its cause.
            cause = error.__cause__ if url.startswith("http") and error.__cause__ else error
            if _means_no_file(url, cause):
                return None
            if _is_refusal(cause):
                raise UserError(
                    f"cannot reach {url}: {_describe(cause)}. Check the address and your credentials."
                ) from None
            raise

    info = _retried(url, request, LOOKUP_SECONDS)
    if info is None or info["type"] != "file":
        return None
    if info.get("mimetype") == "text/html" and _is_folder(info.get("url", "")):
        return None
    if info["size"] is None:
        raise UserError(f"{url} has no Content-Length. Serve it uncompressed, with range requests.")
    return info


def _is_folder(final_url: object) -> bool:
    """Tell whether a web server has redirected to a folder, whose URL ends in a slash."""
    return str(final_url).partition("?")[0].endswith("/")


def _means_no_file(url: str, error: Any) -> bool:
    """Tell whether the error of a request for `url` only says that there is no such file."""
    status = getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return True
    if status != 403:
        return False
    # A link that is signed for one file is refused for the names below it, such as that of a manifest.
    link = signed_link_of(url)
    if link and url.startswith((f"{link.public}/", f"{link.public}.")) and look_up(link.public):
        return True
    return _is_folder(error.request_info.url)


def _is_refusal(error: BaseException) -> bool:
    """Tell whether asking again is in vain. A bad address and a bad certificate both raise a `ValueError`."""
    status = getattr(error, "status", None) or 0
    return isinstance(error, PermissionError | ValueError) or (400 <= status < 500 and status not in (408, 429))


def _describe(error: Any) -> str:
    """Describe an error without its `repr`, which for aiohttp has the request's headers, and so the password."""
    return f"HTTP {error.status} {error.message}" if hasattr(error, "status") else f"{type(error).__name__}: {error}"


def read_file(location: str) -> bytes:
    """Read a whole file."""
    size = size_of(location)
    if size is None:
        raise UserError(f"{location} is missing.")
    content = read_range(location, 0, size) if is_url(location) else Path(location).read_bytes()
    refuse_pointer(content, location)
    return content


def read_range(location: str, start: int, stop: int) -> bytes:
    """Read exactly these bytes of a file that is known to exist. Several threads may call this at once."""
    if start == stop:
        return b""
    content = _fetch(location, start, stop) if is_url(location) else _open(location).read(start, stop)
    if len(content) > stop - start:
        raise UserError(f"the server of {location} ignores range requests. Use another, or copy it to disk.")
    if len(content) < stop - start:
        if start == 0:
            refuse_pointer(content, location)
        raise UserError(f"{location} is cut short: it ends before byte {stop}. Copy it again.")
    return content


def read_values(location: str, start: int, stop: int, width: int, array: range) -> bytes:
    """Read bytes of an array that has no checksum, and refuse them if they touch a long run of zeros.

    `array` is the array's range of bytes in the file, and `width` the size of one of its numbers.
    """
    around = content = read_range(location, start, stop)
    if content.startswith(bytes(width)) or content.endswith(bytes(width)):
        around = read_range(location, max(start - len(_HOLE), array.start), min(stop + len(_HOLE), array.stop))
    if _HOLE in around:
        raise UserError(f"{location} is damaged: near byte {start:,} it holds nothing but zeros. Copy it again.")
    return content


def refuse_pointer_of(location: str, size: int | None) -> None:
    """Raise a `UserError` if the file is a Git LFS pointer. Only a file of a pointer's `size` is read."""
    if size is not None and size in POINTER_SIZES:
        refuse_pointer(read_range(location, 0, size), location)


def content_size(location: str) -> int | None:
    """Return the size of a file that is about to be read in ranges, or None if it is missing. Refuse a pointer."""
    size = size_of(location)
    refuse_pointer_of(location, size)
    return size


def expect_size(location: str, size: int) -> None:
    """Raise a `UserError` unless a file that is known to exist has this many bytes."""
    if is_url(location):
        actual_size = _retried(location, lambda system, path: system.size(path), RETRY_SECONDS)
    else:
        actual_size = size_of(location)
    if actual_size != size:
        refuse_pointer_of(location, actual_size)
        state = "is missing" if actual_size is None else f"has {actual_size:,} bytes, and should have {size:,}"
        raise UserError(f"{location} {state}. Copy it again.")


def open_stream(location: str, size: int) -> IO[bytes]:
    """Open a file of a known size for buffered reading."""
    if is_url(location):
        return io.BufferedReader(RangeFile(partial(read_range, location), size), 1 << 23)
    return Path(location).open("rb")


def _fetch(url: str, start: int, stop: int) -> bytes:
    # fsspec's `open` would read megabytes ahead for every small range.
    return _retried(url, lambda system, path: system.cat_file(path, start=start, end=stop), RETRY_SECONDS)


def _retried(url: str, request: Callable[[Any, str], Any], seconds: float) -> Any:
    """Call `request(file system, path)`, and retry it with exponential backoff for about `seconds`."""
    system, path = file_system(url)
    deadline = time.monotonic() + seconds
    pause = 0.1
    for tries in itertools.count(1):
        try:
            return request(system, path)
        except UserError:
            raise
        except Exception as error:  # A server that is starting up may give any answer, even "not found".
            if tries >= _FEWEST_TRIES and time.monotonic() + pause > deadline:
                raise TransientError(
                    f"could not read {url} for {seconds:.0f} s: {_describe(error.__cause__ or error)}. Check the "
                    "address, the server and your credentials."
                ) from None
        time.sleep(pause)
        pause = min(2 * pause, 5.0)


class _OpenFile:
    """A local file, read with `pread` since the page faults of a memory map are slow on cluster file systems."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self._descriptor, stop - start, start)

    def __del__(self, close: Any = os.close) -> None:
        close(self._descriptor)  # This runs once it has left the cache, and the last thread is done with it.


@lru_cache(maxsize=256)
def _open(path: str) -> _OpenFile:
    return _OpenFile(os.open(path, os.O_RDONLY))


def forget_open_files() -> None:
    """Drop the cached file descriptors, since a path may name another file by now."""
    _open.cache_clear()
