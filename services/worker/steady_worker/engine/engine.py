"""Carries out the scheduler's steps. It is synchronous and does no I/O.

An attempt is *admitted* into a slot. Each *grant* lets it write some more KV: a pass feeds the
tokens it already has, and on reaching their end draws the next. Once it ends, or is preempted or
cancelled, it is *released*.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable

from steady_common.telemetry import Span
from steady_worker.engine.admission import find_problem, sampling_of
from steady_worker.engine.drafts import PassCost
from steady_worker.engine.grammar import Grammars, wait_for_any
from steady_worker.engine.sequence import Sequence
from steady_worker.runner import Pass, Runner
from steadyserve.internal.v1.sequence_pb2 import FAILURE_KIND_INVALID, Finish
from steadyserve.internal.v1.worker_pb2 import Admission, Grant, Step, StepResult

log = logging.getLogger(__name__)

GRAMMAR_WAIT_SECONDS = 0.05


class Engine:
    def __init__(self, runner: Runner, grammars: Grammars, cost: PassCost) -> None:
        self.runner = runner
        self.cost = cost
        self._grammars = grammars
        self._sequences: dict[int, Sequence] = {}
        self._spans: dict[int, Span] = {}
        # Lowest first, so that the tables' far rows take memory only under load.
        self._free_slots = list(reversed(range(runner.capacity.sequences)))
        self._counters: Counter[str] = Counter()

    def step(self, step: Step, interrupted: Callable[[], bool] = lambda: False) -> StepResult:
        """`interrupted` is asked between passes. This raises only if the device is unusable."""
        started = time.perf_counter()
        result = StepResult(number=step.number)
        try:
            self._step(step, interrupted, result)
        except Exception as error:
            attempts = [self._sequences.get(grant.attempt) for grant in step.grants]
            lost = [sequence for sequence in attempts if sequence and not sequence.end_reported]
            requests = ", ".join(sequence.request_id for sequence in lost)
            log.exception("step %d raised, with requests %s", step.number, requests)
            for sequence in lost:
                sequence.ended = sequence.end_reported = True
                self._end_span(sequence, "its step raised")
            result = StepResult(number=step.number, error=f"{type(error).__name__}: {error}")
            self.runner.wait()
        result.seconds = time.perf_counter() - started
        return result

    def clear(self) -> None:
        for attempt in list(self._sequences):
            self._release(attempt)

    def _step(self, step: Step, interrupted: Callable[[], bool], result: StepResult) -> None:
        for attempt in step.releases:
            self._release(attempt)
        for admission in step.admissions:
            self._admit(admission)
        granted = [sequence for sequence in map(self._grant, step.grants) if sequence]
        for _ in range(max(1, step.passes)):
            if not self._run_pass(granted):
                break
            result.passes += 1
            if any(sequence.ended for sequence in granted) or interrupted():
                break
        for sequence in granted:
            sequence.report(result.sequences.add())
            if sequence.ended:
                self._end_span(sequence)
        if self._counters:
            result.counters.update(self._counters)
            self._counters.clear()

    def _run_pass(self, granted: list[Sequence]) -> bool:
        running, rows = _take_turns(granted)
        if not running and (grammars := [s.grammar for s in granted if s.grammar and not s.ended]):
            wait_for_any(grammars, GRAMMAR_WAIT_SECONDS)
            running, rows = _take_turns(granted)
        if not running:
            return False
        capacity = self.runner.capacity
        if (spare := capacity.batch_tokens - rows) < 0:
            raise ValueError(
                f"{rows} tokens were granted, and a pass holds {capacity.batch_tokens}"
            )
        least_chance = self.cost.least_chance(len(running))
        plan = Pass()
        for sequence in running:
            most = min(capacity.draft_tokens, spare)
            sequence.add_to(plan, sequence.propose(most, least_chance) if most else [])
            spare -= len(sequence.drafts)
        drawn = self.runner.run(plan)
        accepted = sum([sequence.take(drawn) for sequence in running])
        if tried := len(plan.token_ids) - rows:
            self._counters.update(draft_tokens=tried, draft_tokens_accepted=accepted)
        return True

    def _admit(self, admission: Admission) -> None:
        runner, spec = self.runner, admission.spec
        limits = (runner.vocab_size, runner.capacity.context)
        sequence = self._sequences[admission.attempt] = Sequence(admission, *limits)
        attributes: dict[str, str | int] = {
            "steady.request_id": spec.request_id,
            "steady.choice": spec.choice,
            "steady.cached_tokens": admission.cached_tokens,
            "steady.replayed_tokens": len(spec.output_ids),
        }
        if spec.traceparent:
            self._spans[admission.attempt] = Span("worker.sequence", spec.traceparent, attributes)
        problem = find_problem(admission, *limits) if self._free_slots else "every slot is taken"
        if problem:
            sequence.fail(FAILURE_KIND_INVALID, f"the worker cannot run this sequence: {problem}")
            return
        sequence.slot = self._free_slots.pop()
        cached = sequence.tokens[: admission.cached_tokens]
        runner.slots.begin(sequence.slot, sampling_of(admission, *limits), cached)
        sequence.start(spec.parameters, self._grammars, runner.capacity.draft_tokens > 0)

    def _grant(self, grant: Grant) -> Sequence | None:
        sequence = self._sequences.get(grant.attempt)
        if sequence is None or sequence.end_reported:
            return None
        runner = self.runner
        if grant.new_blocks and not sequence.ended:
            blocks = list(grant.new_blocks)
            if max(blocks) >= runner.kv_blocks:
                raise ValueError(f"block {max(blocks)} is outside a pool of {runner.kv_blocks}")
            runner.slots.set_blocks(sequence.slot, sequence.blocks, blocks)
            sequence.blocks += len(blocks)
        covered = sequence.blocks * runner.kernels.block_size
        sequence.writable = min(sequence.computed + grant.slots, covered)
        return sequence

    def _release(self, attempt: int) -> None:
        if (sequence := self._sequences.pop(attempt, None)) is None:
            return
        self._end_span(sequence)
        if sequence.grammar is not None:
            sequence.grammar.close()
        if sequence.slot >= 0:
            self.runner.slots.end(sequence.slot)
            self._free_slots.append(sequence.slot)

    def _end_span(self, sequence: Sequence, error: str = "") -> None:
        if (span := self._spans.pop(sequence.attempt, None)) is None:
            return
        attributes: dict[str, str | int] = {
            "gen_ai.usage.input_tokens": sequence.prompt_length,
            "gen_ai.usage.output_tokens": len(sequence.tokens) - sequence.prompt_length,
            "steady.finish": Finish.Name(sequence.finish),
        }
        span.end(attributes, sequence.failure.message if sequence.failure else error)


def _take_turns(granted: list[Sequence]) -> tuple[list[Sequence], int]:
    """Those that have tokens to feed, and how many in all."""
    running, rows = [], 0
    for sequence in granted:
        if fed := sequence.take_turn():
            running.append(sequence)
            rows += fed
    return running, rows
