"""What is wrong with one request's answers."""

from dataclasses import dataclass

from steady_cli.verify.cases import Case
from steady_cli.verify.endpoint import Reply

KINDS = {
    "text": "gave other text under load",
    "logprobs": "gave the same text, but other logprobs",
    "looped": "ended in an exact loop",
    "failed": "failed",
}
LOOP_REPEATS = 8
LOOP_CHARACTERS = 32
LONGEST_LOOP_UNIT = 200
EXCERPT = 40


@dataclass(frozen=True)
class Finding:
    request: int
    sampling: str
    kind: str  # a key of KINDS
    detail: str


def examine(case: Case, alone: Reply, loaded: list[Reply]) -> list[Finding]:
    """At most one finding of each kind."""
    details: dict[str, str] = {}
    for where, reply in [("alone", alone), *(("under load", reply) for reply in loaded)]:
        if reply.error:
            details.setdefault("failed", f"{where}: {reply.error}")
        elif unit := loop_unit(reply.text):
            details.setdefault("looped", f"{where}, on {unit[:EXCERPT]!r}")
    compared = [] if alone.error else [reply for reply in loaded if not reply.error]
    if other := next((r for r in compared if r.text != alone.text), None):
        details["text"] = _text_difference(alone.text, other.text)
    elif other := next((r for r in compared if r.logprobs != alone.logprobs), None):
        details["logprobs"] = _logprob_difference(alone.logprobs, other.logprobs)
    return [Finding(case.number, case.kind, kind, detail) for kind, detail in details.items()]


def loop_unit(text: str) -> str:
    """The shortest piece that the text ends by repeating, or nothing."""
    for size in range(1, min(len(text) // LOOP_REPEATS, LONGEST_LOOP_UNIT) + 1):
        unit = text[-size:]
        if text.endswith(unit * max(LOOP_REPEATS, -(-LOOP_CHARACTERS // size))):
            return unit
    return ""


def _text_difference(alone: str, loaded: str) -> str:
    differences = (i for i, (a, b) in enumerate(zip(alone, loaded, strict=False)) if a != b)
    at = next(differences, min(len(alone), len(loaded)))
    shown = slice(at, at + EXCERPT)
    return f"from character {at}: {alone[shown]!r} alone, {loaded[shown]!r} under load"


def _logprob_difference(alone: tuple[float, ...], loaded: tuple[float, ...]) -> str:
    if len(alone) != len(loaded):
        return f"{len(alone)} tokens alone, {len(loaded)} under load"
    return f"by up to {max(abs(a - b) for a, b in zip(alone, loaded, strict=True)):.3g}"
