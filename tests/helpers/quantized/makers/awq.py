"""AWQ, by AutoAWQ. It is older than transformers' stacked experts, and cannot quantize those."""

from awq import AutoAWQForCausalLM
from awq.modules.linear import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm

from tests.helpers.quantized.makers.recipes import CALIBRATION


def write(source, folder, **settings):
    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    model.model.float()  # a CPU is slow in float16
    model.quantize(
        quant_config=settings,
        calib_data=CALIBRATION[:1],
        max_calib_seq_len=len(CALIBRATION[0]),
        apply_clip=False,
    )
    model.model.half()
    model.save_quantized(str(folder))
    return {
        name: dequantize_gemm(m.qweight, m.qzeros, m.scales.float(), m.w_bit, m.group_size).T
        for name, m in model.model.named_modules()
        if isinstance(m, WQLinear_GEMM)
    }


def pack(packer, _module, weight):
    """The library's tensors for the codes that our packer chose."""
    rounded = packer.round(weight)
    steps = {"scales": rounded.scales.float(), "zeros": rounded.zeros.float()}
    linear = WQLinear_GEMM.from_linear(rounded.as_linear(), 4, packer.group_size, **steps)
    return linear.state_dict()
