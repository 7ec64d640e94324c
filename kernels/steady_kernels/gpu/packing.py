"""Lays weights out for the matmul kernel.

A matrix is cut along its inputs into *steps*, each one tensor-core product that lies within one
quantization group. Codes are [matrices, steps, outputs, a step's codes], so a tile is contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from steady_kernels.gpu.primitives import cdiv
from steady_kernels.shapes import Encoding, Inputs, WeightShape
from steady_kernels.weights import DenseWeight, QuantizedWeight, Weight

PADDING = 128  # outputs and inputs are padded to this, so no tile of a weight needs a mask
SHORTEST_STEP = 32


@dataclass(frozen=True)
class Format:
    """What the matmul kernel is compiled for."""

    codes: str  # int4, int8, fp8 or bfloat16
    step: int
    grouped: bool = False  # each step has scales of its own; otherwise each output has one
    quantized_inputs: bool = False  # to the type of the codes


@dataclass(frozen=True)
class Matrices:
    """One or more matrices of one format and size."""

    shape: WeightShape  # of what was packed, with the joined outputs
    format: Format
    codes: Tensor
    scales: Tensor | None  # [matrices, steps or 1, outputs] int32: see `_scale_words`
    bias: Tensor | None  # [matrices, outputs]
    columns: Tensor | None  # [matrices, padded inputs]: the input that each multiplies, or -1

    @property
    def tensors(self) -> list[Tensor]:
        return [t for t in (self.codes, self.scales, self.bias, self.columns) if t is not None]

    @property
    def padded_inputs(self) -> int:
        return self.codes.shape[1] * self.format.step


def can_join(a: Weight, b: Weight) -> bool:
    if isinstance(a, DenseWeight) or isinstance(b, DenseWeight):
        return type(a) is type(b)
    if a.permutation is None or b.permutation is None:
        same_order = a.permutation is b.permutation
    else:
        same_order = torch.equal(a.permutation, b.permutation)
    same_kind = (a.encoding, a.group, a.activations) == (b.encoding, b.group, b.activations)
    return same_order and same_kind and _takes_quantized_inputs(a) == _takes_quantized_inputs(b)


def pack_matrix(
    parts: Sequence[Weight], place: torch.device, has_fp8: bool, interleave: bool = False
) -> Matrices:
    """Join parts that `can_join`: one after another, or an output of each in turn."""

    def join(tensors: Sequence[Tensor]) -> Tensor:
        moved = [tensor.to(place) for tensor in tensors]
        joined = torch.stack(moved, 1).flatten(0, 1) if interleave else torch.cat(moved)
        return pad(joined, (0, 0, 0, -len(joined) % PADDING))

    first = parts[0]
    shape = replace(first.shape, outputs=sum(part.shape.outputs for part in parts))
    bias = None
    if any(part.bias is not None for part in parts):
        biases = [torch.zeros(p.shape.outputs) if p.bias is None else p.bias for p in parts]
        bias = join([values.float()[:, None] for values in biases]).view(1, -1)
    if isinstance(first, DenseWeight):
        values = join([p.values.to(place).bfloat16() for p in parts if isinstance(p, DenseWeight)])
        return Matrices(shape, _DENSE, _by_step(values, _DENSE.step)[None], None, bias, None)

    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    codes = join([part.codes for part in quantized])
    scales = join([_scale_words(part, place) for part in quantized]).T
    grouped = first.group < shape.inputs
    group = cdiv(first.group, SHORTEST_STEP) * SHORTEST_STEP if grouped else PADDING
    columns = None if first.permutation is None else first.permutation.to(place)
    if grouped and group != first.group:
        if columns is None:
            columns = torch.arange(shape.inputs, device=place)
        codes = _widen_groups(codes, first.group, group, 0)
        columns = _widen_groups(columns, first.group, group, -1)
    if columns is not None:
        columns = pad(columns.int(), (0, -len(columns) % PADDING), value=-1)[None]

    step = gcd(group, PADDING)
    quantized_inputs = _takes_quantized_inputs(first)
    if first.encoding is Encoding.FP8:
        quantized_inputs &= has_fp8
    codes = _encode(_by_step(codes, step), first.encoding)
    if grouped:
        group_of_step = torch.arange(len(codes), device=place) * step // group
        scales = scales[group_of_step.clamp(max=len(scales) - 1)]
    form = Format(first.encoding.value, step, grouped, quantized_inputs)
    return Matrices(shape, form, codes[None], scales.contiguous()[None], bias, columns)


def stack(members: Sequence[Matrices]) -> Matrices:
    """Of matrices with one `stacking_key`."""

    def joined(name: str) -> Tensor | None:
        tensors = [getattr(member, name) for member in members]
        return None if tensors[0] is None else torch.cat(tensors)

    codes = torch.cat([member.codes for member in members])
    first = members[0]
    return Matrices(first.shape, first.format, codes, *map(joined, ("scales", "bias", "columns")))


def stacking_key(matrices: Matrices) -> object:
    absent = matrices.bias is None, matrices.columns is None
    return matrices.format, matrices.shape.outputs, matrices.codes.shape, absent


_DENSE = Format("bfloat16", step=64)


def _takes_quantized_inputs(weight: QuantizedWeight) -> bool:
    if weight.encoding is Encoding.INT8:
        return weight.activations is Inputs.INT8 and weight.zeros is None
    return weight.encoding is Encoding.FP8 and weight.activations is Inputs.FP8


def _scale_words(weight: QuantizedWeight, place: torch.device) -> Tensor:
    """Float32 bits, whose lowest byte is an integer code's zero point: one load brings both.

    A checkpoint's 16-bit scales lose nothing by it, and others under 2 ** -16 of their value.
    """
    words = weight.scales.to(place, torch.float32).contiguous().view(torch.int32)
    if weight.encoding is Encoding.FP8:
        return words
    zeros = 2 ** (weight.encoding.bits - 1) if weight.zeros is None else weight.zeros.to(place)
    return (words + 0x80) & ~0xFF | zeros


def _widen_groups(values: Tensor, group: int, wider: int, filler: int) -> Tensor:
    whole = pad(values, (0, -values.shape[-1] % group), value=filler)
    return pad(whole.unflatten(-1, (-1, group)), (0, wider - group), value=filler).flatten(-2)


def _by_step(values: Tensor, step: int) -> Tensor:
    padded = pad(values, (0, -values.shape[1] % PADDING))
    return padded.unflatten(1, (-1, step)).transpose(0, 1).contiguous()


def _encode(codes: Tensor, encoding: Encoding) -> Tensor:
    if encoding is Encoding.INT8:
        return (codes ^ 0x80).view(torch.int8)
    if encoding is Encoding.FP8:
        return codes
    # Nibble q + 4 * h of word w is code 2 * w + h of the step's quarter q. One shift and mask
    # then gives two neighbours, in the register where the tensor cores want them.
    low, high = codes.unflatten(2, (2, 2, -1)).unbind(3)
    return (low | high << 4).transpose(2, 3).flatten(2).view(torch.int32)
