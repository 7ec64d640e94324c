"""The requests. They are the same on every run, and use only OpenAI's own parameters."""

import itertools
from dataclasses import dataclass
from typing import Any

QUESTIONS = (
    "Explain how a lighthouse lens works.",
    "Write a short story about a beekeeper in winter.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "请用几句话介绍一下长城的历史。",
    "Why is the sea salty?",
    "Compare trains and aeroplanes for a journey of 600 km.",
    "Erkläre kurz, wie Brot gebacken wird.",
)
# Five, seven and four share no factor, so the kinds of request do not fall into step.
CONTEXT_LINES = (0, 0, 6, 0, 24)
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8},
    "greedy with penalties": {"temperature": 0, "frequency_penalty": 0.5, "presence_penalty": 0.3},
    "seeded with top_p": {"temperature": 1.0, "top_p": 0.9},
}


@dataclass(frozen=True)
class Case:
    number: int
    kind: str
    prompt: str
    parameters: dict[str, Any]


def make_cases(count: int) -> list[Case]:
    mixes = zip(
        range(1, count + 1),
        itertools.cycle(QUESTIONS),
        itertools.cycle(CONTEXT_LINES),
        itertools.cycle(SAMPLING),
    )
    return [
        Case(number, kind, _context(lines) + question, SAMPLING[kind] | {"seed": number})
        for number, question, lines, kind in mixes
    ]


def _context(lines: int) -> str:
    """Longer prompts start alike, so that they meet the server's prefix cache."""
    return "".join(
        f"Day {day}: the harbour counted {day * 37 % 91} boats and {day * 11 % 29} mm of rain.\n"
        for day in range(1, lines + 1)
    )
