"""Steadyserve against llama.cpp, end to end: the same weights, cores and prompts, interleaved.

    python -m benchmarks.serving --llama-cpp BIN_FOLDER --gguf Q4_0.gguf Q8_0.gguf

Each pair of measurements is saved as it is made. Run it again, and it makes only those missing.
One that fails is reported and left out, the rest go on, and the exit code is 1.
"""

import argparse
import itertools
import math
import platform
import re
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.serving import report
from benchmarks.serving.results import Results
from benchmarks.serving.rows import ROWS
from benchmarks.serving.runner import OURS, PEER, Runner
from benchmarks.serving.servers import GGUF_TYPES

EXTRAS = ("idle", "bandwidth", "kl")
IDLE_SECONDS = 10
TRIES = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.serving",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--llama-cpp", type=Path, help="the folder of llama-server and llama-perplexity")
    add("--gguf", type=Path, nargs="+", default=[], help="files with Q4_0 and Q8_0 in their names")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="what they were made from")
    add("--threads", type=int, default=_cores())
    add("--quantization", nargs="+", choices=list(GGUF_TYPES), default=list(GGUF_TYPES))
    add("--rows", nargs="+", choices=[*ROWS, *EXTRAS], default=[*ROWS, *EXTRAS])
    add("--rounds", type=int, default=5)
    add("--aside-rounds", type=int, default=1, help="of rows that set llama.cpp otherwise")
    add("--minutes", type=float, default=math.inf, help="start nothing new after this long")
    add("--out", type=Path, default=Path("build/bench"), help="a new folder starts afresh")
    add("--again", action="store_true", help="replace what is saved for the chosen rows")
    add("--report", action="store_true", help="measure nothing: report what is saved")
    add("--scale", type=float, default=1.0, help="shrink all lengths, for a quick trial")
    add("--our-flags", type=shlex.split, default=[], help="more flags for steady serve")
    add("--peer-flags", type=shlex.split, default=[], help="more flags for llama-server")
    args = parser.parse_args()
    if args.report:
        return args
    if not args.llama_cpp or not (args.llama_cpp / "llama-server").is_file():
        parser.error("--llama-cpp must be the folder of llama-server, built for this machine")
    args.ggufs = {}
    for name in args.quantization:
        found = [p for p in args.gguf if GGUF_TYPES[name] in p.name.upper() and p.is_file()]
        if len(found) != 1:
            parser.error(f"--gguf must give exactly one file with {GGUF_TYPES[name]} in its name")
        args.ggufs[name] = found[0]
    return args


def _cores() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else math.inf
    return int(min(allowed, psutil.cpu_count() or 1))


def conditions(args: argparse.Namespace) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    facts = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", facts)
    chosen = ("model", "threads", "scale", "our_flags", "peer_flags")
    machine = {"cpu": name[1] if name else platform.machine(), "vnni": "vnni" in facts}
    return machine | {key: getattr(args, key) for key in chosen}


Job = tuple[str, Callable[[], object]]


def jobs(args: argparse.Namespace, runner: Runner) -> Iterator[Job]:
    """What is missing. A round at a time, so that a run cut short has as many of each row."""
    results = runner.results

    def pair(name: str, quantization: str, number: int) -> str:
        made = runner.pair(name, quantization, number)
        results.add("pair", name, quantization, number, value=made)
        return f"{made[OURS]['value']:.1f} against {made[PEER]['value']:.1f} {ROWS[name].unit}"

    def idle() -> None:
        results.add("idle", value=runner.idle_cpu(args.quantization[0], IDLE_SECONDS))

    for asides, rounds in ((False, args.rounds), (True, args.aside_rounds)):
        names = [name for name in args.rows if name in ROWS and ROWS[name].is_aside == asides]
        for number, kind, name in itertools.product(range(1, rounds + 1), args.quantization, names):
            if results.get("pair", name, kind, number) is None:
                yield f"round {number}, {name}, {kind}", partial(pair, name, kind, number)
    if "idle" in args.rows and results.get("idle") is None:
        yield "idle", idle
    runner.close()
    for extra in ("bandwidth", "kl"):
        if extra in args.rows and not all(results.get(extra, kind) for kind in args.quantization):
            yield extra, partial(_in_process, extra, args, runner)


def _in_process(extra: str, args: argparse.Namespace, runner: Runner) -> None:
    # Imported only now, so that the load generator never shares a process with torch's threads.
    from benchmarks.serving import weights

    measure = weights.bandwidths if extra == "bandwidth" else weights.divergences
    for kind, value in measure(runner, args.quantization):
        runner.results.add(extra, kind, value=value)


def measure(args: argparse.Namespace, results: Results) -> list[str]:
    """Returns the jobs that failed."""
    if args.again:
        for name, kind in itertools.product(args.rows, args.quantization):
            results.forget(*("pair", name, kind) if name in ROWS else (name,))
    elif saved := len(results.under("pair")):
        print(f"Keeping {saved} pairs from earlier runs: --again replaces them.", file=sys.stderr)
    settings = (args.threads, args.scale, args.our_flags, args.peer_flags)
    runner = Runner(results, args.out, args.model, args.llama_cpp, args.ggufs, *settings)
    began, failed = time.monotonic(), []
    with closing(runner):
        for title, job in jobs(args, runner):
            if time.monotonic() - began > 60 * args.minutes:
                break
            for _ in range(TRIES):
                try:
                    outcome = job() or "done"
                except Exception:
                    print(f"{title} failed:\n{traceback.format_exc()}", file=sys.stderr)
                    runner.close()
                else:
                    minutes = (time.monotonic() - began) / 60
                    print(f"{minutes:4.1f} min  {title}: {outcome}", file=sys.stderr)
                    break
            else:
                failed.append(title)
    return failed


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    results = Results(args.out / "results.jsonl", conditions(args))
    try:
        failed = [] if args.report else measure(args, results)
    finally:
        print(report.write(results, args.out))
        print(f"The table, the plot, the JSON and the logs are in {args.out}.", file=sys.stderr)
    if failed:
        raise SystemExit(f"These failed, and are missing above: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
