"""Maps a `quant_method` to the class that reads its settings. A new maker is registered here."""

from typing import Any

from tandem.core.errors import TandemError
from tandem.models.quantization.auto_round import AutoRoundConfig
from tandem.models.quantization.awq import AwqConfig
from tandem.models.quantization.compressed_tensors import CompressedTensorsConfig
from tandem.models.quantization.config import ADVICE, SOURCE, QuantConfig, unsupported
from tandem.models.quantization.fp8 import FbgemmFp8Config, Fp8Config
from tandem.models.quantization.gptq import GptqConfig
from tandem.models.quantization.modelopt import ModelOptConfig
from tandem.models.quantization.mxfp4 import Mxfp4Config
from tandem.models.quantization.quark import QuarkConfig
from tandem.models.quantization.rounding import ROUNDED_FORMATS
from tandem.models.specs.stored_layout import AS_ASKED, StoredLayout

_MAKERS: tuple[type[QuantConfig], ...] = (
    Fp8Config,
    FbgemmFp8Config,
    AwqConfig,
    GptqConfig,
    AutoRoundConfig,
    CompressedTensorsConfig,
    ModelOptConfig,
    QuarkConfig,
    Mxfp4Config,
)
CONFIGS = {maker.flag_values[0]: maker for maker in _MAKERS}


def read_quantization(
    settings: dict[str, Any], layout: StoredLayout = AS_ASKED
) -> QuantConfig | None:
    """Parses a `quantization_config`, which is empty for a model that is not quantized."""
    if not settings:
        return None
    # Older versions of ModelOpt do not name themselves.
    method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)
    if method is None:
        raise TandemError(f"{SOURCE} has no quant_method, so its format is unknown; {ADVICE}")
    if (maker := CONFIGS.get(str(method).lower())) is None:
        raise unsupported("quant_method", method, ", ".join(CONFIGS))
    config = maker(settings)
    config.learn_names(settings, layout)
    return config


def check_flag(flag: str | None, stored: QuantConfig | None) -> None:
    """--quantization rounds a checkpoint that is not quantized, or names its own method."""
    if flag is None or flag in (stored.flag_values if stored else ROUNDED_FORMATS):
        return
    if stored:
        raise TandemError(
            f"--quantization {flag} contradicts config.json, whose quantization_config has "
            f"quant_method {stored.name!r}; leave out the flag, which this model does not need"
        )
    raise TandemError(
        f"--quantization {flag} needs a checkpoint in that format, but config.json has no "
        f"quantization_config; leave out the flag, or give one of {', '.join(ROUNDED_FORMATS)} to "
        "round the weights as they load"
    )
