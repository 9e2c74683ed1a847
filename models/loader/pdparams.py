"""Finding the tensors in a pickle from `paddle.save`, without loading them or running its code.

One pass copies the pickle's instructions, and only notes where each run of bytes lies. The small
pickle that results is loaded with stand-ins for the few names that NumPy and Paddle write.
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
from tandem.models.loader.stored_tensor import NUMPY_TYPES, Span, Stored, damaged, version_of

_SLICED = "UnpackBigParamInfor@@"  # under protocols 2 and 3, arrays of over 1 GiB are cut up
_LONGEST_NAME = 1024
_SIZE_WIDTHS = {  # of the instructions that carry an array's values
    pickle.SHORT_BINBYTES: 1,
    pickle.BINBYTES: 4,
    pickle.BINBYTES8: 8,
    pickle.BYTEARRAY8: 8,
    pickle.BINUNICODE: 4,
}


def pickled_tensors(file: io.BufferedReader) -> list[Stored]:
    path, version = Path(file.name), version_of(file)
    try:
        content = _Unpickler(path, *_outline(file, version[0])).load()
        if not isinstance(content, dict):
            raise TandemError(f"{path} holds no state dict")
        tensors = {}
        for name, value in content.items():
            if isinstance(value, tuple) and len(value) == 2:  # with the tensor's name in Paddle
                value = value[1]
            if isinstance(name, str) and isinstance(value, _Array) and isinstance(value.span, Span):
                tensors[name] = value.stored(path, version, str(name))
        for name, cuts in content.get(_SLICED, {}).items():
            slices = [tensors.pop(part) for part in cuts["slices"]]
            tensors[name] = _joined(slices, str(name), _shape(cuts["OriginShape"]))
        return list(tensors.values())
    except (TandemError, OSError):
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise damaged(path, str(error)[:100] or type(error).__name__) from error


class _Text(str):
    """Protocol 2 has no bytes. Whether a string is a name or an array's values shows later."""

    span: Span


def _outline(file: io.BufferedReader, file_size: int) -> tuple[bytes, list[Span | _Text]]:
    """The pickle with each run of bytes replaced by its place in the list."""
    if file.peek(1)[:1] != pickle.PROTO:
        raise ValueError("not a pickle of protocol 2 to 5")
    widths = {op.code.encode("latin-1"): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
    outline, runs = bytearray(), list[Span | _Text]()
    while (code := file.read(1)) != pickle.STOP:
        if not code:
            raise ValueError("it ends too early")
        if code in _SIZE_WIDTHS:
            outline += pickle.BININT + len(runs).to_bytes(4, "little") + pickle.BINPERSID
            runs.append(_skip_run(file, code, file_size))
        elif code == pickle.FRAME:  # its length would no longer hold
            file.read(8)
        elif (width := widths.get(code, -1)) >= 0:
            outline += code + file.read(width)
            # The unpickler makes a table as long as the highest index.
            if code == pickle.LONG_BINPUT and int.from_bytes(outline[-4:], "little") > len(outline):
                raise ValueError(f"at byte {file.tell():,}")
        elif code in (pickle.SHORT_BINUNICODE, pickle.LONG1):
            size = file.read(1)
            outline += code + size + file.read(int.from_bytes(size))
        elif code == pickle.GLOBAL:
            outline += code + file.readline(_LONGEST_NAME) + file.readline(_LONGEST_NAME)
        else:
            raise ValueError(f"at byte {file.tell():,}")
    return bytes(outline + pickle.STOP), runs


def _skip_run(file: io.BufferedReader, code: bytes, file_size: int) -> Span | _Text:
    size = int.from_bytes(file.read(_SIZE_WIDTHS[code]), "little")
    offset = file.tell()
    if offset + size > file_size:
        raise ValueError("it ends too early")
    run: Span | _Text = Span(offset, size)
    if code == pickle.BINUNICODE:
        run = _Text(file.read(min(size, _LONGEST_NAME)), errors="replace")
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

    def stored(self, path: Path, version: tuple[int, int], name: str) -> Stored:
        span, shape, dtype = self.span, _shape(self.shape), self.dtype.name()
        if dtype in NUMPY_TYPES:
            size = math.prod(shape) * int(NUMPY_TYPES[dtype][1])
            if not size <= span.size <= (size if span.text_size is None else 2 * size):
                raise ValueError(f"{name} has {span.size:,} bytes for shape {list(shape)}")
            span = span._replace(size=size)
        return Stored(path, version, name, shape, dtype, (span,), bool(self.is_column_major))


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, outline: bytes, runs: list[Span | _Text]) -> None:
        super().__init__(io.BytesIO(outline))
        self._path, self._runs = path, runs

    def persistent_load(self, index: Any) -> Span | _Text:
        return self._runs[index]

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        # Made anew for each name, since a pickle can set attributes on what it is given.
        stand_ins: dict[str, Callable[..., Any]] = {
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
        wanted = f"{module}.{name}".replace("__builtin__.", "builtins.").replace(
            "._core.", ".core."
        )
        if wanted not in stand_ins:
            raise TandemError(
                f"{self._path} names {short_repr(wanted)}, which could run code and is no part of a "
                "state dict; Tandem loads only tensors, so save those alone with paddle.save"
            )
        return stand_ins[wanted]


def _shape(sizes: Any) -> tuple[int, ...]:
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise ValueError(f"{short_repr(sizes)} is no shape")
    return tuple(sizes)


def _joined(slices: list[Stored], name: str, shape: tuple[int, ...]) -> Stored:
    is_whole = sum(math.prod(part.shape) for part in slices) == math.prod(shape)
    if not is_whole or len({part.dtype for part in slices}) != 1:
        raise ValueError(f"the slices of {name} do not make shape {list(shape)}")
    return replace(slices[0], name=name, shape=shape, spans=tuple(s.spans[0] for s in slices))
