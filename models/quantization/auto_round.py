"""Intel's AutoRound, whose integers are packed as GPTQ's or AWQ's are."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from tandem.core.json_types import JsonObject
from tandem.core.model_config import ModelFile
from tandem.models.quantization.awq import AwqMethod
from tandem.models.quantization.config import SOURCE, QuantConfig, compile_pattern, unsupported
from tandem.models.quantization.gptq import GptqMethod
from tandem.models.quantization.method import QuantMethod

_PACKINGS: dict[str, Callable[[int, int], QuantMethod]] = {
    "auto_round:auto_gptq": partial(GptqMethod.of, is_v1=True),
    "auto_round:gptqmodel": partial(GptqMethod.of, is_v1=False),
    "auto_round": partial(GptqMethod.of, is_v1=False),
    "auto_round:auto_awq": AwqMethod.of,
}


class _Settings(ModelFile):
    bits: int
    group_size: int = 128
    data_type: str = "int"
    act_bits: Literal[16, 32] = 16
    packing_format: str  # older exports lack it, and differ in their zero points
    extra_config: dict[str, JsonObject] = {}  # other settings, by module or by pattern

    def method(self) -> QuantMethod | None:
        if self.bits >= 16:
            return None
        if self.data_type != "int":
            raise unsupported("data_type", self.data_type, "int")
        if self.packing_format not in _PACKINGS:
            raise unsupported("packing_format", self.packing_format, ", ".join(_PACKINGS))
        return _PACKINGS[self.packing_format](self.bits, self.group_size)


class AutoRoundConfig(QuantConfig):
    flag_values = ("auto-round", "inc")

    def __init__(self, settings: dict[str, Any]) -> None:
        own = _Settings.parse(settings, SOURCE)
        for key in ("rotation_config", "hadamard_config"):
            if settings.get(key):
                raise unsupported(key, settings[key])
        shared = own.model_dump(exclude={"extra_config"})
        self._method = own.method()
        self._overrides = {
            key: _Settings.parse(shared | changes, f"{SOURCE}: extra_config").method()
            for key, changes in own.extra_config.items()
        }
        self._patterns = {
            compile_pattern(key, "extra_config"): method
            for key, method in self._overrides.items()
            if not set(key).isdisjoint("*+?^$()[]{}|\\")
        }

    def method_for(self, module: str) -> QuantMethod | None:
        if module in self._overrides:
            return self._overrides[module]
        matches = (method for pattern, method in self._patterns.items() if pattern.search(module))
        return next(matches, self._method)
