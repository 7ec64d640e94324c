"""Decoding with n-gram speculation against without, in this process. The tokens must be equal.

python -m benchmarks.speculation [MODEL] [--quantization int4] [--speculative-tokens 8]
"""

import argparse
import inspect
import statistics
import textwrap
from dataclasses import dataclass, replace
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from benchmarks.engine import MODEL, Bench, Run, sampling
from steady_worker.settings import WorkerSettings

PROSE = " ".join(topics["objects"].split()[3:153])
CODE = inspect.getsource(textwrap.indent)


@dataclass(frozen=True)
class Task:
    title: str
    message: str
    temperature: float = 0.0
    streams: int = 1
    opening: str = ""  # the answer's first words, without which a small model strays from its task


TASKS = {
    "prose": Task(
        "Edit a text",
        f'Rewrite this text with "thing" in place of "object". Change nothing else.\n\n{PROSE}',
        opening="Things are",
    ),
    "code": Task(
        "Edit a function",
        f"Rename `prefix` to `margin` in this function.\n\n```python\n{CODE}```",
        opening="```python\ndef indent(text, margin,",
    ),
    "story": Task("Write a story, sampled", "Write a long story about a lighthouse keeper.", 0.8),
    "answer": Task("Explain, greedy", "Explain at length why the seasons change."),
    "streams": Task("16 stories, sampled", "Write a long story about a lighthouse.", 0.8, 16),
}


def run(bench: Bench, prompts: list[list[int]], task: Task, tokens: int, drafts: int) -> Run:
    runner = bench.engine.runner
    runner.capacity = replace(runner.capacity, draft_tokens=drafts)
    return bench.run(prompts, sampling(tokens, task.temperature), drafts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--speculative-tokens", type=int, default=8)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    settings = WorkerSettings(
        model=options.model, quantization=options.quantization, threads=options.threads
    )
    bench = Bench(settings)
    print(
        "| Task | Tokens/s, off | On | Ratio, median (range) | Tokens a pass |\n" + "|---" * 5 + "|"
    )
    for task in (TASKS[name] for name in options.tasks):
        chat = [{"role": "user", "content": task.message}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompts = [
            tokenizer.encode(f"{text}{task.opening}", add_special_tokens=False)
        ] * task.streams
        pairs = []
        for _ in range(options.rounds):
            off, on = (
                run(bench, prompts, task, options.tokens, drafts)
                for drafts in (0, options.speculative_tokens)
            )
            if on.outputs != off.outputs:
                raise SystemExit(f"{task.title}: speculation changed the tokens")
            pairs.append((off.decode_seconds, on.decode_seconds))
        decoded = options.tokens - 1
        rates = [task.streams * decoded / statistics.median(s) for s in zip(*pairs, strict=True)]
        ratios = [slow / fast for slow, fast in pairs]
        print(
            f"| {task.title} | {rates[0]:.0f} | {rates[1]:.0f} | {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) | {decoded / on.passes:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
