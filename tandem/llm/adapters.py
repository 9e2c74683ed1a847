"""The adapters that an `LLM`'s calls name. Each is read at first use, and again if it changes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tandem.core.errors import RequestError, TandemError
from tandem.core.files import FileVersion, file_versions
from tandem.core.foreign_checkpoints import PEFT_CONFIG, PEFT_WEIGHTS
from tandem.core.hub import Location, find_adapter, is_folder
from tandem.engine.adapter_manager import AdapterManager
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.launch_adapters import blaming_adapter

_KEPT_PER_SLOT = 4  # adapters of earlier calls that stay in host memory


@dataclass(frozen=True)
class LoRARequest:
    """vLLM's fields. An adapter is known by its content, so the id has no effect."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] = ""  # a folder or a Hugging Face name; by default lora_name


class _Known(NamedTuple):
    folder: Path
    files: dict[Path, FileVersion]
    digest: str


class AdapterCache:
    def __init__(self, spec: EngineSpec, manager: AdapterManager) -> None:
        self._spec, self._manager = spec, manager
        self._known: dict[str, _Known] = {}  # by path, the least recently used first
        self._default = ""  # MODEL's own
        self._default_folder: LoRARequest | None = None  # if its files may change
        if (at := spec.adapters.of_model) and is_folder(at.source):
            self._default = self._find(folder := LoRARequest("", lora_path=at.source))
            self._default_folder = folder
        elif at:
            self._default = self._add("", at)

    def digests(self, requests: Sequence[LoRARequest | None]) -> list[str]:
        """The engine then holds them all."""
        found: dict[LoRARequest | None, str] = {None: self._default}
        try:
            own = self._default_folder
            if own and None in requests and Path(own.lora_path).exists():
                found[None] = self._default = self._find(own)
            for request in requests:
                if request is not None and not isinstance(request, LoRARequest):
                    raise TandemError(
                        "lora_request must be a tandem.LoRARequest, or a list of them"
                    )
                if request and request not in found:
                    found[request] = self._find(request)
        except TandemError as error:
            raise RequestError("lora_request", str(error)) from None
        finally:
            kept = max(len(found), _KEPT_PER_SLOT * self._spec.limits.adapter_slots)
            self._known = dict(list(self._known.items())[-kept:])
            self._manager.keep_only({*found.values(), *(k.digest for k in self._known.values())})
        return [found[request] for request in requests]

    def _find(self, request: LoRARequest) -> str:
        if not self._spec.limits.adapter_slots:
            raise TandemError("lora_request needs an LLM that was made with enable_lora=True")
        name, path = request.lora_name, os.fspath(request.lora_path) or request.lora_name
        known = self._known.pop(path, None)
        with blaming_adapter(name):
            if known and not is_folder(path) and known.folder.exists():  # a repository's commit
                folder = known.folder
            else:
                folder = find_adapter(path, None, self._spec.config.download_dir)
        files = file_versions([folder / PEFT_CONFIG, folder / PEFT_WEIGHTS])
        if not known or known.files != files:
            known = _Known(folder, files, self._add(name, Location(str(folder))))
        self._known[path] = known
        return known.digest

    def _add(self, name: str, at: Location) -> str:
        adapter = self._spec.read_adapter(name, at)
        if adapter.digest not in self._manager.digests:
            self._manager.add(self._manager.prepare(adapter))
        return adapter.digest
