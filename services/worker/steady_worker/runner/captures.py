"""A run of kernel calls, captured at a few sizes so that Python stays off the token path."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from steady_kernels.interface import Kernels

_SMALL_SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 64))
GRAPH_SIZES = (*_SMALL_SIZES, *(size << power for power in range(12) for size in (512, 768)))


def graph_sizes(largest: int) -> list[int]:
    """A GPU's grid is fixed when it is captured, so a batch is padded up to one of these."""
    return [*(size for size in GRAPH_SIZES if size < largest), largest]


class Captures:
    """`calls(limit)` makes the kernel calls for up to `limit` rows."""

    def __init__(self, kernels: Kernels, calls: Callable[[int], None]) -> None:
        self._kernels = kernels
        self._calls = calls
        self._sizes: Sequence[int] = ()
        self._replays: list[Callable[[], None]] = []

    def capture(self, sizes: Sequence[int]) -> None:
        # Largest first, so that smaller graphs reuse its memory.
        self._replays = [self._capture(size) for size in reversed(sizes)][::-1]
        self._sizes = sizes

    def clear(self) -> None:
        self._sizes, self._replays = (), []

    def run(self, rows: int) -> None:
        index = bisect_left(self._sizes, rows)
        if index < len(self._replays):
            self._replays[index]()
        else:
            self._calls(rows)

    def _capture(self, limit: int) -> Callable[[], None]:
        return self._kernels.capture(lambda: self._calls(limit))
