"""Runs a row on both servers, one straight after the other."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.serving import load, rows
from benchmarks.serving.load import Request
from benchmarks.serving.results import Results
from benchmarks.serving.rows import ROWS, PeerSetting, Prompts, Row
from benchmarks.serving.servers import Server, llama_command, steady_command

OURS, PEER = "steadyserve", "llama.cpp"
SETTLE_SECONDS = 0.2  # threads that spin for more work have gone to sleep by then


@dataclass
class Runner:
    """Ours starts once for each quantization. llama.cpp restarts when a row needs other flags."""

    results: Results
    logs: Path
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
        setting = self._best_setting(name, quantization)
        servers = {OURS: self.ours(quantization), PEER: self.peer(row, quantization, setting)}
        requests = self._prompts.requests(row, self.scale)
        order = [OURS, PEER] if round_number % 2 else [PEER, OURS]
        pair = {who: _sample(servers[who], row, requests) for who in order}
        return pair | {"peer_setting": " ".join(setting.flags)}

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
            self._ours[quantization] = Server(command, self.logs / f"{OURS}-{quantization}.log")
            self._warm(self._ours[quantization])
        return self._ours[quantization]

    def peer(self, row: Row, quantization: str, setting: PeerSetting) -> Server:
        # The rows of one stream share a server.
        context = max(other.context for other in ROWS.values()) if row.streams == 1 else row.context
        gguf = self.ggufs[quantization]
        command = llama_command(self.binaries, gguf, self.threads, setting, context)
        command += self.peer_flags
        if self._peer is None or self._peer.command != command:
            if self._peer is not None:
                self._peer.close()
            self._peer = None
            self._peer = Server(command, self.logs / f"{PEER}.log")
            self._warm(self._peer)
        return self._peer

    def close(self) -> None:
        """They start again when they are next needed."""
        for server in filter(None, [self._peer, *self._ours.values()]):
            server.close()
        self._peer, self._ours = None, {}

    def _warm(self, server: Server) -> None:
        load.send(server.port, [Request(self._prompts.take(32), 8)])

    def _best_setting(self, name: str, quantization: str) -> PeerSetting:
        """From one shortened trial of each, which holds for all rounds and quantizations."""
        row = ROWS[name]
        if len(row.candidates) == 1:
            return row.candidates[0]
        requests = self._prompts.requests(row, self.scale * row.trial_scale)

        def score(setting: PeerSetting) -> float:
            key = ("trial", name, " ".join(setting.flags))
            if self.results.get(*key) is None:
                sample = _sample(self.peer(row, quantization, setting), row, requests)
                self.results.add(*key, value=sample["value"])
            return self.results.get(*key)

        return (min if row.lower_is_better else max)(row.candidates, key=score)


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def _sample(server: Server, row: Row, requests: list[Request]) -> dict[str, Any]:
    time.sleep(SETTLE_SECONDS)
    before, generator_before = server.cpu_seconds(), time.process_time()
    began, busy_before = time.monotonic(), _busy_seconds()
    streams = load.send(server.port, requests)
    seconds, busy = time.monotonic() - began, _busy_seconds() - busy_before
    generator = time.process_time() - generator_before
    used = {role: total - before[role] for role, total in server.cpu_seconds().items()}
    used["load"] = generator
    tokens = sum(request.max_tokens for request in requests)
    return rows.details(streams) | {
        "value": row.measure(streams),
        "cpu_us_per_token": {role: 1e6 * total / tokens for role, total in used.items()},
        "cores_of_other_programs": max(0, busy - sum(used.values())) / seconds,
        "command": server.command,
    }
