"""Runs a row on both servers, one straight after the other."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.serving import load, rows
from benchmarks.serving.load import Request
from benchmarks.serving.results import Results
from benchmarks.serving.rows import ROWS, Prompts, Row
from benchmarks.serving.servers import Server, llama_command, steady_command

OURS, PEER = "steadyserve", "llama.cpp"
TRIAL_SCALE = 0.25
SETTLE_SECONDS = 0.2  # threads that spin for more work have gone to sleep by then


@dataclass
class Runner:
    """Ours starts once for each quantization. llama.cpp restarts when a row needs other flags."""

    results: Results
    model: str
    binaries: Path
    ggufs: dict[str, Path]
    threads: int
    scale: float
    our_flags: list[str]
    peer_flags: list[str]
    _ours: dict[str, Server] = field(default_factory=dict)
    _peer: Server | None = None

    def __post_init__(self) -> None:
        self._prompts = Prompts(self.model)

    def pair(self, name: str, quantization: str, round_number: int) -> dict[str, Any]:
        row = ROWS[name]
        unified = self._prefers_unified(name, quantization)
        servers = {OURS: self.ours(quantization), PEER: self.peer(row, quantization, unified)}
        requests = self._prompts.requests(row, self.scale)
        order = [OURS, PEER] if round_number % 2 else [PEER, OURS]
        return {who: _sample(servers[who], row, requests) for who in order}

    def idle_cpu(self, quantization: str, seconds: float) -> float:
        """The share of one core that all our processes use with nothing to do."""
        server = self.ours(quantization)
        time.sleep(1)
        before = sum(server.cpu_seconds().values())
        time.sleep(seconds)
        return (sum(server.cpu_seconds().values()) - before) / seconds

    def ours(self, quantization: str) -> Server:
        if quantization not in self._ours:
            command = steady_command(self.model, quantization, self.threads) + self.our_flags
            self._ours[quantization] = Server(command)
            self._warm(self._ours[quantization])
        return self._ours[quantization]

    def peer(self, row: Row, quantization: str, unified: bool) -> Server:
        # The rows of one stream share a server.
        context = max(other.context for other in ROWS.values()) if row.slots == 1 else row.context
        gguf = self.ggufs[quantization]
        command = llama_command(self.binaries, gguf, self.threads, row.slots, context, unified)
        command += self.peer_flags
        if self._peer is None or self._peer.command != command:
            if self._peer is not None:
                self._peer.close()
            self._peer = Server(command)
            self._warm(self._peer)
        return self._peer

    def close(self) -> None:
        for server in filter(None, [self._peer, *self._ours.values()]):
            server.close()

    def _warm(self, server: Server) -> None:
        load.send(server.port, [Request(self._prompts.take(32), 8)])

    def _prefers_unified(self, name: str, quantization: str) -> bool:
        """Whether llama.cpp does better with --kv-unified, from one small trial of each."""
        row = ROWS[name]
        if row.slots == 1:
            return False
        if (trial := self.results.get("trial", name)) is None:
            requests = self._prompts.requests(row, self.scale * TRIAL_SCALE)
            trial = {
                kind: _sample(self.peer(row, quantization, kind == "unified"), row, requests)[
                    "value"
                ]
                for kind in ("unified", "split")
            }
            self.results.add("trial", name, value=trial)
        return (trial["unified"] < trial["split"]) == row.lower_is_better


def _sample(server: Server, row: Row, requests: list[Request]) -> dict[str, Any]:
    time.sleep(SETTLE_SECONDS)
    before, generator_before = server.cpu_seconds(), time.process_time()
    streams = load.send(server.port, requests)
    generator = time.process_time() - generator_before
    used = {role: seconds - before[role] for role, seconds in server.cpu_seconds().items()}
    tokens = sum(request.max_tokens for request in requests)
    return rows.details(streams) | {
        "value": row.measure(streams),
        "cpu_us_per_token": {
            role: 1e6 * seconds / tokens for role, seconds in (used | {"load": generator}).items()
        },
        "command": server.command,
    }
