"""Steadyserve against llama.cpp, end to end: the same weights, cores and prompts, interleaved.

    python -m benchmarks.serving --llama-cpp BIN_FOLDER --gguf Q4_0.gguf Q8_0.gguf

Each pair of measurements is saved as it is made. Run it again, and it makes only those missing.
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
from contextlib import closing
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("--llama-cpp", type=Path, help="the folder of llama-server and llama-perplexity")
    add("--gguf", type=Path, nargs="+", default=[], help="files with Q4_0 and Q8_0 in their names")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="what they were made from")
    add("--threads", type=int, default=_cores())
    add("--quantization", nargs="+", choices=list(GGUF_TYPES), default=list(GGUF_TYPES))
    add("--rows", nargs="+", choices=[*ROWS, *EXTRAS], default=[*ROWS, *EXTRAS])
    add("--rounds", type=int, default=5)
    add("--minutes", type=float, default=math.inf, help="start no new pair after this long")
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


def measure_pairs(args: argparse.Namespace, runner: Runner) -> None:
    """A round at a time, so that a run cut short has as many rounds of each row."""
    began, names = time.monotonic(), [name for name in args.rows if name in ROWS]
    for number, quantization, name in itertools.product(
        range(1, args.rounds + 1), args.quantization, names
    ):
        started = time.monotonic()
        if started - began > 60 * args.minutes:
            return
        if args.again or runner.results.get("pair", name, quantization, number) is None:
            pair = runner.pair(name, quantization, number)
            runner.results.add("pair", name, quantization, number, value=pair)
            print(
                f"round {number}, {name}, {quantization}: {pair[OURS]['value']:.1f} against "
                f"{pair[PEER]['value']:.1f} {ROWS[name].unit} ({time.monotonic() - started:.0f} s)",
                file=sys.stderr,
            )


def measure(args: argparse.Namespace, results: Results) -> None:
    def is_due(extra: str, *key: str) -> bool:
        return extra in args.rows and (args.again or not results.under(extra, *key))

    runner = Runner(
        results,
        args.model,
        args.llama_cpp,
        args.ggufs,
        args.threads,
        args.scale,
        args.our_flags,
        args.peer_flags,
    )
    with closing(runner):
        measure_pairs(args, runner)
        if is_due("idle"):
            results.add("idle", value=runner.idle_cpu(args.quantization[0], IDLE_SECONDS))
    # Imported only now, so that the load generator never shares a process with torch's threads.
    if "bandwidth" in args.rows:
        from benchmarks.kernels import memory_bandwidth
        from benchmarks.serving import weights

        for name in args.quantization:
            results.add("weight_bytes", name, value=weights.sizes(runner, name))
        for number in range(args.rounds if is_due("bandwidth") else 0):
            results.add("bandwidth", number, value=memory_bandwidth(args.threads))
    if unknown := [name for name in args.quantization if is_due("kl", name)]:
        from benchmarks.serving import weights

        for name, value in weights.divergences(runner, unknown):
            results.add("kl", name, value=value)


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    results = Results(args.out / "results.jsonl", conditions(args))
    try:
        if not args.report:
            measure(args, results)
    finally:
        print(report.write(results, args.out))
        print(f"The table, the plot and the JSON are in {args.out}.", file=sys.stderr)


if __name__ == "__main__":
    main()
