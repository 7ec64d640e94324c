"""Time for deadlines."""

import time
from collections.abc import Callable

Clock = Callable[[], float]

TICK_SECONDS = 1.0
_LONGEST_GAP = 1.5 * TICK_SECONDS
_GAP_COUNTS_AS = 0.25 * TICK_SECONDS  # not zero, or a starved scheduler would never time out


class AwakeClock:
    """Counts only the time in which this process ran. It must be read at every tick.

    A longer gap means that the laptop slept or the machine is starved. Workers have then had no
    time to work either, and no deadline should be held against them.
    """

    def __init__(self, source: Clock = time.monotonic) -> None:
        self._source = source
        self._last = source()
        self._awake = 0.0

    def __call__(self) -> float:
        now = self._source()
        gap, self._last = now - self._last, now
        self._awake += gap if gap <= _LONGEST_GAP else _GAP_COUNTS_AS
        return self._awake
