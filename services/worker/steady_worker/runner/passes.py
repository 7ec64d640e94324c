"""What goes into a forward pass and what comes out, as plain lists."""

from dataclasses import dataclass, field


class Pass:
    """The tokens of one forward pass, a row each, and the rows to choose a next token from."""

    __slots__ = ("draw_rows", "forced_ids", "masks", "positions", "slots", "starts", "token_ids")

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.slots: list[int] = []
        self.starts = [0]
        self.draw_rows: list[int] = []
        self.forced_ids: list[int] = []
        self.masks: dict[int, bytes] = {}

    def add(self, slot: int, position: int, token_ids: list[int]) -> int:
        """Add a sequence's tokens from `position` on, and return the row of the first."""
        first, count = self.starts[-1], len(token_ids)
        self.token_ids += token_ids
        self.positions += range(position, position + count)
        self.slots += [slot] * count
        self.starts.append(first + count)
        return first

    def draw(self, row: int, mask: bytes | None = None) -> None:
        """Choose the token after `row`. Bit i of the little-endian `mask` allows id i."""
        if mask is not None:
            self.masks[len(self.draw_rows)] = mask
        self.draw_rows.append(row)
        self.forced_ids.append(-1)

    def score(self, row: int, next_ids: list[int]) -> None:
        """Take the logprobs of known tokens, one after each row from `row` on."""
        self.draw_rows += range(row, row + len(next_ids))
        self.forced_ids += next_ids


@dataclass(slots=True)
class Drawn:
    """An entry for each draw or score, in order. What a slot did not ask for is stale or absent."""

    status: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
