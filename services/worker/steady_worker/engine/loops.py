"""Notices that an output has fallen into an exact loop."""

LEAST_TURNS = 3

_MODULUS = 2**61 - 1
_BASE = 1_000_003


class LoopGuard:
    """Trips when the last `length` or more tokens are one run, repeated at least three times.

    A table or a list differs somewhere in every row, so it never does. Each token costs O(1): a
    rolling hash tells how long ago the last `window` tokens were seen, and that is the period.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        # Any loop that counts repeats at least this many tokens.
        self._window = max(1, length * (LEAST_TURNS - 1) // LEAST_TURNS)
        self._oldest_weight = pow(_BASE, self._window, _MODULUS)
        self._tokens: list[int] = []
        self._hash = 0
        self._last_seen: dict[int, int] = {}
        self._period = 0
        self._repeated = 0  # trailing tokens that equal the one a period before
        self.tripped = False

    def add(self, token: int) -> None:
        tokens, window = self._tokens, self._window
        position = len(tokens)
        tokens.append(token)
        leaving = tokens[position - window] if position >= window else 0
        self._hash = (self._hash * _BASE + token - leaving * self._oldest_weight) % _MODULUS
        if position + 1 < window:
            return
        seen = self._last_seen.get(self._hash, position)
        self._last_seen[self._hash] = position
        if self._period and token == tokens[position - self._period]:
            self._repeated += 1
        else:
            self._period, self._repeated = position - seen, window
        period = self._period
        self.tripped = period > 0 and (
            self._repeated + period >= max(self._length, LEAST_TURNS * period)
        )
