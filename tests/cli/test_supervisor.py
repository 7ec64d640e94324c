"""The supervisor's decisions, with children that fail on cue."""

import asyncio
import dataclasses
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from steady_cli.serve.child import Child
from steady_cli.serve.supervisor import Patience, Supervisor
from tests.support.cluster import free_port, wait_until

SCRIPT = str(Path(__file__).with_name("scripted_child.py"))
QUICK = Patience(first_backoff=0.01, longest_backoff=0.04, start_poll=0.02, exit_grace=200)


class Run:
    def __init__(self, folder, patience=QUICK, **acts):
        self.journal = folder / "journal"
        self.journal.touch()
        self.children = {name: self._child(name, script) for name, script in acts.items()}
        self.ready = asyncio.Event()
        supervisor = Supervisor([[child] for child in self.children.values()], 0, patience)
        self.exit = asyncio.create_task(supervisor.run(self.ready.set))

    def _child(self, name, script):
        port = free_port()
        command = [sys.executable, SCRIPT, str(self.journal), name, str(port), *script.split()]
        return Child(name, command, dict(os.environ), f"127.0.0.1:{port}")

    def events(self, kind):
        return re.findall(rf"(\w+) {kind}", self.journal.read_text())

    async def until(self, condition):
        await asyncio.to_thread(wait_until, condition)

    async def stop(self):
        os.kill(os.getpid(), signal.SIGTERM)
        return await self.exit


async def test_children_drain_in_order(tmp_path):
    run = Run(tmp_path, tokenizer="serve", worker="serve", scheduler="serve")
    await run.ready.wait()
    assert await run.stop() == 0
    assert run.events("drained") == ["tokenizer", "worker", "scheduler"]


@pytest.mark.parametrize(("act", "runs", "code"), [("2", 1, 2), ("1", 3, 1), ("3", 3, 1)])
async def test_a_first_start_that_fails_stops_everything(tmp_path, act, runs, code):
    run = Run(tmp_path, tokenizer="serve", worker=act)
    assert await run.exit == code
    assert run.events("began").count("worker") == runs
    assert run.children["tokenizer"].process is None


async def test_later_failures_of_any_kind_restart_with_capped_backoff(tmp_path, caplog):
    run = Run(tmp_path, worker="serve 2 3 1 serve")
    await run.ready.wait()
    run.children["worker"].process.kill()
    await run.until(lambda: len(run.events("began")) == 5)
    assert await run.stop() == 0
    assert re.findall(r"restarting it in (\S+) s", caplog.text) == ["0.01", "0.02", "0.04", "0.04"]


async def test_a_stuck_child_is_replaced(tmp_path):
    run = Run(tmp_path, dataclasses.replace(QUICK, liveness_poll=0.01), worker="hang serve")
    await run.ready.wait()
    assert run.events("began") == ["worker", "worker"]
    await run.stop()


async def test_a_stop_while_loading_waits_for_nothing(tmp_path):
    run = Run(tmp_path, worker="load")
    await run.until(lambda: run.events("began"))
    assert await run.stop() == 0
    assert not run.events("drained")


async def test_a_second_signal_ends_the_drain(tmp_path):
    run = Run(tmp_path, tokenizer="linger", worker="serve")
    await run.until(lambda: all(child.has_started for child in run.children.values()))
    os.kill(os.getpid(), signal.SIGTERM)
    await run.until(lambda: run.events("drained"))
    assert await run.stop() == 0
    assert run.events("drained") == ["tokenizer"]
