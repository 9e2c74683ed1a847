"""Packing quantized weights, and matmul with them, against NumPy on the weights' values."""

import numpy as np
import pytest

from tests.ops.harness import normal
from tests.ops.quant_matrices import FORMATS, Matrices, name_of


@pytest.mark.parametrize("format", FORMATS, ids=name_of)
@pytest.mark.parametrize("gated", [False, True])
def test_quant_gemm(harness, rng, format, gated):
    for width, kind in ((None, "float16"), (300, "float32")):
        m = Matrices.random(
            harness,
            rng,
            format,
            70,
            333,
            count=2,
            is_gated=gated,
            width=width,
            scale_type=kind,
            whole_zeros=not width,
            has_row_scales=gated,
        )
        for tokens in (1, 2, 9, 100):
            m.check_gemm(normal(rng, 2 * tokens, width or 333), normal(rng, 70))
