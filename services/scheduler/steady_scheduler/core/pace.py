"""How long a worker's steps take, and so how large to make them."""

import math

from steady_scheduler.settings import SchedulerSettings
from steadyserve.internal.v1.worker_pb2 import Hello

MAX_PASSES = 32
_MIN_SLICE_TOKENS = 32
_SLICE_MULTIPLE = 16  # kernels work on whole tiles of rows
_SMOOTHING = 0.25
_STALL_MARGIN = 10
_SLOWEST_CREDIBLE = 10.0  # a step that overran by more was paused, not slow
_ATTENTION_PARITY = 1024  # at worst, attending to so many positions costs as much as the weights


def _sane(seconds: float, default: float) -> float:
    return seconds if 0 < seconds < math.inf else default


class Pace:
    """The worker's own measurement at start, corrected by what its steps really take."""

    def __init__(self, hello: Hello, settings: SchedulerSettings) -> None:
        self._pass_seconds = _sane(hello.pass_seconds, 0.01)
        self._token_seconds = _sane(hello.token_seconds, self._pass_seconds / 64)
        self._step_seconds = settings.decode_step_ms / 1000
        self._slice_seconds = settings.prefill_slice_ms / 1000
        self._decode_factor = 1.0
        self._prefill_factor = 1.0
        self._slowest = 0.0  # of the recent steps

    @property
    def token_seconds(self) -> float:
        return self._token_seconds * self._prefill_factor

    def passes(self, streams: int) -> int:
        """For a step of decodes alone. Its messages cost more than a token does."""
        return min(MAX_PASSES, math.ceil(self._step_seconds / self._decode_seconds(streams)))

    def slice_tokens(self, streams: int) -> int:
        """How much prefill may share a pass with running streams, which it holds up."""
        # Where decoding alone is slow, a fixed slice would leave prompts too small a share.
        seconds = max(self._slice_seconds, self._decode_seconds(streams))
        rows = streams + max(_MIN_SLICE_TOKENS, int(seconds / self.token_seconds))
        return rows - rows % _SLICE_MULTIPLE - streams

    def observe(self, passes: int, rows: int, seconds: float, *, prefill: bool) -> None:
        """Learn from a step that ran `passes` passes of `rows` rows."""
        if not (passes and rows and 0 < seconds < math.inf):
            return
        self._slowest = max(min(seconds, _SLOWEST_CREDIBLE), 0.97 * self._slowest)
        factor = seconds / (passes * self._nominal_seconds(rows))
        if prefill:
            self._prefill_factor = _blend(self._prefill_factor, factor)
        else:
            self._decode_factor = _blend(self._decode_factor, factor)

    def patience(self, passes: int, rows: int, context: int) -> float:
        """Far longer than a healthy step takes, even on a busy machine."""
        factor = max(1.0, self._decode_factor, self._prefill_factor)
        rows_with_attention = rows + rows * context // _ATTENTION_PARITY
        expected = passes * self._nominal_seconds(rows_with_attention)
        plain = passes * self._nominal_seconds(rows) * factor
        return _STALL_MARGIN * max(expected, plain, self._slowest)

    def _decode_seconds(self, streams: int) -> float:
        return self._nominal_seconds(streams) * self._decode_factor

    def _nominal_seconds(self, rows: int) -> float:
        return self._pass_seconds + (rows - 1) * self._token_seconds


def _blend(old: float, new: float) -> float:
    """One freak step, such as a first one that compiles, moves the estimate only so far."""
    return old + _SMOOTHING * (min(new, 4 * old) - old)
