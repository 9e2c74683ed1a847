"""`QuantConfig`: what a checkpoint's `quantization_config` says about each matrix."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from tandem.core.errors import TandemError, short_repr
from tandem.models.quantization.method import MIN_INTEGER_GROUP, QuantMethod
from tandem.ops.quant_gemm import Element

SOURCE = "config.json: quantization_config"
ADVICE = "serve the model in bfloat16 or in a format that docs/quantization.md lists"
# The matrices that the quantized GEMM multiplies. The others are rearranged, or stay in bfloat16.
_LAYER_MATRIX = re.compile(
    r"model\.(layers|mtp_block)\.\d+\.(self_attn|mlp)\.(?!kv_b_proj).*_proj(_with_mqa)?\.weight"
)


def is_layer_matrix(name: str) -> bool:
    return bool(_LAYER_MATRIX.fullmatch(name))


class QuantConfig(ABC):
    """One maker's keys. Parsing them refuses what Tandem cannot serve."""

    flag_values: ClassVar[tuple[str, ...]]  # of --quantization that mean it; first its own name
    has_quantized_weights = True  # or else it describes only activations or the KV cache

    @abstractmethod
    def __init__(self, settings: dict[str, Any]) -> None: ...

    @abstractmethod
    def method_for(self, module: str) -> QuantMethod | None:
        """For a module such as `model.layers.0.mlp.up_proj`. None if it is not quantized."""

    @property
    def name(self) -> str:
        return self.flag_values[0]

    def layer_method(self, name: str) -> QuantMethod | None:
        """The format in which a weight is held, as far as the config tells without the files."""
        return self.method_for(name.removesuffix(".weight")) if is_layer_matrix(name) else None


class ModuleList:
    """Modules by their whole names, by some dotted parts of them, or by wildcards."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = set(entries)
        wildcards = [fnmatch.translate(name) for name in self._names if "*" in name]
        self._wildcards = re.compile("|".join(wildcards)) if wildcards else None

    def __contains__(self, module: str) -> bool:
        if not self._names:
            return False
        parts = module.split(".")
        for end in range(len(parts), 0, -1):
            if any(".".join(parts[start:end]) in self._names for start in range(end)):
                return True
        wildcards = self._wildcards
        return bool(wildcards and (wildcards.match(module) or wildcards.match(f"{module}.")))


def unsupported(key: str, value: object, supported: str = "") -> TandemError:
    hint = f" (Tandem reads {supported})" if supported else ""
    return TandemError(f"{SOURCE}: {key} {short_repr(value)} is not supported{hint}; {ADVICE}")


def compile_pattern(pattern: str, key: str, start: int = 0) -> re.Pattern[str]:
    """`start` is the length of a prefix that is no part of the expression."""
    try:
        return re.compile(pattern[start:])
    except (re.error, RecursionError, OverflowError) as error:
        raise TandemError(
            f"{SOURCE}: {key} has {short_repr(pattern)}, which is no regular expression ({error}); "
            "correct it"
        ) from None


def integer_element(bits: int, key: str = "bits") -> Element:
    if bits not in (4, 8):
        raise unsupported(key, bits, "4 and 8")
    return "int4" if bits == 4 else "int8"


def integer_group(size: int, key: str = "group_size") -> int:
    """Makers write -1 for a whole row, where a method has 0."""
    if size != -1 and (size <= 0 or size % MIN_INTEGER_GROUP or size >= 1 << 30):
        raise unsupported(key, size, f"-1 and multiples of {MIN_INTEGER_GROUP}")
    return max(size, 0)
