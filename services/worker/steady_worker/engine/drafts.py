"""Guesses the next tokens by finding the last ones earlier in the same sequence.

A guess is kept only if the sampler picks it, so nothing here can change an answer.
"""

from dataclasses import dataclass
from itertools import count

# How often a match of each length goes on for another token, until a sequence has shown its own.
PRIOR_HIT_RATES = (0.0, 0.0, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.95)
LONGEST_MATCH = len(PRIOR_HIT_RATES) - 1
MEMORY = 0.85  # the weight that a hit rate keeps at each token
CAUTION = 1.25


@dataclass(frozen=True)
class PassCost:
    """Measured at start. A pass takes `fixed` seconds, and more for each of its rows."""

    fixed: float
    per_draw: float  # a row that a token is drawn from
    per_prompt_token: float

    def least_chance(self, sequences: int) -> float:
        """How likely a draft must be to earn its row. In a full batch, none is."""
        return CAUTION * self.per_draw / (self.per_draw + self.fixed / sequences)


class Drafter:
    """It checks its guess against every token, drafted or not, so it backs off at no cost."""

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list. Call `observe` after each append."""
        self._tokens = tokens
        # Each run of two or three tokens, and the position after its latest occurrence.
        earlier = tokens[:-1]
        self._after: dict[tuple[int, ...], int] = {}
        for size in (2, 3):
            runs = zip(*(earlier[start:] for start in range(size)), strict=False)
            self._after.update(zip(runs, count(size), strict=False))
        self._hit_rates = list(PRIOR_HIT_RATES)
        self._source = 0  # the position that the next token is guessed to repeat
        self._matched = 0
        self._look_up()

    def observe(self) -> None:
        tokens, matched = self._tokens, self._matched
        hit = matched > 0 and tokens[self._source] == tokens[-1]
        if matched:
            self._hit_rates[matched] = self._hit_rates[matched] * MEMORY + hit * (1 - MEMORY)
        if hit:
            self._source += 1
            self._matched = min(matched + 1, LONGEST_MATCH)
        else:
            self._look_up()
        self._after[tuple(tokens[-2:])] = self._after[tuple(tokens[-3:])] = len(tokens)

    def propose(self, most: int, least_chance: float) -> list[int]:
        chance, size = 1.0, 0
        while size < most:
            chance *= self._hit_rates[min(self._matched + size, LONGEST_MATCH)]
            if chance <= least_chance:
                break
            size += 1
        return self._tokens[self._source : self._source + size]

    def _look_up(self) -> None:
        tokens = self._tokens
        source = self._after.get(tuple(tokens[-3:])) or self._after.get(tuple(tokens[-2:]), 0)
        matched = 0
        while matched < min(source, LONGEST_MATCH) and (
            tokens[source - 1 - matched] == tokens[-1 - matched]
        ):
            matched += 1
        self._source, self._matched = source, matched
