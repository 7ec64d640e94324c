"""One sequence's tokens to text, a token at a time."""

from codecs import utf_8_decode
from collections import deque
from typing import Protocol

from steady_tokenizer.output.stop_strings import StopStrings
from steady_tokenizer.vocabulary import Vocabulary
from steadyserve.internal.v1.record_pb2 import TextOptions


class TextSink(Protocol):
    def text(self, text: str) -> None: ...

    def control(self, spelling: str) -> None:
        """A control token, as opposed to text that spells one."""


class Detokenizer:
    """What reaches the sink after each token is a function of the tokens so far alone.

    So a joined stream equals the plain answer, and a stream can be resumed at any token.
    """

    def __init__(
        self, vocabulary: Vocabulary, options: TextOptions, sink: TextSink, min_tokens: int = 0
    ) -> None:
        self._token_bytes = vocabulary.token_bytes
        # Outside a chat no parser looks for control tokens, so those that are shown are text.
        are_text = not options.skip_special_tokens and not options.HasField("chat")
        self._control_ids = frozenset() if are_text else vocabulary.special_ids
        self._stop_list = list(options.stop)
        self._stops = StopStrings(self._stop_list, options.include_stop)
        self._include_stop = options.include_stop
        self._sink = sink
        self._tokens_until_armed = min_tokens
        self._partial_character = b""
        self._chars_fed = 0
        self._chars_sent = 0
        self._held_controls: deque[tuple[int, str]] = deque()  # with their places in the text
        self.stop_string: str | None = None

    def add(self, token_id: int) -> None:
        """Takes a checked id. Once `stop_string` is set, the text has ended."""
        self._tokens_until_armed -= 1
        data = self._token_bytes[token_id]
        if token_id in self._control_ids:
            self._add_control(data.decode())
            return
        data = self._partial_character + data
        text, used = utf_8_decode(data, "replace", False)
        self._partial_character = data[used:]
        if self._stop_list:
            self._add_text(text)
        elif text:
            self._sink.text(text)

    def finish(self) -> None:
        """Sends what was held back."""
        if self.stop_string is None:
            self._add_text(self._partial_character.decode(errors="replace"))
        self._partial_character = b""
        self._send(self._stops.flush())

    def _add_text(self, text: str) -> None:
        self._chars_fed += len(text)
        self._send(self._stops.feed(text, self._tokens_until_armed <= 0))
        self.stop_string = self._stops.matched

    def _add_control(self, spelling: str) -> None:
        stops_here = spelling in self._stop_list and self._tokens_until_armed <= 0
        if stops_here:
            self.finish()
            self.stop_string = spelling
        if self._include_stop or not stops_here:
            self._held_controls.append((self._chars_fed, spelling))
            self._send("")

    def _send(self, text: str) -> None:
        start, self._chars_sent = self._chars_sent, self._chars_sent + len(text)
        while self._held_controls and self._held_controls[0][0] <= self._chars_sent:
            place, spelling = self._held_controls.popleft()
            if place > start:
                self._sink.text(text[: place - start])
                text, start = text[place - start :], place
            self._sink.control(spelling)
        if text:
            self._sink.text(text)
