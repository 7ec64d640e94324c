"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back only what could still become a stop string.

    The first to be completed wins, and of those the longest, so it does not matter how the text
    was cut. A piece's cost does not depend on how much text came before.
    """

    def __init__(self, stops: Sequence[str], include_match: bool) -> None:
        self._stops = stops
        self._first_letters = frozenset(stop[0] for stop in stops)
        self._include_match = include_match
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, armed: bool = True) -> str:
        """The text that is now safe to send. A match completed while not armed is plain text."""
        if not self._held and self._first_letters.isdisjoint(text):
            return text
        window = self._held + text
        if armed and (match := self._first_match(window)):
            end, start = match
            self.matched, self._held = window[start:end], ""
            return window[: end if self._include_match else start]
        start = self._first_partial_match(window)
        self._held = window[start:]
        return window[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, window: str) -> tuple[int, int] | None:
        """The end and the start of a match that ends past the held text."""
        matches = []
        for stop in self._stops:
            start = window.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)

    def _first_partial_match(self, window: str) -> int:
        for start, letter in enumerate(window):
            if letter in self._first_letters:
                tail = window[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
