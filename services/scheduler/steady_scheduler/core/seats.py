"""Who waits for one worker, who has a seat on it, and which blocks each holds."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from steady_scheduler.core.backlog import Backlog
from steady_scheduler.core.blocks import BlockPool
from steady_scheduler.core.sequence import Attempt, Sequence
from steadyserve.internal.v1.worker_pb2 import Hello

_WORTH_WAITING_TOKENS = 256


class Seats:
    """Seats are given in order of arrival, and taken back from the youngest."""

    def __init__(
        self, hello: Hello, attempt_ids: Iterator[int], backlog: Backlog, counters: Counter[str]
    ) -> None:
        self.block_size = hello.block_size
        self.capacity = min(hello.max_sequences, hello.max_batch_tokens)
        self.pool = BlockPool(hello.kv_blocks)
        self.queue: OrderedDict[Sequence, None] = OrderedDict()
        self.suspects: dict[Sequence, None] = {}  # they wait to run alone
        self.attempts: dict[int, Attempt] = {}  # oldest first
        self.prefilling: dict[Attempt, None] = {}  # those with known tokens still to be granted
        self.releases: list[int] = []  # attempts that the worker has yet to be told to forget
        self._attempt_ids = attempt_ids
        self._backlog = backlog
        self._counters = counters
        self._waiting: dict[Sequence, int] = {}  # in any of the lines, with the tokens to compute
        self._waiting_tokens = 0
        self._computing: dict[bytes, Attempt] = {}  # blocks on their way into the cache
        self._parked: dict[bytes, dict[Sequence, None]] = {}
        self._short_of_blocks: tuple[Sequence, int] | None = None  # who, with how many free

    def __len__(self) -> int:
        return len(self.attempts) + len(self._waiting)

    def sequences(self) -> list[Sequence]:
        return [attempt.sequence for attempt in self.attempts.values()] + list(self._waiting)

    @property
    def blocked(self) -> bool:
        """The head of the queue must wait for another sequence to end."""
        return bool(self.queue) and (
            len(self.attempts) >= self.capacity or self._short_of_blocks is not None
        )

    @property
    def prefill_owed(self) -> int:
        return self._waiting_tokens + sum(attempt.unfilled for attempt in self.prefilling)

    def reusable_tokens(self, sequence: Sequence) -> int:
        """How much of it is in the cache, or will be soon."""
        keys = sequence.reusable_keys(self.block_size)
        return self._computing_until(keys, len(self.pool.lookup(keys))) * self.block_size

    def enqueue(self, sequence: Sequence, *, first: bool = False, reusable: int = 0) -> None:
        self._waiting[sequence] = len(sequence.tokens) - reusable
        self._waiting_tokens += self._waiting[sequence]
        self._backlog.add(sequence)
        if sequence.suspect:
            self.suspects[sequence] = None
        else:
            self.queue[sequence] = None
            self.queue.move_to_end(sequence, last=not first)

    def remove(self, sequence: Sequence) -> None:
        """The one way out, however a sequence ends or moves."""
        if sequence.attempt:
            self._unseat(sequence.attempt)
        else:
            self._stop_waiting(sequence)

    def seat_next(self) -> Attempt | None:
        """Seat the first in the queue, if there is room."""
        while self.queue and len(self.attempts) < self.capacity:
            sequence = next(iter(self.queue))
            if self._short_of_blocks:
                who, free = self._short_of_blocks
                if who is sequence and self.pool.free <= free:
                    return None
                self._short_of_blocks = None
            keys = sequence.reusable_keys(self.block_size)
            cached = self.pool.lookup(keys)
            if self._park(sequence, keys, len(cached)):
                continue
            missing = self._blocks_for(len(sequence.tokens)) - len(cached)
            # A block is left for each of the others, or the newcomer would be preempted at once.
            if missing + self.pool.count_free(cached) + len(self.attempts) > self.pool.free:
                self._short_of_blocks = (sequence, self.pool.free)
                return None
            return self._seat(sequence, cached, missing)
        return None

    def seat_suspect(self) -> Attempt:
        """Seat the first suspect, with all the blocks that it needs to be cleared."""
        sequence = next(iter(self.suspects))
        blocks = self._blocks_for(max(len(sequence.tokens), sequence.cleared_at))
        while blocks > self.pool.free or len(self.attempts) >= self.capacity:
            self._preempt(self._youngest())
        return self._seat(sequence, [], blocks)

    def make_room(self, attempt: Attempt, slots: int) -> int:
        """Grow its block table for up to so many more slots, and return how many it covers."""
        covered = len(attempt.blocks) * self.block_size - attempt.granted
        if covered >= slots:
            return slots
        # With a step in flight it may yet end, or turn out not to have used its slots.
        if not covered and not attempt.in_flight:
            while not self.pool.free and (victim := self._youngest()) is not attempt:
                self._preempt(victim)
        # When blocks are scarce, nobody takes more than it needs for one token.
        spare = self.pool.free if self.pool.free > len(self.attempts) else int(not covered)
        count = min(self._blocks_for(slots - covered), spare, self.pool.free)
        attempt.blocks += self.pool.allocate(count)
        return min(slots, covered + count * self.block_size)

    def publish(self, attempt: Attempt) -> None:
        """Offer the cache its full blocks. Call this once a finite row has been drawn from them."""
        full = attempt.computed // self.block_size
        if full > attempt.published and attempt.sequence.uses_cache:
            keys = attempt.sequence.keys(self.block_size)
            for index in range(attempt.published, full):
                self.pool.publish(attempt.blocks[index], keys[index])
                self._stop_computing(keys[index], attempt)
            attempt.published = full

    def _seat(self, sequence: Sequence, cached: list[int], missing: int) -> Attempt:
        self._stop_waiting(sequence)
        self.pool.share(cached)
        known, hit = len(sequence.tokens), len(cached) * self.block_size
        attempt = sequence.attempt = Attempt(
            id=next(self._attempt_ids),
            sequence=sequence,
            blocks=cached + self.pool.allocate(missing),
            known=known,
            limit=sequence.limit,
            computed=hit,
            published=len(cached),
        )
        self.attempts[attempt.id] = attempt
        self.prefilling[attempt] = None
        for key in self._unpublished_keys(attempt):
            self._computing.setdefault(key, attempt)
        if sequence.client and sequence.cached_tokens is None:
            sequence.cached_tokens = min(hit, len(sequence.request.prompt))
            self._counters["prefix_cache_queries"] += known
            self._counters["prefix_cache_hits"] += hit
        sequence.note("seated", cached_tokens=hit)
        return attempt

    def _unseat(self, attempt: Attempt) -> None:
        # Steps run in order, so its blocks may be granted again while it still has one in flight.
        del self.attempts[attempt.id]
        self.prefilling.pop(attempt, None)
        if attempt.blocks_sent:
            self.releases.append(attempt.id)
        for key in self._unpublished_keys(attempt):
            self._stop_computing(key, attempt)
        self.pool.release(attempt.blocks)
        self._short_of_blocks = None
        attempt.sequence.attempt = None

    def _preempt(self, attempt: Attempt) -> None:
        self._unseat(attempt)
        self.enqueue(attempt.sequence, first=True)
        self._counters["preemptions"] += 1
        attempt.sequence.note("preempted")

    def _youngest(self) -> Attempt:
        return next(reversed(self.attempts.values()))

    def _stop_waiting(self, sequence: Sequence) -> None:
        self._waiting_tokens -= self._waiting.pop(sequence)
        self._backlog.discard(sequence)
        self.queue.pop(sequence, None)
        self.suspects.pop(sequence, None)
        if sequence.parked_on:
            del self._parked[sequence.parked_on][sequence]
            sequence.parked_on = None
        if self._short_of_blocks and self._short_of_blocks[0] is sequence:
            self._short_of_blocks = None

    def _park(self, sequence: Sequence, keys: list[bytes], cached: int) -> bool:
        """Set it aside if another attempt is computing its next blocks, and will end soon."""
        until = self._computing_until(keys, cached)
        if until == cached:
            return False
        key = keys[until - 1]
        leader = self._computing[key]
        own_work = len(sequence.tokens) - cached * self.block_size
        if leader.known - leader.computed > 2 * own_work + _WORTH_WAITING_TOKENS:
            return False
        del self.queue[sequence]
        self._parked.setdefault(key, {})[sequence] = None
        sequence.parked_on = key
        return True

    def _computing_until(self, keys: list[bytes], index: int) -> int:
        while index < len(keys) and keys[index] in self._computing:
            index += 1
        return index

    def _stop_computing(self, key: bytes, attempt: Attempt) -> None:
        if self._computing.get(key) is attempt:
            del self._computing[key]
            for sequence in reversed(self._parked.pop(key, {})):
                sequence.parked_on = None
                self.queue[sequence] = None
                self.queue.move_to_end(sequence, last=False)

    def _unpublished_keys(self, attempt: Attempt) -> list[bytes]:
        if not attempt.sequence.uses_cache:
            return []
        keys = attempt.sequence.keys(self.block_size)
        return keys[attempt.published : attempt.known // self.block_size]

    def _blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)
