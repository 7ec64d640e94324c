"""The totals in a scheduler's status. Their names are published: add, but never rename."""

from collections import Counter
from collections.abc import Mapping

NAMES = (
    "steps",
    "mixed_steps",  # with both prefill and decode
    "computed_tokens",
    "generated_tokens",
    "prefix_cache_queries",  # in tokens
    "prefix_cache_hits",
    "preemptions",
    "overload_refusals",
    "failovers",  # sequences that moved because their worker was lost
    "numerics_moves",
    "workers_lost",
    "workers_refused",
    "audits",
    "audits_skipped",
    "canaries",
    "canary_tokens",
)

# Each counts a guard that fired, so all stay at zero on a healthy server.
GUARDS = (
    "bad_results",
    "not_finite_retries",
    "not_finite_failures",
    "step_errors",
    "suspects_isolated",
    "poison_failures",
    "stalls",
    "no_worker_failures",
    "canary_mismatches",
    "newcomer_mismatches",
    "audit_mismatches",
    "audits_undecided",
    "quarantines",
)

_MAX_NAMES = 128


def new_counters() -> Counter[str]:
    return Counter(dict.fromkeys(NAMES + GUARDS, 0))


def add_reported(counters: Counter[str], increments: Mapping[str, int]) -> None:
    """Add what a worker counted."""
    for name, increment in increments.items():
        if name in counters or len(counters) < _MAX_NAMES:
            counters[name] = (counters[name] + increment) % 2**63
