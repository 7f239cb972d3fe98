"""The GGUF tensor types. Every kernel that reads weights is specialized on one of them."""

from syclone.kernels.quant.format import WeightFormat
from syclone.kernels.quant.types.codebooks import (
    IQ1_M,
    IQ1_S,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ3_S,
    IQ3_XXS,
)
from syclone.kernels.quant.types.floats import BF16, F16, F32
from syclone.kernels.quant.types.k_quants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from syclone.kernels.quant.types.linear import Q4_0, Q4_1, Q5_0, Q5_1, Q8_0
from syclone.kernels.quant.types.nonlinear import IQ4_NL, IQ4_XS, MXFP4, NVFP4
from syclone.kernels.quant.types.ternary import TQ1_0, TQ2_0

_FORMAT_CLASSES: list[type[WeightFormat]] = [F32, F16, BF16]
_FORMAT_CLASSES += [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1]
_FORMAT_CLASSES += [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K]
_FORMAT_CLASSES += [IQ4_NL, IQ4_XS, MXFP4, NVFP4]
_FORMAT_CLASSES += [IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S]
_FORMAT_CLASSES += [TQ1_0, TQ2_0]

WEIGHT_FORMATS = {format_class.__name__: format_class() for format_class in _FORMAT_CLASSES}
