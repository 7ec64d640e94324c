"""The table of tiles, by weight format, head size and GPU. Nothing is tuned at run time.

What can change a bit here depends only on the GPU and on sizes that every shard of a model shares.
"""

from dataclasses import dataclass

from steady_kernels.gpu.packing import PADDING, Format
from steady_kernels.gpu.primitives import cdiv, power_of_two
from steady_kernels.shapes import AttentionShape

MOST_SEGMENTS = 8
SHORTEST_SEGMENT = 1024


@dataclass(frozen=True)
class MatmulTile:
    """The weight is the product's left side, so `rows` sets an instruction's width, not kind."""

    rows: int
    outputs: int
    warps: int
    stages: int
    can_split: bool


@dataclass(frozen=True)
class AttentionTile:
    queries: int  # (token, head) pairs
    positions: int
    warps: int
    stages: int


def _roomy(capability: int) -> bool:
    """Whether a program may have 163 KB of shared memory or more, rather than 99."""
    return capability in (80, 90, 100, 103)


def matmul_tiles(form: Format, capability: int) -> list[MatmulTile]:
    """By rising rows. The first defines the bits; another runs only once it has given the same."""
    stages = 4 if _roomy(capability) else 3
    tiles = [
        MatmulTile(16, 64, 4, stages, can_split=True),
        MatmulTile(32, 64, 4, stages, can_split=True),
        MatmulTile(64, 128, 8, 3, can_split=True),
    ]
    if capability == 90 and not form.grouped:
        tiles.append(MatmulTile(128, 128, 8, 3, can_split=False))
    return tiles


def segment_inputs(padded_inputs: int) -> int:
    """A sum along the inputs is a sum of such segments' sums, whether or not they run apart."""
    segments = min(MOST_SEGMENTS, max(1, padded_inputs // SHORTEST_SEGMENT))
    return cdiv(padded_inputs, segments * PADDING) * PADDING


def attention_tile(shape: AttentionShape, capability: int) -> AttentionTile:
    """One for prefill and decode: the rows that decode leaves empty cost less than its loads."""
    if power_of_two(max(shape.key_dim, shape.value_dim)) > 128:
        return AttentionTile(16, 32, 8, 2)
    if capability == 90:
        return AttentionTile(64, 32, 4, 5)
    return AttentionTile(32, 32, 4, 3)  # here queries stay in registers, and 64 would spill
