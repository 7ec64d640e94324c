"""Plans matmul launches: which tile, and whether segments run side by side. Neither moves a bit."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from steady_kernels.buffers import Rows
from steady_kernels.checks.harness import activations
from steady_kernels.checks.random_weights import random_weight
from steady_kernels.gpu.devices import Device
from steady_kernels.gpu.inputs import prepare_inputs
from steady_kernels.gpu.matmul import BFLOAT16, FLOAT32, GATED, Grouping, Operand, matmul
from steady_kernels.gpu.packing import PADDING, Format, Matrices, can_join, pack_matrix
from steady_kernels.gpu.primitives import cdiv, lane_count, view
from steady_kernels.gpu.tiles import MatmulTile, matmul_tiles, segment_inputs
from steady_kernels.weights import Weight

logger = logging.getLogger(__name__)

BUSY_PROGRAMS = 2  # a processor; with fewer tiles than that, segments run side by side


@dataclass(frozen=True)
class Joined:
    """Matrices whose outputs lie side by side."""

    parts: Sequence[Matrices]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors]


@dataclass(frozen=True)
class Gated:
    gate: Matrices | None  # None when its outputs are interleaved with those of `up`
    up: Matrices

    @property
    def tensors(self) -> list[Tensor]:
        return self.up.tensors + ([] if self.gate is None else self.gate.tensors)


@dataclass(frozen=True)
class Routed:
    """Which rows go through which of a stack of experts' matrices."""

    grouping: Grouping
    members: Tensor  # each local expert's matrix, or -1
    tile_rows: int


class Multiplier:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._proofs: dict[tuple[Format, int, MatmulTile], bool] = {}

    def pack(self, parts: Sequence[Weight], interleave: bool = False) -> Matrices:
        return pack_matrix(parts, self.device.place, self.device.has_fp8, interleave)

    def pack_joined(self, parts: Sequence[Weight]) -> Joined:
        runs = [[parts[0]]]
        for part in parts[1:]:
            if can_join(runs[-1][0], part):
                runs[-1].append(part)
            else:
                runs.append([part])
        return Joined([self.pack(run) for run in runs])

    def pack_gated(self, gate: Weight, up: Weight) -> Gated:
        if can_join(gate, up):
            return Gated(None, self.pack([gate, up], interleave=True))
        return Gated(self.pack([gate]), self.pack([up]))

    def linear(self, x: Tensor, weight: Joined, out: Tensor, rows: Rows) -> None:
        first = 0
        for part in weight.parts:
            self.multiply(x, part, out[:, first:], rows)
            first += part.shape.outputs

    def gated_linear(self, x: Tensor, weight: Gated, out: Tensor, rows: Rows) -> None:
        if weight.gate is None:
            self.multiply(x, weight.up, out, rows, interleaved=True)
            return
        gate = self.device.scratch("gate", torch.float32, rows.limit, weight.gate.shape.outputs)
        self.multiply(x, weight.gate, gate, rows)
        self.multiply(x, weight.up, out, rows, gate=gate)

    def tile_for(self, weight: Matrices, rows: int) -> MatmulTile:
        """The smallest that holds `rows`, or the largest, among those that give the same bits."""
        first, *others = matmul_tiles(weight.format, self.device.capability)
        wanted = [
            t for t, below in zip(others, [first, *others], strict=False) if below.rows < rows
        ]
        return next((t for t in reversed(wanted) if self._agrees(weight, first, t)), first)

    def multiply(
        self,
        x: Tensor,
        weight: Matrices,
        out: Tensor,
        rows: Rows,
        *,
        gate: Tensor | None = None,
        interleaved: bool = False,
        routed: Routed | None = None,
        chosen: Tensor | None = None,
        tile: MatmulTile | None = None,
    ) -> None:
        device, lanes = self.device, lane_count(out)
        tile = tile or self.tile_for(weight, rows.limit if routed is None else routed.tile_rows)
        if routed is None:
            row_tiles = cdiv(rows.limit, tile.rows) * lanes
        else:
            row_tiles = len(routed.grouping.tile_experts)
        tiles = row_tiles * cdiv(weight.shape.outputs, tile.outputs)
        segment = segment_inputs(weight.padded_inputs)
        split = tile.can_split and tiles < BUSY_PROGRAMS * device.processors
        segments = cdiv(weight.padded_inputs, segment) if split else 1
        partials = max(1, tiles * segments * tile.rows * tile.outputs * (segments > 1))
        x, x_scales = prepare_inputs(device, x, weight, rows, chosen)
        stored = GATED if interleaved else FLOAT32 if out.dtype == torch.float32 else BFLOAT16
        written = weight.shape.outputs // (2 if interleaved else 1)
        sizes = (x.shape[-1], written, weight.padded_inputs, weight.codes.shape[2])
        device.launch(
            matmul,
            (tiles, segments),
            view(x),
            None if x_scales is None else view(x_scales),
            Operand(weight.codes, weight.scales, weight.bias, *sizes, segment),
            None if gate is None else view(gate),
            view(out)._replace(base=out.view(torch.bfloat16)),
            rows.count,
            None if routed is None else routed.grouping,
            None if routed is None else routed.members,
            device.scratch("partials", torch.float32, partials),
            device.scratch("arrivals", torch.int32, BUSY_PROGRAMS * device.processors),
            row_tiles,
            lanes,
            stored.value,
            FORMAT=weight.format,
            TILE=tile,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _agrees(self, weight: Matrices, first: MatmulTile, tile: MatmulTile) -> bool:
        """Whether, on this device, `tile` gives the float32 bits of the first, on random values."""
        key = weight.format, weight.padded_inputs, tile
        if key not in self._proofs:
            place = self.device.place
            probe = self.pack([random_weight(replace(weight.shape, outputs=PADDING))])
            x = activations(tile.rows, weight.shape.inputs).to(place, torch.bfloat16)
            rows = Rows(torch.tensor([tile.rows], dtype=torch.int32).to(place), tile.rows)
            expected, got = torch.zeros(2, tile.rows, PADDING, device=place)
            self.multiply(x, probe, expected, rows, tile=first)
            self.multiply(x, probe, got, rows, tile=tile)
            self._proofs[key] = self.device.same_bits(expected, got)
            if not self._proofs[key]:
                logger.warning(
                    "%s would change bits for %s, so it is not used", tile, weight.format
                )
        return self._proofs[key]
