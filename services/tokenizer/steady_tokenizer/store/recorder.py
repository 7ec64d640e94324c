"""Writes running requests to the store, in batches and off the token path."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Sequence

from steady_tokenizer.store.interface import Standing, State, Store, StoreUnavailable, Update
from steadyserve.internal.v1.record_pb2 import RecordBatch

_SAVE_SECONDS = 0.5
_UPDATES_PER_CALL = 256


def new_lease() -> str:
    return secrets.token_hex(8)


class Recording:
    """One generation's hold on its record. It keeps all it wrote, in case the store forgets."""

    def __init__(self, key: str, lease: str, batches: Sequence[bytes] = ()) -> None:
        self.key = key
        self.lease = lease
        self.header = b""
        self.unsaved = RecordBatch()
        self.state = State.RUNNING
        self.error = b""
        self.held: bool | None = None  # None until the store has answered
        self.on_cancelled: Callable[[], None] = lambda: None
        self._batches = list(batches)
        self._saved_batches = len(batches)

    def update(self) -> Update:
        if batch := self.unsaved.SerializeToString():
            self._batches.append(batch)
            self.unsaved = RecordBatch()
        header = self.header if self.held is None else b""
        batches = () if self.held is False else self._batches[self._saved_batches :]
        return Update(
            self.key, self.lease, self.state, header, self._saved_batches, batches, self.error
        )

    def take(self, standing: Standing) -> bool:
        """Returns whether the store lacks something that this recording may write."""
        self.held = None if standing.state is None else standing.held
        self._saved_batches = min(standing.batches, len(self._batches))
        if standing.state is State.CANCELLED:
            self.on_cancelled()
        return self.held is None or (self.held and self._saved_batches < len(self._batches))


class Recorder:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._recordings: set[Recording] = set()
        self._urgent: set[Recording] = set()
        self._saving = asyncio.Lock()
        self._has_urgent = asyncio.Event()

    def add(self, recording: Recording) -> None:
        self._recordings.add(recording)
        self.save_soon(recording)

    def save_soon(self, recording: Recording) -> None:
        if recording in self._recordings:
            self._urgent.add(recording)
            self._has_urgent.set()

    async def flush(self) -> None:
        """Saves what is urgent. Callers that come together share one round trip."""
        await asyncio.shield(self._flush())

    async def flush_all(self) -> None:
        self._urgent |= self._recordings
        await self.flush()

    async def run(self) -> None:
        while True:
            await self._has_urgent.wait()
            while self._recordings:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SAVE_SECONDS):
                        while await self._has_urgent.wait():
                            self._has_urgent.clear()
                            await self.flush()
                await self.flush_all()
            self._has_urgent.clear()

    async def _flush(self) -> None:
        async with self._saving:
            due, self._urgent = list(self._urgent & self._recordings), set()
            for start in range(0, len(due), _UPDATES_PER_CALL):
                await self._save(due[start : start + _UPDATES_PER_CALL])

    async def _save(self, recordings: list[Recording]) -> None:
        updates = [recording.update() for recording in recordings]
        try:
            standings = await self.store.save(updates)
        except StoreUnavailable:
            # Those that have ended are let go: a resume replays what their records lack.
            self._recordings -= {r for r in recordings if r.state is not State.RUNNING}
            return
        for recording, update, standing in zip(recordings, updates, standings, strict=True):
            if recording.take(standing):
                self.save_soon(recording)
            elif update.state is not State.RUNNING:
                self._recordings.discard(recording)
