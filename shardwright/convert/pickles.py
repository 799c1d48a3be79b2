"""Reading what `torch.save` and `pickle` wrote, without importing or calling anything that the file names.

Tensors are only located, and `tensors.map_saved_tensor` reads them. This module does not import torch.
"""

import io
import operator
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

from shardwright.convert.binary_files import crc32_of, open_to_read
from shardwright.errors import UserError
from shardwright.files import map_range
from shardwright.store.range_file import RangeFile
from shardwright.store.url_path import AnyPath

# A zip member's header ends with the lengths of the two fields that lie between it and the member's data.
_ZIP_HEADER = struct.Struct("<26xHH")
_DAMAGE_ERRORS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    struct.error,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    NotImplementedError,
)
_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


class Placeholder:
    """Stands in for any class or function that a pickle names, and for what calling it would return.

    It ignores all arguments, and only keeps the state that the pickle gives it.
    """

    state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    # A pickle uses these methods to call an object and to fill a container.
    __call__ = __setitem__ = append = extend = add = __init__


class SavedStorage(NamedTuple):
    """The place of a tensor's storage in a file."""

    path: AnyPath
    class_name: str  # An example is FloatStorage.
    start: int  # This and `size` are in bytes.
    size: int
    checksum: int

    def verify_checksum(self) -> None:
        with self.path.open("rb") as file:
            if crc32_of(file, self.start, self.size) != self.checksum:
                raise self.damaged()

    def damaged(self) -> UserError:
        return UserError(f"{self.path} is damaged after byte {self.start:,}. Copy it again.")

    def memory_map(self) -> memoryview:
        """Map the bytes privately into memory, which saves the copies that loading them would make."""
        return map_range(self.path, self.start, self.size)


class SavedTensor(NamedTuple):
    """A tensor in a file, described as a strided view of a storage."""

    storage: SavedStorage
    dtype_name: str  # PyTorch's, such as float32, or the storage's class name if that is an unusual one
    offset: int  # This and `stride` are in elements.
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def _locate_tensor(
    storage: SavedStorage, offset: int, shape: Iterable[int], stride: Iterable[int], dtype_name: str | None = None
) -> SavedTensor:
    """Describe a tensor of a pickle. A size that is not an integer raises a TypeError."""
    return SavedTensor(
        storage,
        dtype_name or _STORAGE_DTYPES.get(storage.class_name, storage.class_name),
        operator.index(offset),
        tuple(map(operator.index, shape)),
        tuple(map(operator.index, stride)),
    )


class _InertUnpickler(pickle.Unpickler):
    """Replaces every class and function in a pickle, either with a harmless equivalent or with a `Placeholder`."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes of what it is given, so these functions are made anew for every lookup.
        equivalents = {
            "collections.OrderedDict": OrderedDict,
            "torch.Size": tuple,
            "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, stride, *_: _locate_tensor(
                storage, offset, shape, stride
            ),
            # PyTorch saves its newer dtypes, such as fp8, this way: as an untyped storage and a dtype.
            "torch._utils._rebuild_tensor_v3": lambda storage, offset, shape, stride, _grad, _hooks, dtype, *_: (
                _locate_tensor(storage, offset, shape, stride, dtype.__name__)
            ),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
            # A tensor with attributes is saved this way. `rebuild` is itself one of these stand-ins.
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, tensor_class, args, _state: (
                rebuild(*args) if tensor_class.__name__ == "Tensor" else tensor_class()
            ),
        }
        return equivalents.get(f"{module}.{name}") or type(name, (Placeholder,), {})


class _FileSlice:
    """A range of a file's bytes that behaves as a file of its own."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file = file
        self.start = start
        self._length = length

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self._length}
        self._file.seek(self.start + max(0, origins[whence] + offset))

    def tell(self) -> int:
        return self._file.tell() - self.start

    def read(self, size: int = -1) -> bytes:
        remaining = max(0, self._length - self.tell())
        return self._file.read(remaining if size < 0 else min(size, remaining))

    def seekable(self) -> bool:
        return True


class _ArchiveUnpickler(_InertUnpickler):
    """Unpickles the zip archive that `torch.save` writes, which has a pickle and one member for every storage."""

    def __init__(self, path: AnyPath, file: _FileSlice) -> None:
        archive = zipfile.ZipFile(file)  # type: ignore[call-overload]
        self._path = path
        self._file = file
        # All members lie in one folder, whose name varies.
        self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in self._members.values()):
            raise ValueError("it was compressed after saving")
        super().__init__(io.BytesIO(archive.read(self._members["data.pkl"])))

    def persistent_load(self, storage_id: Any) -> SavedStorage:
        """Locate the storage that the pickle refers to."""
        _, storage_class, key, *_ = storage_id
        member = self._members[f"data/{key}"]
        self._file.seek(member.header_offset)
        name_length, extra_length = _ZIP_HEADER.unpack(self._file.read(_ZIP_HEADER.size))
        start = self._file.start + self._file.tell() + name_length + extra_length
        return SavedStorage(self._path, storage_class.__name__, start, member.file_size, member.CRC)


def read_torch_save(path: AnyPath, start: int = 0, length: int | None = None) -> Any:
    """Read what `torch.save` wrote to a file, or to a range of its bytes. Tensors become `SavedTensor`s."""
    with open_to_read(path) as file:
        try:
            return _ArchiveUnpickler(path, _FileSlice(file, start, length or path.stat().st_size)).load()
        except _DAMAGE_ERRORS as error:
            if length is None and not zipfile.is_zipfile(file):
                raise UserError(
                    f"{path} is truncated, or in the format of PyTorch before 1.6. "
                    "Download or copy it again, or use the model's safetensors files if it has any."
                ) from None
            raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None


def parse_torch_save(path: AnyPath, content: memoryview) -> Any:
    """Do as `read_torch_save` for bytes of `path` that are in memory. A storage's `start` then counts within those."""
    file: Any = RangeFile(lambda start, stop: content[start:stop], len(content))
    try:
        return _ArchiveUnpickler(path, _FileSlice(file, 0, len(content))).load()
    except _DAMAGE_ERRORS as error:
        raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from None


def read_pickle(path: AnyPath) -> Any:
    """Read what `pickle.dump` wrote. Objects become `Placeholder`s."""
    with open_to_read(path) as file:
        content = file.read()
    try:
        return _InertUnpickler(io.BytesIO(content)).load()
    except _DAMAGE_ERRORS as error:
        raise UserError(f"{path} is damaged ({error}). Copy it again.") from None
