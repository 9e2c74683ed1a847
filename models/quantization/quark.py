"""AMD's Quark, for FP8 and MXFP4."""

from fnmatch import fnmatchcase
from typing import Any

from tandem.core.json_types import JsonObject
from tandem.core.model_config import ModelFile
from tandem.models.quantization.config import SOURCE, ModuleList, QuantConfig, unsupported
from tandem.models.quantization.fp4 import Mxfp4Method
from tandem.models.quantization.fp8 import Fp8Method
from tandem.models.quantization.method import QuantMethod

_READ = "FP8 per tensor or channel, and MXFP4"
_METHODS: dict[tuple[str, str], QuantMethod] = {
    ("fp8_e4m3", "per_tensor"): Fp8Method(),
    ("fp8_e4m3", "per_channel"): Fp8Method(block_rows=1),
    ("fp4", "per_group"): Mxfp4Method(),
}


class _Settings(ModelFile):
    global_quant_config: JsonObject
    layer_quant_config: dict[str, JsonObject] = {}  # by wildcard
    layer_type_quant_config: JsonObject = {}
    exclude: list[str] = []


class _Layer(ModelFile):
    weight: JsonObject | list[JsonObject] | None = None


class _Weight(ModelFile):
    dtype: str
    qscheme: str
    ch_axis: int = 0
    scale_format: str = "e8m0"


class QuarkConfig(QuantConfig):
    flag_values = ("quark",)

    def __init__(self, settings: dict[str, Any]) -> None:
        own = _Settings.parse(settings, SOURCE)
        if own.layer_type_quant_config:
            raise unsupported("layer_type_quant_config", own.layer_type_quant_config)
        self._ignored = ModuleList(own.exclude)
        self._method = _method(own.global_quant_config)
        self._layers = {key: _method(entry) for key, entry in own.layer_quant_config.items()}

    def method_for(self, module: str) -> QuantMethod | None:
        if module in self._ignored:
            return None
        matches = (method for key, method in self._layers.items() if fnmatchcase(module, key))
        return next(matches, self._method)


def _method(layer: JsonObject) -> QuantMethod | None:
    if (settings := _Layer.parse(layer, SOURCE).weight) is None:
        return None
    if isinstance(settings, list):  # as for NVFP4, whose scales are quantized in turn
        raise unsupported("weight in stages", [stage.get("dtype") for stage in settings], _READ)
    weight = _Weight.parse(settings, f"{SOURCE}: weight")
    if (kind := (weight.dtype, weight.qscheme)) not in _METHODS:
        raise unsupported("dtype and qscheme", kind, _READ)
    # The scales of AMDFP4 have the type and shape of MXFP4's, and only this tells them apart.
    if weight.dtype == "fp4" and weight.scale_format != "e8m0":
        raise unsupported("scale_format", weight.scale_format, "FP4 with e8m0 scales")
    if weight.qscheme == "per_channel" and weight.ch_axis:
        raise unsupported("ch_axis", weight.ch_axis, "a scale for each output")
    return _METHODS[kind]
