"""What `torch.save` and `pickle` wrote, read without importing or calling anything that it names. No torch here."""

import io
import mmap
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.errors import UserError
from shardwright.files import refuse_pointer_at

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields between it and a member's data
_DAMAGE = (pickle.UnpicklingError, zipfile.BadZipFile, struct.error, EOFError, ValueError, LookupError, TypeError)


class Inert:
    """Stands for any class or function that a pickle names, and for what that would make. It only keeps its state."""

    state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    __call__ = __setitem__ = append = extend = add = __init__


class Storage(NamedTuple):
    path: Path
    kind: str  # such as FloatStorage
    start: int
    size: int
    checksum: int

    def check(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self.start)
            checksum = 0
            for done in range(0, self.size, 1 << 20):
                checksum = zlib.crc32(file.read(min(self.size - done, 1 << 20)), checksum)
        if checksum != self.checksum:
            raise UserError(f"{self.path} is damaged after byte {self.start:,}. Copy it again.")

    def mapped(self) -> memoryview:
        """Its bytes, as a private mapping of the file, which saves the copies of loading them."""
        before = self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), before + self.size, access=mmap.ACCESS_COPY, offset=self.start - before)
        return memoryview(pages)[before:]


class SavedTensor(NamedTuple):
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        admitted = {
            "collections.OrderedDict": OrderedDict,
            "torch.Size": tuple,
            "torch._utils._rebuild_tensor_v2": lambda *args: SavedTensor(*args[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        return admitted.get(f"{module}.{name}") or type(name, (Inert,), {})


class _ArchiveUnpickler(_Unpickler):
    def __init__(self, path: Path, part: "_Part") -> None:
        archive = zipfile.ZipFile(part)  # type: ignore[call-overload]
        self._path, self._part = path, part
        self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in self._members.values()):
            raise ValueError("it was compressed after saving")
        super().__init__(io.BytesIO(archive.read(self._members["data.pkl"])))

    def persistent_load(self, saved: Any) -> Storage:
        member = self._members[f"data/{saved[2]}"]
        self._part.seek(member.header_offset)
        fields = sum(_ZIP_HEADER.unpack(self._part.read(_ZIP_HEADER.size)))
        start = self._part.start + self._part.tell() + fields
        return Storage(self._path, saved[1].__name__, start, member.file_size, member.CRC)


class _Part:
    """Some bytes of a file, as a file of their own."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self.start, self._length = file, start, length

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        self._file.seek(self.start + max(0, offset + (0, self.tell(), self._length)[whence]))

    def tell(self) -> int:
        return self._file.tell() - self.start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self.tell())
        return self._file.read(left if size < 0 else min(size, left))

    def seekable(self) -> bool:
        return True


def read_saved(path: Path, start: int = 0, length: int | None = None) -> Any:
    """The output of `torch.save` that is the file, or that part of it. Its tensors are only located."""
    refuse_pointer_at(path)
    with path.open("rb") as file:
        try:
            return _ArchiveUnpickler(path, _Part(file, start, length or path.stat().st_size)).load()
        except (*_DAMAGE, AttributeError, NotImplementedError) as error:
            raise UserError(f"{path} is damaged, or from PyTorch before 1.6 ({error}). Copy it again.") from None


def read_pickled(path: Path) -> Any:
    refuse_pointer_at(path)
    try:
        return _Unpickler(io.BytesIO(path.read_bytes())).load()
    except (*_DAMAGE, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from None
