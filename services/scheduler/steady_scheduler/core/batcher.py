"""One worker's steps: who runs in the next one, and which are in flight."""

from collections import Counter, deque
from dataclasses import dataclass, field

from steady_scheduler.core.pace import MAX_PASSES, Pace
from steady_scheduler.core.seats import Seats
from steady_scheduler.core.sequence import Attempt
from steadyserve.internal.v1.worker_pb2 import Hello, Step, StepResult

STEPS_IN_FLIGHT = 2  # one runs and one waits, so the worker never waits for a round trip
_PROMPTS_SIDE_BY_SIDE = 8
_JUST_ANSWERED_SECONDS = 0.5


@dataclass(slots=True)
class Flight:
    """A step that has not come back."""

    number: int
    slots: dict[Attempt, int] = field(default_factory=dict)
    passes: int = 1
    rows: int = 0  # in one pass, without drafts
    prefill: bool = False
    alone: bool = False  # it tests a suspect


class Batcher:
    """Every stream advances in every step. Prompts get what is left of the token budget."""

    def __init__(self, hello: Hello, seats: Seats, pace: Pace, counters: Counter[str]) -> None:
        self.flights: deque[Flight] = deque()
        self._budget = hello.max_batch_tokens
        self._drafts = hello.draft_tokens
        self._seats = seats
        self._pace = pace
        self._counters = counters
        self._steps = 0
        self._busy_since = 0.0  # when the oldest step in flight began, as far as we can tell
        self._answered_at = -_JUST_ANSWERED_SECONDS
        self._alone: Attempt | None = None

    def plan(self, step: Step, now: float) -> bool:
        """Fill in the next step. False if none should be sent now."""
        flight = Flight(self._steps + 1)
        if self._alone and not (self._is_live(self._alone) and self._alone.sequence.suspect):
            self._alone = None
        if self._alone or self._seats.suspects:
            if self.flights:
                return False
            self._plan_alone(step, flight, now)
        else:
            if len(self.flights) >= STEPS_IN_FLIGHT and not self._may_cut_in():
                return False
            self._plan_batch(step, flight)
            if not flight.slots and not self._seats.releases:
                return False

        self._steps = step.number = flight.number
        step.passes = flight.passes
        step.releases.extend(self._seats.releases)
        self._seats.releases.clear()
        if not self.flights:
            self._busy_since = now
        self.flights.append(flight)
        self._counters["steps"] += 1
        return True

    def land(self, result: StepResult, now: float) -> Flight | None:
        """Take the oldest step out of flight. None if this is not its result."""
        if not self.flights or self.flights[0].number != result.number:
            return None
        flight = self.flights.popleft()
        self._busy_since = self._answered_at = now
        for attempt, slots in flight.slots.items():
            attempt.in_flight -= slots
        if not result.error:
            self._pace.observe(result.passes, flight.rows, result.seconds, prefill=flight.prefill)
        return flight

    def live(self, flight: Flight) -> list[Attempt]:
        return [attempt for attempt in flight.slots if self._is_live(attempt)]

    def is_stalled(self, now: float, floor: float) -> bool:
        waited = now - self._busy_since
        if not self.flights or waited <= floor:
            return False
        flight = self.flights[0]
        context = max((attempt.granted for attempt in flight.slots), default=0)
        timeout = floor + self._pace.patience(flight.passes, flight.rows, context)
        # If the machine was only slow, what was given up on before gets longer this time.
        deaths = max((attempt.sequence.deaths for attempt in flight.slots), default=0)
        return waited > timeout * (1 + deaths)

    def _is_live(self, attempt: Attempt) -> bool:
        return attempt.sequence.attempt is attempt

    def _may_cut_in(self) -> bool:
        """One more step goes out for a newcomer: on seeing it, the worker cuts decodes short."""
        return (
            len(self.flights) == STEPS_IN_FLIGHT
            and not self.flights[-1].prefill
            and bool(self._seats.prefilling or self._seats.seat_next())
        )

    def _plan_batch(self, step: Step, flight: Flight) -> None:
        seats = self._seats
        streams = len(seats.attempts) - len(seats.prefilling)
        budget = self._budget - streams
        if streams:
            budget = min(budget, self._pace.slice_tokens(streams))
        self._seat_prompts(budget)

        slots = 1
        if streams and not seats.prefilling:
            flight.passes = self._pace.passes(streams)
            slots = flight.passes * (1 + self._drafts)  # it fits drafts into its budget itself
        for attempt in [a for a in seats.attempts.values() if a not in seats.prefilling]:
            left = attempt.limit - attempt.granted
            # Slots for drafts may go unused, so some are kept for the step that waits behind.
            wanted = min(slots, left, max(flight.passes, left // 2))
            # An older one may just have preempted it.
            if wanted and self._is_live(attempt) and (room := seats.make_room(attempt, wanted)):
                self._grant(step, flight, attempt, room)
        flight.rows = decodes = len(flight.slots)

        for attempt, chunk in self._share(budget).items():
            self._grant(step, flight, attempt, chunk)
            flight.rows += chunk
            flight.prefill = True
        if decodes and flight.prefill:
            self._counters["mixed_steps"] += 1

    def _seat_prompts(self, budget: int) -> None:
        """Enough to fill the budget, and a few more, so that a short one can pass a long one."""
        seats = self._seats
        unfilled = sum(attempt.unfilled for attempt in seats.prefilling)
        while unfilled < budget or len(seats.prefilling) < _PROMPTS_SIDE_BY_SIDE:
            if not (attempt := seats.seat_next()):
                break
            unfilled += attempt.unfilled

    def _share(self, budget: int) -> dict[Attempt, int]:
        """Half for the oldest prompt, which so cannot starve. The rest goes shortest first."""
        if not (prefilling := self._seats.prefilling):
            return {}
        oldest = next(iter(prefilling))
        chunks = {oldest: min(oldest.unfilled, (budget + 1) // 2)}
        budget -= chunks[oldest]
        for attempt in sorted(prefilling, key=lambda attempt: attempt.unfilled):
            if not budget:
                break
            had = chunks.get(attempt, 0)
            chunks[attempt] = min(attempt.unfilled, had + budget)
            budget -= chunks[attempt] - had
        return chunks

    def _plan_alone(self, step: Step, flight: Flight, now: float) -> None:
        if not self._alone:
            if now - self._answered_at > _JUST_ANSWERED_SECONDS:
                return  # an empty step first: nobody is blamed for a worker that was already dead
            self._alone = self._seats.seat_suspect()
        attempt = self._alone
        flight.alone = True
        if attempt.unfilled > 0:
            flight.prefill = True
            slots = flight.rows = min(attempt.unfilled, self._budget)
        else:
            flight.rows = 1
            slots = flight.passes = min(attempt.sequence.cleared_at - attempt.granted, MAX_PASSES)
        self._grant(step, flight, attempt, slots)

    def _grant(self, step: Step, flight: Flight, attempt: Attempt, slots: int) -> None:
        if not attempt.blocks_sent:
            admission = step.admissions.add(
                attempt=attempt.id,
                cached_tokens=attempt.computed,
                hash_logits=attempt.sequence.trace is not None,
            )
            attempt.sequence.describe(admission.spec)
        grant = step.grants.add(attempt=attempt.id, slots=slots)
        if len(attempt.blocks) > attempt.blocks_sent:
            grant.new_blocks.extend(attempt.blocks[attempt.blocks_sent :])
            attempt.blocks_sent = len(attempt.blocks)
        flight.slots[attempt] = slots
        attempt.in_flight += slots
        if attempt.unfilled <= 0:
            self._seats.prefilling.pop(attempt, None)
