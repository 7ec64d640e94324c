"""The load generator. It shares the servers' cores, so while they run it only stamps bytes."""

import asyncio
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httptools
import uvloop

HOST = "127.0.0.1"
MODEL_NAME = "bench"
DEADLINE_SECONDS = 600


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    arrival: float = 0.0  # seconds after the first


@dataclass(frozen=True)
class Stream:
    """What a client saw."""

    sent: float
    token_times: list[float]
    ended: float
    prompt_tokens: int
    cached_tokens: int

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.token_times)]


class _Recorder(asyncio.Protocol):
    def __init__(self) -> None:
        self.pieces: list[tuple[float, bytes]] = []
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.pieces.append((time.perf_counter(), data))

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


def send(port: int, requests: list[Request]) -> list[Stream]:
    """Raises unless every request got exactly the tokens that it asked for."""

    async def send_all() -> list[tuple[float, list[tuple[float, bytes]]]]:
        messages = [_encode(request) for request in requests]
        calls = [_call(port, m, r.arrival) for m, r in zip(messages, requests, strict=True)]
        return await asyncio.wait_for(asyncio.gather(*calls), DEADLINE_SECONDS)

    recordings = uvloop.run(send_all())
    return [read_stream(r, *recording) for r, recording in zip(requests, recordings, strict=True)]


def _encode(request: Request) -> bytes:
    body = json.dumps(
        {
            "model": MODEL_NAME,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


async def _call(port: int, message: bytes, delay: float) -> tuple[float, list[tuple[float, bytes]]]:
    await asyncio.sleep(delay)
    sent = time.perf_counter()
    transport, recorder = await asyncio.get_running_loop().create_connection(_Recorder, HOST, port)
    transport.write(message)
    await recorder.closed.wait()
    return sent, recorder.pieces


def read_stream(request: Request, sent: float, pieces: list[tuple[float, bytes]]) -> Stream:
    times, usage, ended = [], None, sent
    for ended, event in _events(pieces):
        if "error" in event:
            raise RuntimeError(f"the server failed a request: {event['error']}")
        usage = event.get("usage") or usage
        if any(choice.get("text") for choice in event.get("choices", ())):
            times.append(ended)
    counts = usage and (usage["prompt_tokens"], usage["completion_tokens"])
    if not usage or counts != (len(request.prompt), request.max_tokens):
        raise RuntimeError(f"asked for {len(request.prompt)} + {request.max_tokens}, got {usage}")
    # An event may hold several tokens. All but one of them waited no time after the one before.
    times = times[: request.max_tokens] or [ended]
    times += times[-1:] * (request.max_tokens - len(times))
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Stream(sent, times, ended, len(request.prompt), cached)


class _Body(bytearray):
    on_body = bytearray.extend


def _events(pieces: list[tuple[float, bytes]]) -> Iterator[tuple[float, dict]]:
    body = _Body()
    parser = httptools.HttpResponseParser(body)  # type: ignore[arg-type]
    for arrived, data in pieces:
        parser.feed_data(data)
        if parser.get_status_code() != 200:
            continue
        *lines, body[:] = body.split(b"\n")
        yield from ((arrived, json.loads(x[5:])) for x in lines if x.startswith(b"data: {"))
    if parser.get_status_code() != 200:
        raise RuntimeError(f"HTTP {parser.get_status_code()}: {body.decode(errors='replace')}")
