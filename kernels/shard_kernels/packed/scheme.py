"""What the codes of a quantised matrix mean, and how much memory they take once packed. No torch here.

A weight is

    row_scale * (scale * multiplier * (level - zero) - minimum * minimum_multiplier)

Its code gives the level. A *group* of consecutive inputs shares a scale, a zero and a minimum, and a smaller *block*
shares the two multipliers. Each output has all of these for itself. A scheme says which of them exist.
"""

from dataclasses import dataclass, replace
from math import gcd
from typing import Self

PANEL = 32  # outputs whose codes lie side by side
RUN = 32  # inputs whose codes fill a whole number of 32-bit words
LEAST_GROUP = 16

SCALE_SIZES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}  # in the order of the C++ enum
# The codes of each width are kept in one or two planes. These are their widths, that of the low bits first.
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the values of FP4 (e2m1), since levels are whole numbers. A row scale can halve them again."""


@dataclass(frozen=True)
class Scheme:
    bits: int  # a key of PLANES
    group: int  # a multiple of LEAST_GROUP, or 0 for all inputs
    scale_type: str  # of scales and minimums; a key of SCALE_SIZES
    # A level is the code minus `centre`, unless one of these two is set.
    table: tuple[int, ...] = ()  # the levels of the 16 codes of 4 bits, from -127 to 127
    is_fp8: bool = False  # a code is the bits of an e4m3 number
    block: int = 0  # 16 or 32, or 0 if there are no multipliers
    has_zeros: bool = False
    has_minimums: bool = False  # with their own multipliers, if there are blocks
    has_row_scales: bool = False

    @property
    def centre(self) -> int:
        return 1 << (self.bits - 1)

    def __str__(self) -> str:
        kind = "FP8" if self.is_fp8 else f"{self.bits}-bit"
        return f"{kind} weights in groups of {self.group}" if self.group else f"{kind} weights"

    def is_cut_cleanly(self, columns: range) -> bool:
        """Whether these inputs can be packed in their own order. If not, the product must gather its inputs."""
        return not self.group or columns.start % LEAST_GROUP == 0

    def for_cut(self, columns: range, *, is_scattered: bool = False) -> Self:
        """The scheme of these inputs alone. If they begin inside a group, it has smaller groups with repeated scales.

        `is_scattered` says that they are only some inputs of a matrix whose groups are not consecutive.
        """
        if not self.group:
            return self
        is_gathered = is_scattered or not self.is_cut_cleanly(columns)
        group = LEAST_GROUP if is_gathered else gcd(self.group, columns.start)
        return replace(self, group=group, block=gcd(self.block, group) if self.block else 0)

    def packed_bytes(self, outputs: int, inputs: int) -> int:
        """Of a matrix with so many inputs, counting any padding that gathering them adds."""
        width = round_up(inputs, RUN)
        groups = -(-width // self.group) if self.group else 1
        blocks = width // self.block if self.block else 0
        kinds = 2 if self.has_minimums else 1
        row_bytes = width * self.bits // 8 + kinds * (groups * SCALE_SIZES[self.scale_type] + blocks)
        if self.has_zeros:
            row_bytes += groups
        if self.has_row_scales:
            row_bytes += SCALE_SIZES["float32"]
        return round_up(outputs, PANEL) * row_bytes


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


# What float weights are rounded to; see rounding.py.
INT8 = Scheme(bits=8, group=64, scale_type="bfloat16")
INT6 = Scheme(bits=6, group=32, scale_type="bfloat16")
INT4 = Scheme(
    bits=4,
    group=32,
    scale_type="bfloat16",
    # Dense where weights are. They span less than 128, for which processors without VNNI have a shorter product.
    table=(-64, -51, -41, -32, -24, -17, -11, -5, 1, 7, 13, 20, 27, 35, 45, 57),
)
