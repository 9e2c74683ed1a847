"""Reads an adapter in PEFT's format, and checks it against the model."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandem.core.errors import TandemError
from tandem.core.foreign_checkpoints import PEFT_CONFIG, PEFT_WEIGHTS, refuse_adapter_pickle
from tandem.models.architecture import Architecture
from tandem.models.loader.checkpoint import read_header
from tandem.models.loader.finite_check import describe_non_finite, is_finite
from tandem.models.loader.stored_tensor import WEIGHT_TYPES, StoredTensor
from tandem.models.loader.weight_mapping import hf_name
from tandem.models.lora.peft_config import MERGE, PeftConfig
from tandem.models.specs.stored_layout import Rows

Bfloat16s = NDArray[np.uint16]

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_ADAPTABLE = re.compile(
    r"model\.layers\.\d+\.((self|linear)_attn\.\w*proj\w*"
    r"|mlp\.(shared_experts?\.)?(gate|up|down)_proj)\.weight"
)
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_OTHER_BASE = "so the adapter is for another base model"


class LowRank(NamedTuple):
    """What an adapter adds to a matrix: scale * b * a."""

    a: Bfloat16s  # [rank, inputs]
    b: Bfloat16s  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    digest: str  # equal only for equal content
    matrices: dict[str, LowRank]  # by the name of the model's weight

    @property
    def size(self) -> int:
        return sum(each.a.nbytes + each.b.nbytes for each in self.matrices.values())


def read_adapter(folder: Path, architecture: Architecture, max_rank: int) -> Adapter:
    """Whatever it could not apply is refused, from the headers alone where they show it."""
    config, targets = PeftConfig.read(folder), _Targets(architecture)
    pairs = {}
    for module, (a, b) in _list_pairs(folder).items():
        if members := targets.members(module, a, b):
            _check_rank(a, config.rank_of(module), max_rank)
            pairs[module] = a, b, members
    if not pairs:
        raise TandemError(f"{folder / PEFT_WEIGHTS} adapts none of this model's matrices")
    if config.covers_all_layers:
        targets.require_last_layer([name for *_, own in pairs.values() for name in own], folder)

    matrices, digest = {}, hashlib.sha256()
    for module, (a, b, members) in pairs.items():
        whole = LowRank(_read_values(a), _read_values(b), config.scale_of(module))
        for name, rows in members.items():
            matrices[name] = whole._replace(b=whole.b[rows.indices()]) if rows else whole
    for name, each in sorted(matrices.items()):
        digest.update(f"{name} {len(each.a)} {each.scale!r}\n".encode())
        digest.update(each.a.data)
        digest.update(each.b.data)
    return Adapter(digest.hexdigest(), matrices)


class _Targets:
    """The model's matrices, by the names of transformers' modules."""

    def __init__(self, architecture: Architecture) -> None:
        self._shapes, self._layout = architecture.weight_shapes(), architecture.stored
        self._layers = architecture.config.num_hidden_layers
        self._adaptable = set(filter(_ADAPTABLE.fullmatch, self._shapes))
        self._members: defaultdict[str, dict[str, Rows | None]] = defaultdict(dict)
        for name in self._adaptable:
            self._members[name][name] = None
            for module, rows in self._layout.fused_in(name, self._shapes):
                self._members[f"{module}.weight"][name] = rows

    def members(self, module: str, a: StoredTensor, b: StoredTensor) -> dict[str, Rows | None]:
        """Each with its rows of B, if the module fuses several. Empty if it changes nothing."""
        name = self._layout.model_name(hf_name(f"{module}.weight"))
        members = self._members.get(name)
        if not members:
            # A module that training never reached, such as a vision tower's, has zeros in B.
            if name.startswith(self._layout.unused) or not b.read().any():
                return {}
            raise TandemError(f"{a.path} has {a.name}, {self._why_not(name)}")
        shapes = [self._shapes[member] for member in members]
        expected, found = [sum(rows for rows, _ in shapes), shapes[0][1]], [b.shape[0], a.shape[1]]
        if found != expected:
            raise TandemError(
                f"{a.path}: {module} has shape {found}, but {expected} in this model, {_OTHER_BASE}"
            )
        return members

    def require_last_layer(self, adapted: list[str], folder: Path) -> None:
        """A smaller base may have the same widths."""

        def by_kind(names: list[str] | set[str]) -> list[tuple[str, int]]:
            return [(match[2], int(match[1])) for match in map(_LAYER.match, names) if match]

        own = by_kind(adapted)
        kinds, last = {kind for kind, _ in own}, max(layer for _, layer in own)
        if last < max(layer for kind, layer in by_kind(self._adaptable) if kind in kinds):
            raise TandemError(
                f"{folder / PEFT_CONFIG} targets every layer, but the adapter has {last + 1} and "
                f"this model {self._layers}, {_OTHER_BASE}"
            )

    def _why_not(self, name: str) -> str:
        if ".experts" in name:
            return f"and Tandem applies no adapter to experts; {MERGE}"
        layer = _LAYER.match(name)
        if layer and int(layer[1]) >= self._layers:
            return f"but this model has {self._layers} layers, {_OTHER_BASE}"
        if layer and name not in self._shapes:
            return f"but this model has no such matrix, {_OTHER_BASE}"
        return (
            f"and Tandem adapts only the decoder's attention and dense feed-forward layers; {MERGE}"
        )


def _list_pairs(folder: Path) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """Each module's A and B."""
    if not (path := folder / PEFT_WEIGHTS).exists():
        refuse_adapter_pickle(folder)
        raise TandemError(f"{folder} has no {PEFT_WEIGHTS}")
    halves: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in read_header(path):
        if not (match := _TENSOR.fullmatch(tensor.name)):
            raise TandemError(f"{path} has {tensor.name}, which Tandem does not apply; {MERGE}")
        if tensor.dtype not in WEIGHT_TYPES:
            raise TandemError(f"{path}: {tensor.name} is {tensor.dtype}, not BF16, F16 or F32")
        if halves[match[1]].setdefault(match[2], tensor) is not tensor:
            raise TandemError(f"{path} has two lora_{match[2]} for {match[1]}")
    for module, pair in halves.items():
        if missing := {"A", "B"} - pair.keys():
            raise TandemError(f"{path} lacks lora_{missing.pop()} of {module}")
        a, b = pair["A"].shape, pair["B"].shape
        if min(len(a), len(b)) < 2 or a[0] != b[1] or 0 in a + b:  # as a sharded trainer may save
            raise TandemError(
                f"{path}: {module} has a lora_A of {list(a)}, and lora_B of {list(b)}"
            )
    return {module: (pair["A"], pair["B"]) for module, pair in halves.items()}


def _check_rank(a: StoredTensor, configured: int, max_rank: int) -> None:
    if a.shape[0] != configured or len(a.shape) > 2:
        raise TandemError(
            f"{a.path}: {a.name} has shape {list(a.shape)}, but {PEFT_CONFIG} gives it the rank "
            f"{configured}; use the {PEFT_CONFIG} that was saved with these weights"
        )
    if configured > max_rank:
        raise TandemError(
            f"{a.path}: {a.name} has the rank {configured}, but --max-lora-rank is {max_rank}; "
            "raise that"
        )


def _read_values(tensor: StoredTensor) -> Bfloat16s:
    """Rounded to the nearest, with ties to even."""
    if not is_finite(values := tensor.read()):
        raise TandemError(f"{tensor.path}: {tensor.name} {describe_non_finite(values)}")
    if values.dtype == np.uint16:
        return values
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
