"""Finds the only files that `tandem plan` reads, and runs the loader's checks on them."""

import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path

from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.core.files import read_json
from tandem.core.foreign_checkpoints import refuse_gguf
from tandem.core.hub import find_config
from tandem.core.model_files import MODELOPT_CONFIG
from tandem.core.parallel import ParallelConfig
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.spec_resolution import resolve_spec

_CONFIG = "config.json"
# Settings that name other files, which may be on the cluster alone.
_UNREAD = ("tokenizer", "tokenizer_revision", "chat_template", "mtp_weights", "expert_tokens")


def for_both_roles(parallel: ParallelConfig) -> dict[str, int | None]:
    return {**parallel.settings, **{f"prefill_{name}": None for name in parallel.settings}}


def is_file(model: str) -> bool:
    return os.path.isfile(os.path.expanduser(model))


@dataclass(frozen=True)
class ModelSource:
    config: ServeConfig  # its model is a folder with only those files

    def resolve(self, **changes: object) -> EngineSpec:
        """The spec of a start on a GPU with these settings changed, but with dummy weights. Raises
        what that start would. Only the unchanged one prints the loader's notices."""
        try:
            with redirect_stderr(io.StringIO() if changes else sys.stderr):
                return resolve_spec(self.config.model_copy(update=changes), "cuda")
        except TandemError as error:
            raise TandemError(str(error).replace(f"{self.config.model}/", "")) from None

    def refusal(self) -> str | None:
        """Why the model is not served, even without the flags that it may contradict."""
        try:
            self.resolve(quantization=None, max_model_len=None, **for_both_roles(ParallelConfig()))
        except TandemError as error:
            return str(error)
        return None


@contextmanager
def open_model(config: ServeConfig) -> Iterator[ModelSource]:
    with tempfile.TemporaryDirectory() as folder:
        for name, path in _find_files(config).items():
            read_json(path)  # a damaged file is bad input, and no verdict on a model
            shutil.copyfile(path, Path(folder, name))
        local = {"model": folder, "revision": None, "load_format": "dummy"}
        local |= dict.fromkeys(_UNREAD) | {"generation_config": "auto"}
        if config.speculative == "eagle3":  # whose sizes only its own files tell
            del local["mtp_weights"]
        yield ModelSource(config.model_copy(update=local))


def _find_files(config: ServeConfig) -> dict[str, Path]:
    """By their usual names. NAME_config.json goes with NAME_hf_quant_config.json."""
    if is_file(config.model):
        path = Path(config.model).expanduser()
        refuse_gguf(config.model, [path])
        if path.suffix != ".json":
            raise TandemError(f"{path} is no .json file; name the model's {_CONFIG} or its folder")
    elif config.model.endswith(".json"):
        raise TandemError(f"there is no file {config.model}")
    else:
        path = find_config(config.model, config.revision)
    files = {_CONFIG: path}
    modelopt = path.with_name(path.name.removesuffix(_CONFIG) + MODELOPT_CONFIG)
    is_there = os.path.exists(modelopt)  # Path.exists raises if the name is too long
    return files | {MODELOPT_CONFIG: modelopt} if is_there else files
