"""NVIDIA's Model Optimizer, whose settings are in config.json or in hf_quant_config.json."""

from typing import Any

from tandem.core.json_types import JsonObject
from tandem.core.model_config import ModelFile
from tandem.models.quantization.config import SOURCE, ModuleList, QuantConfig, unsupported
from tandem.models.quantization.fp4 import Mxfp4Method, Nvfp4Method
from tandem.models.quantization.fp8 import Fp8Method
from tandem.models.quantization.method import QuantMethod

_MIXED = "MIXED_PRECISION"
_METHODS: dict[str, QuantMethod] = {
    "FP8": Fp8Method(),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Method(block_rows=1),
    "FP8_PB_WO": Fp8Method(block_rows=128, group_size=128),
    "NVFP4": Nvfp4Method(),
    "W4A16_NVFP4": Nvfp4Method(),
    "MXFP4": Mxfp4Method(),
    "W4A16_MXFP4": Mxfp4Method(),
}


class _Algorithm(ModelFile):
    quant_algo: str | None = None  # there is none if only the KV cache was calibrated
    group_size: int | None = None

    def method(self) -> QuantMethod | None:
        if self.quant_algo is None:
            return None
        if (method := _METHODS.get(self.quant_algo.upper())) is None:
            raise unsupported("quant_algo", self.quant_algo, ", ".join(_METHODS))
        if method.element == "fp4" and self.group_size not in (None, method.group_size):
            raise unsupported("group_size", self.group_size, f"it in groups of {method.group_size}")
        return method


class _Settings(_Algorithm):
    exclude_modules: list[str] = []
    ignore: list[str] = []  # config.json's name for them
    quantized_layers: dict[str, JsonObject] = {}  # by module, or by a module around it


class ModelOptConfig(QuantConfig):
    flag_values = ("modelopt", "modelopt_fp4", "modelopt_mixed")

    def __init__(self, settings: dict[str, Any]) -> None:
        nested = settings.get("quantization")
        own = _Settings.parse(nested if isinstance(nested, dict) else settings, SOURCE)
        self._ignored = ModuleList(own.exclude_modules + own.ignore)
        self._method = None if own.quant_algo == _MIXED else own.method()
        self._layers = {
            module: _Algorithm.parse(entry, f"{SOURCE}: quantized_layers").method()
            for module, entry in own.quantized_layers.items()
        }
        self.has_quantized_weights = own.quant_algo is not None

    def method_for(self, module: str) -> QuantMethod | None:
        if module in self._ignored:
            return None
        while module and module not in self._layers:
            module = module.rpartition(".")[0]
        return self._layers.get(module, self._method)
