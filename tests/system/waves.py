"""Sends requests through the resuming client, and disturbs the servers while they stream."""

from concurrent.futures import ThreadPoolExecutor

from steadyserve import Client, ServerError, join
from tests.support.cluster import PATIENCE, wait_until


class Wave:
    """Requests that run at once. It begins when half of them have had a token."""

    def __init__(self, tokenizers, requests):
        self._addresses = [tokenizer.address for tokenizer in tokenizers]
        self._streaming = set()
        pool = ThreadPoolExecutor(len(requests))
        self._futures = [pool.submit(self._ask, *pair) for pair in enumerate(requests)]
        pool.shutdown(wait=False)
        wait_until(lambda: 2 * len(self._streaming) >= len(requests) or not self.open, "tokens")

    @property
    def open(self):
        return sum(not future.done() for future in self._futures)

    def answers(self):
        return [future.result() for future in self._futures]

    def _ask(self, index, request):
        first = index % len(self._addresses)
        addresses = self._addresses[first:] + self._addresses[:first]
        pieces = []
        with Client(addresses, retry_seconds=PATIENCE) as client:
            try:
                for piece in client.stream(request, timeout=2 * PATIENCE):
                    pieces.append(piece)
                    if piece.choices:
                        self._streaming.add(index)
            except ServerError as error:
                return error
        return join(pieces)
