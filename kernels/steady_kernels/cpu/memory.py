"""Memory that is committed when first touched, in huge pages where the system has them."""

import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 32 * _HUGE_PAGE
_LINE = 64


def map_rows(rows: int, row_bytes: int) -> Tensor:
    """Uint8 [rows, row_bytes] in a mapping of its own."""
    size = rows * row_bytes
    if size == 0:
        return torch.empty(rows, row_bytes, dtype=torch.uint8)
    mapping, start = _map(size)
    return _rows_at(mapping, start, rows, row_bytes)


class Arena:
    """Lays small tensors end to end, so that they share huge pages.

    A mapping is returned to the system when its last tensor is dropped.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mapping: mmap.mmap | None = None
        self._used = 0

    def take_rows(self, rows: int, row_bytes: int) -> Tensor:
        size = rows * row_bytes
        if not 0 < size <= _ARENA_BYTES // 2:
            return map_rows(rows, row_bytes)
        with self._lock:
            if self._mapping is None or self._used + size > len(self._mapping):
                self._mapping, self._used = _map(_ARENA_BYTES)
            taken = _rows_at(self._mapping, self._used, rows, row_bytes)
            self._used += size + -size % _LINE
        return taken


def _map(size: int) -> tuple[mmap.mmap, int]:
    """A mapping, and the offset in it at which `size` aligned bytes start."""
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -_rows_at(mapping, 0, 1, 1).data_ptr() % _HUGE_PAGE
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is not None and size >= _HUGE_PAGE:
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(advice, start, size - size % _HUGE_PAGE)
    return mapping, start


def _rows_at(mapping: mmap.mmap, offset: int, rows: int, row_bytes: int) -> Tensor:
    flat = torch.frombuffer(mapping, dtype=torch.uint8, count=rows * row_bytes, offset=offset)
    return flat.view(rows, row_bytes)
