"""How much one scheduler and one tokenizer carry, with simulated workers at 20 ms a pass.

python -m benchmarks.fleet [--workers 1 2 4 8] [--streams 16]

Both services are the real processes, and each is one event loop. What they carry is the load at
which the CPU time measured here would fill one core.
"""

import argparse
import asyncio
import random
import time
from dataclasses import dataclass

import grpc
import psutil
from huggingface_hub import snapshot_download

from steadyserve.v1.inference_pb2 import GenerateStreamRequest
from steadyserve.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.cluster import Cluster

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is used
PASS_SECONDS = 0.02
PROMPT_TOKENS = 128
ANSWER_TOKENS = 256
WARM_UP_SECONDS = 1.5


@dataclass
class Measurement:
    tokens_per_second: float
    scheduler_cores: float
    tokenizer_cores: float


class Load:
    """Streams that each begin another request as soon as one ends."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.tokens = 0
        self._stub = InferenceServiceStub(channel)
        self._random = random.Random(0)

    async def stream(self) -> None:
        length = self._random.randint(1, ANSWER_TOKENS)  # so that they do not all end together
        while True:
            request = GenerateStreamRequest()
            request.token_ids.ids.extend(self._random.choices(range(100, 40_000), k=PROMPT_TOKENS))
            request.sampling.max_tokens, request.sampling.ignore_eos = length, True
            async for response in self._stub.GenerateStream(request):
                self.tokens += sum(len(choice.token_ids) for choice in response.answer.choices)
            length = ANSWER_TOKENS


async def measure(cluster: Cluster, streams: int, seconds: float) -> Measurement:
    services = [psutil.Process(cluster.scheduler.pid), psutil.Process(cluster.tokenizer.pid)]

    def totals() -> list[float]:
        return [time.monotonic(), load.tokens, *(sum(s.cpu_times()[:2]) for s in services)]

    async with grpc.aio.insecure_channel(cluster.tokenizer.address) as channel:
        load = Load(channel)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(load.stream()) for _ in range(streams)]
            await asyncio.sleep(WARM_UP_SECONDS)
            before = totals()
            await asyncio.sleep(seconds)
            elapsed, *gains = (now - then for now, then in zip(totals(), before, strict=True))
            for task in tasks:
                task.cancel()
    return Measurement(*(gain / elapsed for gain in gains))


def row(workers: int, streams: int, measured: Measurement) -> str:
    rate = measured.tokens_per_second
    cells = [str(workers), str(streams), f"{rate:.0f}", f"{rate * PASS_SECONDS / streams:.0%}"]
    for cores in (measured.scheduler_cores, measured.tokenizer_cores):
        cells += [f"{cores / rate * 1e6:.0f}", f"{workers / cores:.0f} / {streams / cores:.0f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--streams", type=int, default=16, help="for each worker")
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()

    print(
        "| Workers | Streams | Tokens/s | Of ideal | Scheduler µs a token | It carries workers / "
        "streams | Tokenizer µs a token | It carries workers / streams |\n" + "|---" * 8 + "|"
    )
    with Cluster(snapshot_download(MODEL, allow_patterns="*.json")) as cluster:
        cluster.add_scheduler()
        cluster.add_tokenizer()
        running = 0
        for workers in sorted(set(options.workers)):
            cluster.add_worker(
                module="tests.support.fake_worker",
                count=workers - running,
                step_seconds=PASS_SECONDS,
                light=True,
            )
            running, streams = workers, workers * options.streams
            cluster.wait_ready()
            measured = asyncio.run(measure(cluster, streams, options.seconds))
            print(row(workers, streams, measured), flush=True)


if __name__ == "__main__":
    main()
