"""Buffers that the host reads and writes through numpy, and kernels through torch.

On the CPU both see the same memory. When *staged*, as for a GPU, the host has a copy of its own,
and a whole arena crosses in one transfer.
"""

import math
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16  # words: kernels may be specialized on aligned pointers

Fields = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]


def ints(*shape: int) -> tuple[torch.dtype, tuple[int, ...]]:
    return torch.int32, shape


def floats(*shape: int) -> tuple[torch.dtype, tuple[int, ...]]:
    return torch.float32, shape


class Arena:
    """Named fields of 32-bit words, end to end."""

    def __init__(self, fields: Fields, device: torch.device, staged: bool) -> None:
        self._offsets = {}
        size = 0
        for name, (_, shape) in fields.items():
            self._offsets[name] = size
            size += -(-math.prod(shape) // ALIGNMENT) * ALIGNMENT
        self._staged = staged
        self._pinned = device.type == "cuda"
        self._host = self._host_words(size)
        self._device = torch.zeros(size, dtype=torch.int32, device=device) if staged else self._host
        self.host = {name: view.numpy() for name, view in self._views(self._host, fields).items()}
        self.device = self._views(self._device, fields)
        self._flat = {name: values.reshape(-1).data for name, values in self.host.items()}

    # A pass leaves the CPU's caches cold, and numpy then takes several times as long as these.

    def write(self, **fields: list[int]) -> None:
        """Set the leading words of int32 fields."""
        for name, values in fields.items():
            self._flat[name][: len(values)] = array("i", values)

    def read(self, name: str, count: int) -> list[Any]:
        return self._flat[name][:count].tolist()

    def upload(self) -> None:
        """It does not wait: write nothing more until the device has been waited for."""
        if self._staged:
            self._device.copy_(self._host, non_blocking=True)

    def upload_rows(self, name: str, rows: int) -> None:
        if self._staged:
            start = self._offsets[name]
            words = slice(start, start + self.host[name][:rows].size)
            self._device[words].copy_(self._host[words], non_blocking=True)

    def download(self) -> None:
        """It does not wait: read nothing until the device has been waited for."""
        if self._staged:
            self._host.copy_(self._device, non_blocking=True)

    def _host_words(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int32, pin_memory=self._pinned)

    def _views(self, words: Tensor, fields: Fields) -> dict[str, Tensor]:
        return {
            name: words.narrow(0, self._offsets[name], math.prod(shape)).view(dtype).view(shape)
            for name, (dtype, shape) in fields.items()
        }


class SparseArena(Arena):
    """For large tables that change in few places: only what was written crosses."""

    def __init__(self, fields: Fields, device: torch.device, staged: bool) -> None:
        super().__init__(fields, device, staged)
        self._written: list[np.ndarray] = []

    def put(self, name: str, row: int, value: float) -> None:
        self.host[name][row] = value
        if self._staged:
            self._written.append(np.array([self._offsets[name] + row]))

    def put_run(self, name: str, row: int, column: int, values: Any) -> None:
        table = self.host[name]
        table[row, column : column + len(values)] = values
        if self._staged:
            start = self._offsets[name] + row * table.shape[1] + column
            self._written.append(np.arange(start, start + len(values)))

    def upload(self) -> None:
        if not self._written:
            return
        # Values are read now, so a place that was written twice gets the last value both times.
        places = np.concatenate(self._written)
        self._written.clear()
        self._device.index_copy_(0, self._send(places), self._send(self._host.numpy()[places]))

    def _send(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        return (
            tensor.pin_memory().to(self._device.device, non_blocking=True)
            if self._pinned
            else tensor
        )

    def _host_words(self, size: int) -> Tensor:
        # numpy's zeros take no memory until they are written, and most rows never are.
        return torch.from_numpy(np.zeros(size, np.int32))
