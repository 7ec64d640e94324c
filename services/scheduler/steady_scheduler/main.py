"""The scheduler's process: listen, tick, and drain on SIGTERM."""

import asyncio
import gc
import logging
import signal
import time

import uvloop

from steady_common import health, telemetry
from steady_common.errors import ExitCode
from steady_common.rpc import InnerLinks, join_address
from steady_scheduler.core.clock import TICK_SECONDS, AwakeClock
from steady_scheduler.core.scheduler import Scheduler
from steady_scheduler.settings import SchedulerSettings
from steady_scheduler.shell import Shell

logger = logging.getLogger(__name__)

_STUCK_SECONDS = 60
_DRAIN_POLL_SECONDS = 0.05
_GOODBYE_SECONDS = 2.0


class Service:
    """A scheduler that listens, in the running event loop."""

    def __init__(self, settings: SchedulerSettings) -> None:
        links = InnerLinks(settings)
        self.core = Scheduler(settings, AwakeClock())
        self._server, self.port = links.server(settings.scheduler_host, settings.scheduler_port)
        self._shell = Shell(self.core, links, settings.decode_step_ms / 1000)
        self._shell.add_to(self._server)
        self._drain_seconds = settings.drain_seconds
        self._ticked_at = time.monotonic()
        self._started = False
        self.probes = health.Probes(
            startup=lambda: self._started,
            liveness=lambda: time.monotonic() - self._ticked_at < _STUCK_SECONDS,
            readiness=lambda: self.core.ready and self.probes.liveness(),
        )

    async def serve(self, stop: asyncio.Event) -> ExitCode:
        """Until `stop` is set and the open sequences have drained."""
        await self._server.start()
        self._started = True
        drained = asyncio.create_task(self._drain_after(stop))
        tasks = [
            drained,
            asyncio.create_task(self._tick()),
            asyncio.create_task(self._shell.crashed.wait()),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await self._server.stop(_GOODBYE_SECONDS if self.core.draining else None)
        # After a crash, tokenizers resubmit and workers redial: a restart loses nothing.
        return ExitCode.OK if drained in done else ExitCode.CRASHED

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._ticked_at = time.monotonic()
            self.core.tick()

    async def _drain_after(self, stop: asyncio.Event) -> None:
        await stop.wait()
        logger.info("draining %d sequences", self.core.open_sequences)
        self.core.drain()
        deadline = time.monotonic() + self._drain_seconds
        while self.core.open_sequences and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self.core.close()


async def _run(settings: SchedulerSettings) -> ExitCode:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    service = Service(settings)
    probe_server = None
    if settings.health_port is not None:
        probe_server = health.serve_probes(
            service.probes, settings.health_port, settings.health_host
        )
    logger.info("listening on %s", join_address(settings.scheduler_host, service.port))
    gc.freeze()  # what was imported need not be walked by every collection
    try:
        return await service.serve(stop)
    finally:
        if probe_server:
            probe_server.stop(None)


def run(settings: SchedulerSettings) -> int:
    telemetry.start_tracing("scheduler")
    return uvloop.run(_run(settings))
