"""`QuantConfig`: what a checkpoint's `quantization_config` says about each matrix."""

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from tandem.core.errors import TandemError, short_repr
from tandem.models.quantization.method import MIN_INTEGER_GROUP, QuantMethod
from tandem.models.specs.stored_layout import AS_ASKED, StoredLayout
from tandem.ops.quant_gemm import Element

SOURCE = "config.json: quantization_config"
ADVICE = "serve the model in bfloat16 or in a format that docs/quantization.md lists"
# The matrices that the quantized GEMM multiplies. The others are rearranged, or stay in bfloat16.
_LAYER_MATRIX = re.compile(
    r"model\.(layers|mtp_block|mtp\.layers)\.\d+\.(self_attn|linear_attn|mlp|experts)\."
    r"(?!kv_b_proj|in_proj_[ab]\.).*_proj\w*\.weight"
)
_PLAIN_LAYERS = "model.layers."
# How the decoder's layers are named in a model with a tower, by transformers 5 and by 4.
_NESTED_LAYERS = ("model.language_model.layers.", "language_model.model.layers.")
_LAYERS = re.compile(r"((model|language_model)\.)+layers\.")


def is_layer_matrix(name: str) -> bool:
    return bool(_LAYER_MATRIX.fullmatch(name))


class QuantConfig(ABC):
    """One maker's keys. Parsing them refuses what Tandem cannot serve."""

    flag_values: ClassVar[tuple[str, ...]]  # of --quantization that mean it; first its own name
    has_quantized_weights = True  # or else it describes only activations or the KV cache
    _layout = AS_ASKED
    _layers_prefix: str | None = None
    _lists_stored_names = True  # or else those that the layout renames them to

    @abstractmethod
    def __init__(self, settings: dict[str, Any]) -> None: ...

    @abstractmethod
    def method_for(self, module: str) -> QuantMethod | None:
        """For a module as the config names it. None if it is not quantized."""

    def learn_names(self, settings: dict[str, Any], layout: StoredLayout) -> None:
        """A maker lists modules by their names in memory, which need not be those in the files."""
        text = str(settings).replace("\\", "")  # a regular expression escapes its dots
        self._layers_prefix = next((each for each in _NESTED_LAYERS if each in text), None)
        self._lists_stored_names = any(stored in text for stored in layout.renames)
        self._layout = layout

    def stored_method(self, module: str) -> QuantMethod | None:
        """For a module as the files name it."""
        if not (layers := _LAYERS.match(module)):
            return self.method_for(module)
        rest = module[layers.end() :]
        if not self._lists_stored_names:
            rest = self._layout.model_name(_PLAIN_LAYERS + rest).removeprefix(_PLAIN_LAYERS)
        return self.method_for((self._layers_prefix or layers[0]) + rest)

    @property
    def name(self) -> str:
        return self.flag_values[0]

    def layer_method(self, name: str) -> QuantMethod | None:
        """The format in which a weight is held, as far as the config tells without the files."""
        if not is_layer_matrix(name):
            return None
        module = self._layout.stored_module(name.removesuffix(".weight"))
        return self.stored_method(module.replace("model.mtp.", "mtp."))


class ModuleList:
    """Modules by their whole names, by some dotted parts of them, or by wildcards."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = set(entries)
        wildcards = {name for name in self._names if "*" in name}
        # A model may have 90,000 matrices, and a list 200 entries, most of them of this kind.
        simple = {name for name in wildcards if set(name[:-1]).isdisjoint("*?[")}
        self._starts = tuple(name[:-1] for name in simple)
        others = [*map(fnmatch.translate, wildcards - simple)]
        self._wildcards = re.compile("|".join(others)) if others else None
        self._first_parts = {name.partition(".")[0] for name in self._names - wildcards}

    def __contains__(self, module: str) -> bool:
        if f"{module}.".startswith(self._starts):
            return True
        parts = module.split(".")
        for start in (i for i, part in enumerate(parts) if part in self._first_parts):
            ends = range(start + 1, len(parts) + 1)
            if any(".".join(parts[start:end]) in self._names for end in ends):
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
