"""Finding the tensors in a pickle from `paddle.save`, without loading them or running its code.

One pass copies the pickle's instructions, and only notes where each run of bytes lies. The small
pickle that results is loaded with stubs for the few names that NumPy and Paddle write.
Nothing is imported for it, and any other name is refused.
"""

import io
import math
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tandem.core.errors import TandemError, short_repr
from tandem.models.loader.pickle_limits import check_pickle
from tandem.models.loader.stored_tensor import (
    NUMPY_TYPES,
    Span,
    StoredTensor,
    damaged_file_error,
    file_version,
)

_SLICES_KEY = "UnpackBigParamInfor@@"  # under protocols 2 and 3, arrays of over 1 GiB are cut up
_MAX_NAME_BYTES = 1024
_SIZE_WIDTHS = {  # of the instructions that carry an array's values
    pickle.SHORT_BINBYTES: 1,
    pickle.BINBYTES: 4,
    pickle.BINBYTES8: 8,
    pickle.BYTEARRAY8: 8,
    pickle.BINUNICODE: 4,
}


def read_pdparams_header(file: io.BufferedReader) -> list[StoredTensor]:
    path, version = Path(file.name), file_version(file)
    try:
        content = _Unpickler(path, *_strip_values(file, version[0])).load()
        if not isinstance(content, dict):
            raise TandemError(f"{path} holds no state dict")
        tensors = {}
        for name, value in content.items():
            if isinstance(value, tuple) and len(value) == 2:  # with the tensor's name in Paddle
                value = value[1]
            if isinstance(name, str) and isinstance(value, _Array) and isinstance(value.span, Span):
                tensors[name] = value.to_stored_tensor(path, version, str(name))
        for name, slicing in content.get(_SLICES_KEY, {}).items():
            slices = [tensors.pop(part) for part in slicing["slices"]]
            tensors[name] = _join_slices(slices, str(name), _checked_shape(slicing["OriginShape"]))
        return list(tensors.values())
    except (TandemError, OSError):
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise damaged_file_error(path, str(error)[:100] or type(error).__name__) from error


class _Text(str):
    """Protocol 2 has no bytes. Whether a string is a name or an array's values shows later."""

    span: Span


def _strip_values(file: io.BufferedReader, file_size: int) -> tuple[bytes, list[Span | _Text]]:
    """The pickle with each run of bytes replaced by an index, and the list of those runs."""
    if file.peek(1)[:1] != pickle.PROTO:
        raise ValueError("not a pickle of protocol 2 to 5")
    widths = {op.code.encode("latin-1"): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
    opcodes, runs = bytearray(), list[Span | _Text]()
    while (code := file.read(1)) != pickle.STOP:
        if not code:
            raise ValueError("it ends too early")
        if code in _SIZE_WIDTHS:
            opcodes += pickle.BININT + len(runs).to_bytes(4, "little") + pickle.BINPERSID
            runs.append(_skip_run(file, code, file_size))
        elif code == pickle.FRAME:  # its length would no longer hold
            file.read(8)
        elif (width := widths.get(code, -1)) >= 0:
            opcodes += code + file.read(width)
        elif code in (pickle.SHORT_BINUNICODE, pickle.LONG1):
            size = file.read(1)
            opcodes += code + size + file.read(int.from_bytes(size))
        elif code == pickle.GLOBAL:
            opcodes += code + file.readline(_MAX_NAME_BYTES) + file.readline(_MAX_NAME_BYTES)
        else:
            raise ValueError(f"at byte {file.tell():,}")
    check_pickle(stripped := bytes(opcodes + pickle.STOP))
    return stripped, runs


def _skip_run(file: io.BufferedReader, code: bytes, file_size: int) -> Span | _Text:
    size = int.from_bytes(file.read(_SIZE_WIDTHS[code]), "little")
    offset = file.tell()
    if offset + size > file_size:
        raise ValueError("it ends too early")
    run: Span | _Text = Span(offset, size)
    if code == pickle.BINUNICODE:
        run = _Text(file.read(min(size, _MAX_NAME_BYTES)), errors="replace")
        run.span = Span(offset, size, size)
    file.seek(offset + size)
    return run


@dataclass
class _DType:
    code: str
    order: str = "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def name(self) -> str:
        names = {f"<{code}": name for name, code in NUMPY_TYPES.items()}
        return names.get(self.order + self.code) or short_repr(self.order + self.code)


@dataclass
class _Array:
    span: Any = None  # a list, if it holds objects
    dtype: Any = None
    shape: Any = ()
    is_column_major: bool = False

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, self.dtype, self.is_column_major, self.span = state

    def to_stored_tensor(self, path: Path, version: tuple[int, int], name: str) -> StoredTensor:
        span, shape, dtype = self.span, _checked_shape(self.shape), self.dtype.name()
        if dtype in NUMPY_TYPES:
            size = math.prod(shape) * int(NUMPY_TYPES[dtype][1])
            if not size <= span.size <= (size if span.text_size is None else 2 * size):
                raise ValueError(f"{name} has {span.size:,} bytes for shape {list(shape)}")
            span = span._replace(size=size)
        return StoredTensor(path, version, name, shape, dtype, (span,), bool(self.is_column_major))


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, opcodes: bytes, runs: list[Span | _Text]) -> None:
        super().__init__(io.BytesIO(opcodes))
        self._path, self._runs = path, runs

    def persistent_load(self, index: Any) -> Span | _Text:
        return self._runs[index]

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        # Made anew for each name, since a pickle can set attributes on what it is given.
        stubs: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda: OrderedDict(),
            "builtins.tuple": lambda items: tuple(items),
            "builtins.bytes": lambda: Span(0, 0),
            "_codecs.encode": lambda text, _: text.span,
            "numpy.dtype": lambda code, *_: _DType(code),
            "numpy.ndarray": lambda: None,
            "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
            "numpy.core.multiarray.scalar": lambda *_: None,
            "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: _Array(
                data, dtype, shape, order == "F"
            ),
        }
        full_name = f"{module}.{name}".replace("__builtin__.", "builtins.").replace(
            "._core.", ".core."
        )
        if full_name not in stubs:
            raise TandemError(
                f"{self._path} names {short_repr(full_name)}, which could run code and is no part "
                "of a state dict; Tandem loads only tensors, so save those alone with paddle.save"
            )
        return stubs[full_name]


def _checked_shape(sizes: Any) -> tuple[int, ...]:
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise ValueError(f"{short_repr(sizes)} is no shape")
    return tuple(sizes)


def _join_slices(slices: list[StoredTensor], name: str, shape: tuple[int, ...]) -> StoredTensor:
    is_whole = sum(math.prod(part.shape) for part in slices) == math.prod(shape)
    if not is_whole or len({part.dtype for part in slices}) != 1:
        raise ValueError(f"the slices of {name} do not make shape {list(shape)}")
    return replace(slices[0], name=name, shape=shape, spans=tuple(s.spans[0] for s in slices))
