"""Which scheduler a worker belongs to. Every worker works it out alike from the same census."""

import hashlib
from collections.abc import Collection, Mapping

Census = Mapping[str, Collection[str]]  # the workers of each scheduler that takes any


def choose(census: Census, worker_id: str) -> str:
    """The emptiest. Ties fall differently for each worker, as many may be choosing at once."""

    def rank(scheduler: str) -> tuple[int, bytes]:
        others = len(census[scheduler]) - (worker_id in census[scheduler])
        return others, hashlib.sha256(f"{worker_id} {scheduler}".encode()).digest()

    return min(census, key=rank)


def moves(census: Census) -> dict[str, str]:
    """The fewest workers whose moves even the schedulers out, and where each goes."""
    if not census:
        return {}
    share, extra = divmod(sum(map(len, census.values())), len(census))
    surplus: list[str] = []
    vacancies: list[str] = []
    for place, scheduler in enumerate(sorted(census, key=lambda s: (-len(census[s]), s))):
        quota = share + (place < extra)
        surplus += sorted(census[scheduler])[quota:]
        vacancies += [scheduler] * (quota - len(census[scheduler]))
    return dict(zip(surplus, vacancies, strict=True))
