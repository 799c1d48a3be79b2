"""A path in a bucket, with those methods of `pathlib.Path` that a bucket can serve.

It has no `rename`, and is no `os.PathLike`. So code that needs a disk fails on it, and mypy says so beforehand.
A failed request raises an `OSError` that names the URL. fsspec has by then made a few attempts of its own.
"""

import errno
import fnmatch
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from shardwright.errors import UserError, missing_extra, redacted
from shardwright.store.range_file import RangeFile
from shardwright.urls import is_url

_READ_AHEAD_BYTES = 1 << 16
# A smaller file is uploaded with one request. S3 allows 10,000 parts, so a file may have 640 GiB.
_PART_BYTES = 1 << 26


class Status(NamedTuple):
    """What `UrlPath.stat` knows of a file."""

    st_size: int


@dataclass(frozen=True)
class UrlPath:
    """A file or folder at an fsspec URL. A folder exists for as long as it has a file."""

    scheme: str
    key: PurePosixPath  # Its first part is the bucket.

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str) -> "UrlPath":
        return UrlPath(self.scheme, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "UrlPath":
        return UrlPath(self.scheme, self.key.parent)

    def with_name(self, name: str) -> "UrlPath":
        return UrlPath(self.scheme, self.key.with_name(name))

    def absolute(self) -> "UrlPath":
        return self

    def resolve(self) -> "UrlPath":
        return self

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def _type(self) -> str | None:
        # fsspec's own `isfile` and `isdir` would take a server that is down for a file that is missing.
        with suppress(FileNotFoundError), self._request("look up") as system:
            return system.info(str(self.key))["type"]
        return None

    def stat(self) -> Status:
        with self._request("look up") as system:
            return Status(system.info(str(self.key))["size"])

    def iterdir(self) -> Iterator["UrlPath"]:
        """Yield the files and folders in this folder. One that does not exist is empty."""
        names = []
        with suppress(FileNotFoundError), self._request("list") as system:
            names = system.ls(str(self.key), detail=False)
        return self._below(names)

    def glob(self, pattern: str) -> Iterator["UrlPath"]:
        """Yield the entries of this folder whose names match. The pattern has no slash."""
        return (path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern))

    def rglob(self, pattern: str) -> Iterator["UrlPath"]:
        """Yield the files at any depth below this folder whose names match."""
        names = []
        with suppress(FileNotFoundError), self._request("list") as system:
            names = system.find(str(self.key))
        return (path for path in self._below(names) if fnmatch.fnmatchcase(path.name, pattern))

    def _below(self, listed: list[str]) -> Iterator["UrlPath"]:
        """Turn a listing into paths, without the empty object by which some tools mark the folder itself."""
        keys = {PurePosixPath(name.strip("/")) for name in listed} - {self.key}
        return (UrlPath(self.scheme, key) for key in sorted(keys))

    def read_bytes(self) -> bytes:
        with self._request("read") as system:
            return system.cat_file(str(self.key))

    def read_range(self, start: int, stop: int) -> bytes:
        """Read the bytes from `start` to `stop`, or as many of them as the file has."""
        if start == stop:
            return b""
        with self._request("read") as system:
            return system.cat_file(str(self.key), start=start, end=stop)

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        """Open the file for reading. `uploading` opens it for writing."""
        return io.BufferedReader(RangeFile(self.read_range, self.stat().st_size), _READ_AHEAD_BYTES)

    def write_bytes(self, content: bytes) -> None:
        """Create or replace the file. A reader sees all of the old contents, or all of the new."""
        with self._request("write") as system:
            system.pipe_file(str(self.key), content)

    def touch(self) -> None:
        self.write_bytes(b"")

    @contextmanager
    def uploading(self) -> Iterator["_Upload"]:
        """Yield a file whose bytes are uploaded as they are written. It appears only if the block succeeds."""
        with self._request("write") as system:
            remote = system.open(str(self.key), "wb", block_size=_PART_BYTES)
        try:
            yield _Upload(self, remote)
            with self._request("write"):
                remote.close()
        except BaseException:
            with suppress(OSError), self._request("discard"):
                remote.closed = True  # Otherwise the garbage collector would close it, and so publish a part of it.
                remote.discard()
            raise

    def copy_to(self, other: "UrlPath") -> None:
        """Have the server copy this file."""
        with other._request("write") as system:
            system.cp_file(str(self.key), str(other.key))

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing, since a folder appears with its first file."""

    def unlink(self, missing_ok: bool = True) -> None:
        """Remove the file. A bucket does not say whether it was there."""
        with suppress(FileNotFoundError), self._request("remove") as system:
            system.rm_file(str(self.key))

    def abort_uploads(self, is_ours: Callable[[str], bool] = lambda name: True) -> None:
        """Drop the multipart uploads below this folder that a kill has cut short, if their name `is_ours`.

        S3 hides them, and bills for them.
        """
        if self.scheme not in ("s3", "s3a"):
            return
        bucket, _, prefix = str(self.key).partition("/")
        with self._request("clean") as system:
            listing = system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/")
            for upload in listing.get("Uploads", []):
                if upload["Key"].startswith(f"{prefix}/") and is_ours(upload["Key"].removeprefix(f"{prefix}/")):
                    system.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    @contextmanager
    def _request(self, verb: str) -> Iterator[Any]:
        """Yield fsspec's file system, and turn whatever its server's library raises into an `OSError`."""
        system = _file_system(self)
        try:
            yield system
        except FileNotFoundError:
            if verb == "write":
                raise OSError(f"cannot write {self}: there is no bucket {self.key.parts[0]}. Create it") from None
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except Exception as error:  # The libraries' errors share no base class.
            cause = redacted(str(error)).rstrip(".") or type(error).__name__
            raise OSError(f"cannot {verb} {self} ({cause}). Check the address and your credentials") from None


class _Upload(io.RawIOBase):
    """The file that `UrlPath.uploading` yields."""

    def __init__(self, path: UrlPath, remote: Any) -> None:
        self._path = path
        self._remote = remote

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        with self._path._request("write"):
            return self._remote.write(content)

    def tell(self) -> int:
        return self._remote.tell()


def _file_system(path: UrlPath) -> Any:
    import fsspec

    try:
        # Other processes write there too, so a listing is never reused.
        return fsspec.filesystem(path.scheme, use_listings_cache=False)
    except ImportError as error:
        if path.scheme.startswith("s3"):
            raise missing_extra(str(path), "s3", "s3fs") from None
        raise UserError(f"cannot open {path}: {error}") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot open {path}: {error}") from None


AnyPath = Path | UrlPath


def path_of(location: str) -> AnyPath:
    """Parse a user's path or URL for a run, a model or an output."""
    if not is_url(location):
        return Path(location).expanduser()
    scheme, _, rest = location.partition("://")
    scheme = scheme.lower()
    bucket = rest.partition("/")[0]
    if scheme == "file":
        return Path(rest)
    # These messages leave out the rest of the URL, which may hold a secret.
    if scheme in ("http", "https") or not scheme.isalnum():
        raise UserError(f"a run or a model must be on a disk or in a bucket, such as s3://, and not at {scheme}://.")
    if ":" in bucket or "?" in rest:
        raise UserError(
            f"this {scheme}:// URL has a password, a port or a query. Give only {scheme}://BUCKET/PATH. The server and "
            "the credentials come from the environment, as in AWS_ENDPOINT_URL and AWS_ACCESS_KEY_ID."
        )
    key = PurePosixPath(rest)
    if not bucket or ".." in key.parts:
        raise UserError(f"{location} is not of the form {scheme}://BUCKET/PATH.")
    return UrlPath(scheme, key)


def sorted_by_name(paths: Iterable[AnyPath]) -> list[AnyPath]:
    return sorted(paths, key=lambda path: str(path).split("/"))


def is_within(path: AnyPath, folder: AnyPath) -> bool:
    """Tell whether `path` is `folder` or lies below it. Both must be resolved."""
    return f"{path}/".startswith(f"{str(folder).rstrip('/')}/")
