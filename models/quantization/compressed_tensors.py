"""compressed-tensors, which llm-compressor writes: groups of modules, each with its own format."""

from collections.abc import Iterable
from typing import Any

from tandem.core.json_types import JsonObject
from tandem.core.model_config import ModelFile
from tandem.models.quantization.config import (
    SOURCE,
    QuantConfig,
    compile_pattern,
    integer_element,
    integer_group,
    unsupported,
)
from tandem.models.quantization.fp4 import Mxfp4Method, Nvfp4Method
from tandem.models.quantization.fp8 import Fp8Method
from tandem.models.quantization.method import QuantMethod
from tandem.models.quantization.signed_integers import IntMethod, PackedIntMethod

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",  # either of those
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)


class _Settings(ModelFile):
    format: str = "dense"
    config_groups: dict[str, JsonObject] = {}
    ignore: list[str] = []
    sparsity_config: JsonObject = {}
    transform_config: JsonObject = {}


class _Group(ModelFile):
    targets: list[str]
    format: str | None = None
    weights: JsonObject | None = None


class _Weights(ModelFile):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | str = []  # older versions write "128x128"
    actorder: str | bool = False

    @property
    def granularity(self) -> str:
        implied = {None: "tensor", -1: "channel"}.get(self.group_size, "group")
        return self.strategy or implied


class _Targets:
    """Modules by their names, or by regular expressions after `re:`."""

    def __init__(self, entries: Iterable[str], key: str) -> None:
        self.names = {entry for entry in entries if not entry.startswith("re:")}
        self.patterns = {e: compile_pattern(e, key, 3) for e in sorted(entries) if e[:3] == "re:"}

    def find(self, module: str) -> str | None:
        """The entry that fits best: its own name, or else a pattern, or else its class."""
        if module in self.names:
            return module
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
        matches = (entry for entry, pattern in self.patterns.items() if pattern.match(module))
        return next(matches, kind if kind in self.names else None)


class CompressedTensorsConfig(QuantConfig):
    """What it says of activations and the KV cache is not used."""

    flag_values = ("compressed-tensors",)

    def __init__(self, settings: dict[str, Any]) -> None:
        own = _Settings.parse(settings, SOURCE)
        if own.sparsity_config.get("format", "dense") != "dense":  # which stores its zeros
            raise unsupported("sparsity_config's format", own.sparsity_config["format"])
        if own.transform_config:
            raise unsupported("transform_config", own.transform_config)
        if own.format not in (*_FORMATS, "mixed-precision", "dense"):  # a group may have its own
            raise unsupported("format", own.format, ", ".join(_FORMATS))
        self._methods: dict[str, QuantMethod | None] = {}
        for name, entry in own.config_groups.items():
            group = _Group.parse(entry, f"{SOURCE}: {name}")
            self._methods |= dict.fromkeys(group.targets, _method(name, group, own.format))
        self._targets = _Targets(self._methods, "targets")
        self._ignored = _Targets(own.ignore, "ignore")
        self.has_quantized_weights = any(self._methods.values())

    def method_for(self, module: str) -> QuantMethod | None:
        target = None if self._ignored.find(module) else self._targets.find(module)
        return self._methods[target] if target else None


def _method(name: str, group: _Group, shared_format: str) -> QuantMethod | None:
    if group.weights is None:
        return None
    weights = _Weights.parse(group.weights, f"{SOURCE}: {name}'s weights")
    if (format := group.format or shared_format) not in _FORMATS:
        raise unsupported("format", format, ", ".join(_FORMATS))
    if weights.type not in ("int", "float"):
        raise unsupported(f"{name}'s type", weights.type, "int and float")
    if weights.type == "int":
        return _integer_method(name, weights, is_packed=format == "pack-quantized")
    if not weights.symmetric:
        raise unsupported(f"{name}'s symmetric", False, "floats without zero points")
    if weights.num_bits not in (4, 8):
        raise unsupported(f"{name}'s num_bits", weights.num_bits, "4 and 8")
    return (_fp8_method if weights.num_bits == 8 else _fp4_method)(name, weights)


def _integer_method(name: str, weights: _Weights, is_packed: bool) -> QuantMethod:
    if weights.granularity not in ("tensor", "channel", "group"):
        raise unsupported(f"{name}'s strategy", weights.strategy, "tensor, channel and group")
    size = (weights.group_size or 0) if weights.granularity == "group" else -1
    return (PackedIntMethod if is_packed else IntMethod)(
        element=integer_element(weights.num_bits, f"{name}'s num_bits"),
        group_size=integer_group(size, f"{name}'s group_size"),
        is_per_tensor=weights.granularity == "tensor",
        is_symmetric=weights.symmetric,
        is_reordered=size > 0 and weights.actorder in (True, "group", "dynamic"),
    )


def _fp8_method(name: str, weights: _Weights) -> QuantMethod:
    if weights.granularity in ("tensor", "channel"):
        return Fp8Method(block_rows=int(weights.granularity == "channel"))
    if weights.granularity == "group":
        return Fp8Method.in_blocks([1, weights.group_size or 0], f"{name}'s groups as blocks of")
    if weights.granularity != "block":
        raise unsupported(f"{name}'s strategy", weights.strategy, "tensor, channel and block")
    if isinstance(block := weights.block_structure, str):
        block = [int(n) if n.isdecimal() and len(n) < 9 else 0 for n in block.split("x")]
    return Fp8Method.in_blocks(block, f"{name}'s block_structure")


def _fp4_method(name: str, weights: _Weights) -> QuantMethod:
    found = (weights.granularity, weights.group_size)
    if found == ("group", 32):
        return Mxfp4Method(codes_name="weight_packed")
    if found == ("tensor_group", 16):
        return Nvfp4Method(
            codes_name="weight_packed", global_name="weight_global_scale", is_global_inverted=True
        )
    raise unsupported(f"{name}'s strategy and group_size", found, "MXFP4 and NVFP4")
