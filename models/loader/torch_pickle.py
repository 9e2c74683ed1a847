"""Finding the tensors in a file from `torch.save`, without loading them or running its code.

It is a zip archive: one pickle describes the tensors, and each storage's bytes are a member that is
not compressed. The pickle is loaded with stubs for the few names that a state dict has. Nothing is
imported for it, and any other name is refused.
"""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tandem.core.errors import TandemError, short_repr
from tandem.models.loader.pickle_limits import check_pickle
from tandem.models.loader.stored_tensor import Span, StoredTensor, damaged_file_error, file_version

_STORAGES = {  # safetensors' name for each type, and its bytes
    "BFloat16": ("BF16", 2),
    "Half": ("F16", 2),
    "Float": ("F32", 4),
    "Double": ("F64", 8),
    "Long": ("I64", 8),
    "Int": ("I32", 4),
    "Byte": ("U8", 1),
    "Bool": ("BOOL", 1),
}
_MEMBER_HEADER = struct.Struct("<26xHH")  # it ends in the lengths of the two fields that follow it
_MAX_PICKLE_BYTES = 1 << 20  # enough for 10,000 tensors


class _Storage(NamedTuple):
    dtype: str
    item_bytes: int
    key: str


class _View(NamedTuple):
    storage: _Storage
    first: int  # in values
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _StateDict(dict[Any, Any]):
    """Unlike a plain dict, it takes the `_metadata` attribute that a module's has."""


def read_torch_header(file: io.BufferedReader) -> list[StoredTensor]:
    path = Path(file.name)
    if file.peek(1)[:1] == pickle.PROTO:
        raise TandemError(f"{path} has the format of PyTorch before 1.6; save it as safetensors")
    try:
        archive = zipfile.ZipFile(file)
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
            raise TandemError(f"{path} is big-endian; save it as safetensors")
        described = archive.open(members["data.pkl"]).read(_MAX_PICKLE_BYTES)
        check_pickle(described)
        content = _Unpickler(path, described).load()
        if not (isinstance(content, dict) and all(isinstance(v, _View) for v in content.values())):
            raise TandemError(f"{path} holds more than a state dict; save the tensors alone")
        return [
            _locate(file, members["data/" + view.storage.key], str(name), view)
            for name, view in content.items()
        ]
    except (TandemError, OSError):
        raise
    except Exception as error:  # a damaged archive or pickle can fail in any way
        raise damaged_file_error(path, str(error)[:100] or type(error).__name__) from error


def _locate(
    file: io.BufferedReader, member: zipfile.ZipInfo, name: str, view: _View
) -> StoredTensor:
    path, (dtype, item_bytes, _), shape = Path(file.name), view.storage, tuple(view.shape)
    if not all(isinstance(number, int) and number >= 0 for number in (view.first, *shape)):
        raise ValueError(f"{name} has no shape")
    is_column_major = not _is_dense(shape, view.strides)
    is_scattered = is_column_major and not _is_dense(shape[::-1], view.strides[::-1])
    if is_scattered or member.compress_type != zipfile.ZIP_STORED:
        raise TandemError(f"{path}: {name} is strided or compressed; save it as safetensors")
    skipped, size = view.first * item_bytes, math.prod(shape) * item_bytes
    if skipped + size > member.file_size:
        raise ValueError(f"{name} has {member.file_size:,} bytes for shape {list(shape)}")
    file.seek(member.header_offset)
    fields = sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size)))
    span = Span(file.tell() + fields + skipped, size)
    return StoredTensor(path, file_version(file), name, shape, dtype, (span,), is_column_major)


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether its values lie end to end, with the last axis running fastest."""
    axes = enumerate(zip(shape, strides, strict=True), 1)
    return all(size == 1 or stride == math.prod(shape[after:]) for after, (size, stride) in axes)


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path

    def persistent_load(self, reference: Any) -> _Storage:
        _, kind, key, *_ = reference
        return _Storage(*_STORAGES[kind], key)

    def find_class(self, module: str, name: str) -> Any:
        # Made anew for each name, since a pickle can set attributes on what it is given.
        stubs: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda: _StateDict(),
            "torch._utils._rebuild_tensor_v2": lambda *fields: _View(*fields[:4]),
            "torch._utils._rebuild_parameter": lambda view, *_: view,
        }
        known = stubs | {f"torch.{kind}Storage": kind for kind in _STORAGES}
        if (full_name := f"{module}.{name}") not in known:
            raise TandemError(
                f"{self._path} names {short_repr(full_name)}, which Tandem does not load, since a "
                "pickle can run code; save the tensors alone, as safetensors"
            )
        return known[full_name]
