"""`steady status`: workers, load and health. It exits 1 if the server is not ready."""

import argparse

from google.protobuf.json_format import MessageToJson
from rich.console import Console
from rich.table import Table

from steady_cli import flags
from steady_cli.remote import CALL_SECONDS, RemoteSettings, connect, printable
from steady_scheduler.core.counters import GUARDS
from steadyserve.v1.status_pb2 import SchedulerStatus, WorkerState

OPTIONS = flags.options_of(RemoteSettings)
TOTALS = ("generated_tokens", "prefix_cache_hits", "preemptions", "failovers", "canaries")
PIPE_WIDTH = 1000  # so that a program gets each worker on one line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_options(parser, OPTIONS, "flags")
    parser.add_argument("--json", action="store_true", help="print all of the status, as JSON")


def run(args: argparse.Namespace) -> int:
    with connect(RemoteSettings(**flags.given_values(args, OPTIONS))) as client:
        status = client.status(timeout=CALL_SECONDS)
    if args.json:
        print(
            MessageToJson(
                status, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
            )
        )
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = PIPE_WIDTH
        console.print("Ready" if status.ready else "NOT READY", style="bold")
        console.print(f"Request records: {printable(status.store)}")
        if not status.schedulers:
            console.print("No scheduler is within reach.")
        for scheduler in status.schedulers:
            _show(console, scheduler)
    return 0 if status.ready else 1


def _show(console: Console, scheduler: SchedulerStatus) -> None:
    load = f"{scheduler.running} running, {scheduler.waiting} waiting"
    draining = ", draining" if scheduler.draining else ""
    console.print(printable(f"\nScheduler {scheduler.address}: {load}{draining}"), style="bold")
    console.print(_workers(scheduler) if scheduler.workers else "No worker has joined it.")
    counts = {name: f"{n:,} {name.replace('_', ' ')}" for name, n in scheduler.counters.items()}
    console.print("Totals:", ", ".join(counts[name] for name in TOTALS if name in counts))
    fired = [counts[name] for name in GUARDS if scheduler.counters.get(name)]
    console.print("Guards that fired:", ", ".join(fired) or "none")


def _workers(scheduler: SchedulerStatus) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("worker", "state", "running", "KV used", "context", "weights", "numerics"):
        table.add_column(title, overflow="fold")
    for worker in scheduler.workers:
        table.add_row(
            printable(f"{worker.description}, pid {worker.pid}"),
            WorkerState.Name(worker.state).removeprefix("WORKER_STATE_").lower(),
            str(worker.running),
            f"{worker.kv_blocks_used / (worker.kv_blocks or 1):.0%} of {worker.kv_blocks}",
            str(worker.max_context),
            printable(worker.quantization),
            printable(worker.numerics),
        )
    return table
