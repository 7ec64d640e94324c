"""Reads a request's body, within limits of size, time and memory."""

import asyncio
import re
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from steady_common.errors import RequestError, Status
from steady_tokenizer.chat.json_text import read_json
from steady_tokenizer.doors.openai.errors import invalid_field
from steady_tokenizer.limits import MAX_REQUEST_BYTES

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_SECONDS = 120
MAX_CONTAINERS = 200_000  # objects and arrays: each takes 30 times its size in the body
MAX_BYTES_BEING_READ = 16 * MAX_REQUEST_BYTES

_SMALL_BYTES = 32 << 10  # read on the event loop, and whatever else is being read
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class BodyReader:
    def __init__(self) -> None:
        self._bytes_held = 0
        self._one_large_body = asyncio.Lock()

    async def read(self, request: Request, model: type[Body]) -> Body:
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > MAX_REQUEST_BYTES:
            raise _too_large()
        data = bytearray()
        try:
            await self._receive(request, data)
            if len(data) <= _SMALL_BYTES:
                return _parse(data, model)
            async with self._one_large_body:
                return await asyncio.to_thread(_parse, data, model)
        finally:
            self._bytes_held -= len(data)

    async def _receive(self, request: Request, data: bytearray) -> None:
        try:
            async with asyncio.timeout(MAX_BODY_SECONDS):
                async for chunk in request.stream():
                    data += chunk
                    self._bytes_held += len(chunk)
                    if len(data) > MAX_REQUEST_BYTES:
                        raise _too_large()
                    if len(data) > _SMALL_BYTES and self._bytes_held > MAX_BYTES_BEING_READ:
                        raise RequestError("too many large requests at once", Status.OVERLOADED)
        except TimeoutError:
            raise RequestError(f"the request body took over {MAX_BODY_SECONDS} s") from None


def _parse(data: bytearray, model: type[Body]) -> Body:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"the request body is not UTF-8, at byte {error.start}") from None
    if _has_too_many_containers(text):
        message = f"the request body holds more than {MAX_CONTAINERS} objects and arrays"
        raise RequestError(message, Status.TOO_LARGE, code="request_too_large")
    value = read_json(text, None)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise invalid_field(error, value) from None


def _has_too_many_containers(text: str) -> bool:
    def too_many(text: str) -> bool:
        return text.count("{") + text.count("[") > MAX_CONTAINERS

    return too_many(text) and too_many(_STRING.sub("", text))


def _too_large() -> RequestError:
    message = f"the request body is larger than {MAX_REQUEST_BYTES} bytes"
    return RequestError(message, Status.TOO_LARGE, code="request_too_large")
