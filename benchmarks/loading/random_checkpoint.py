"""Writes safetensors of any size by hand, since the library's writer for NumPy has no bfloat16."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tandem.models.registry import read_architecture

_ITEM_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1}


@contextmanager
def checkpoint_folder(config: Path, folder: Path | None) -> Iterator[Path]:
    """With a checkpoint of four files, unless it has one. Without a folder, a temporary one."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        if not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(config, folder / "config.json")
            write_checkpoint(folder, files=4)
        yield folder


def write_checkpoint(folder: Path, files: int, is_sparse: bool = False) -> None:
    """For the config.json in the folder, in bfloat16 or FP8. Sparse files are all zeros, and take
    no room."""
    tensors, noise = _list_tensors(folder), _noise()
    for number in range(files):
        header, end = {}, 0
        own = tensors[number * len(tensors) // files : (number + 1) * len(tensors) // files]
        for name, dtype, shape in own:
            offsets = [end, end := end + _ITEM_BYTES[dtype] * math.prod(shape)]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        with (folder / f"model-{number + 1:05}-of-{files:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, dtype, shape in () if is_sparse else own:
                data = noise[dtype]
                for remaining in range(_ITEM_BYTES[dtype] * math.prod(shape), 0, -len(data)):
                    file.write(data[:remaining])
            file.truncate(8 + len(text) + end)
            os.fsync(file.fileno())


def _list_tensors(folder: Path) -> list[tuple[str, str, tuple[int, ...]]]:
    architecture, tensors = read_architecture(folder), []
    for name, shape in architecture.weight_shapes().items():
        if architecture.quantization and (method := architecture.quantization.layer_method(name)):
            for own, rule in method.tensor_rules(*shape).items():
                tensors.append((name.removesuffix("weight") + own, rule.types[0], rule.shapes[0]))
        else:
            tensors.append((name, "BF16", shape))
    return tensors


def _noise() -> dict[str, memoryview]:
    floats = np.random.default_rng(0).standard_normal(1 << 22, np.float32) / 64
    halves = (floats.view(np.uint32) >> 16).astype(np.uint16)
    codes = halves.astype(np.uint8) & 0xBF  # of which none is FP8's NaN
    arrays = {"F32": np.abs(floats), "BF16": halves, "F8_E4M3": codes}
    return {dtype: array.view(np.uint8).data for dtype, array in arrays.items()}
