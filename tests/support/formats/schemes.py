"""Schemes that between them take every path of the packed products."""

from shard_kernels.packed.scheme import FP4_LEVELS, INT4, INT6, INT8, Scheme

SCHEMES = {
    "int8": INT8,
    "by row": Scheme(8, 0, "float32"),
    "int6": INT6,
    "int4": INT4,
    "zeros": Scheme(4, 128, "float16", has_zeros=True),
    "8 bits with zeros": Scheme(8, 64, "bfloat16", has_zeros=True),
    "fp8": Scheme(8, 128, "float32", is_fp8=True),
    "nvfp4": Scheme(4, 16, "float8_e4m3fn", table=FP4_LEVELS, has_row_scales=True),
    "minimums": Scheme(5, 32, "float16", has_minimums=True),
    "Q2_K": Scheme(2, 256, "float16", block=16, has_minimums=True),
    "Q3_K": Scheme(3, 256, "float16", block=16),
    "Q4_K": Scheme(4, 256, "float16", block=32, has_minimums=True),
    "Q6_K": Scheme(6, 256, "float16", block=16),
}
