"""The CPU time that the tokenizer and the scheduler spend on each token streamed over HTTP.

python -m benchmarks.streaming [--streams 16] [--pass-ms 10 25 50]

Both services are the real processes, behind a simulated worker. Chats have about 128 tokens in
and 128 out, and each request's own cost is included. The slower the passes, the fewer tokens
share a message, so the more each one costs.
"""

import argparse
import asyncio
import json
import statistics

import psutil
from huggingface_hub import snapshot_download

from tests.support.cluster import HOST, Cluster

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is used
ANSWER_TOKENS = 128


async def chat(port: int, number: int) -> None:
    messages = [{"role": "user", "content": f"{number}:" + " word" * 96}]
    fields = {"messages": messages, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    body = json.dumps(fields).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    if b"data: [DONE]" not in (reply := await reader.read()):
        raise SystemExit(f"a stream failed: {reply[-500:]!r}")
    writer.close()


async def microseconds_a_token(cluster: Cluster, streams: int) -> list[float]:
    services = [psutil.Process(cluster.tokenizer.pid), psutil.Process(cluster.scheduler.pid)]
    before = [sum(service.cpu_times()[:2]) for service in services]
    await asyncio.gather(*(chat(cluster.tokenizer.flags["port"], i) for i in range(streams)))
    spent = [sum(s.cpu_times()[:2]) - then for s, then in zip(services, before, strict=True)]
    return [seconds / (streams * ANSWER_TOKENS) * 1e6 for seconds in spent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--pass-ms", type=float, nargs="+", default=[10, 25, 50])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    print("| Pass, ms | Tokenizer, µs a token | Scheduler | Together |\n" + "|---" * 4 + "|")
    folder = snapshot_download(MODEL, allow_patterns="*.json")
    for pass_ms in options.pass_ms:
        worker = {
            "module": "tests.support.fake_worker",
            "step_seconds": pass_ms / 1000,
            "light": True,
        }
        with Cluster(folder).start(worker=worker) as cluster:
            runs = [
                asyncio.run(microseconds_a_token(cluster, options.streams))
                for _ in range(options.runs)
            ]
        tokenizer, scheduler = map(statistics.median, zip(*runs, strict=True))
        cells = (f"{value:.0f}" for value in (pass_ms, tokenizer, scheduler, tokenizer + scheduler))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
