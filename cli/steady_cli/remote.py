"""What the commands that call a running server share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from grpc import StatusCode

from steady_common.errors import StartupError
from steady_common.rpc import read_authority, split_address
from steady_common.settings import flag
from steadyserve import Client, ServerError

CALL_SECONDS = 10
TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class CallerSettings:
    api_key: tuple[str, ...] = flag((), "the server's key; of several, the first", secret=True)
    tls_ca: str | None = flag(None, "the authority to trust for TLS (default: the system's)")

    @property
    def key(self) -> str | None:
        if self.api_key and not (self.api_key[0].isascii() and self.api_key[0].isprintable()):
            raise StartupError("--api-key must be printable ASCII")
        return next(iter(self.api_key), None)

    def trusted(self) -> bytes | None:
        return read_authority(self.tls_ca, "--tls-ca") if self.tls_ca else None


@dataclass(frozen=True, kw_only=True)
class RemoteSettings(CallerSettings):
    address: str = flag("127.0.0.1:50051", "the server's gRPC door, as HOST:PORT")
    tls: bool = flag(False, "call it over TLS; --tls-ca implies this")


@contextmanager
def connect(settings: RemoteSettings, retry_seconds: float = 0) -> Iterator[Client]:
    """A failure that the command does not handle ends it, with a remedy."""
    if "://" in settings.address:
        raise StartupError("--address takes the gRPC door as HOST:PORT, not a URL")
    split_address(settings.address)
    settings.trusted()
    tls = settings.tls_ca or settings.tls
    try:
        with Client(
            settings.address, api_key=settings.key, tls=tls, retry_seconds=retry_seconds
        ) as client:
            yield client
    except ServerError as error:
        raise StartupError(_explain(error, settings)) from error


def _explain(error: ServerError, settings: RemoteSettings) -> str:
    if error.code == StatusCode.UNAUTHENTICATED:
        return "the server wants a valid key: give --api-key, or set STEADY_API_KEY"
    if error.code in (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED):
        return (
            f"no answer from {settings.address}. Start a server with `steady serve MODEL`, "
            f"or check --address and --tls ({printable(error.message)})"
        )
    return printable(error.message)


def printable(text: str) -> str:
    """What a model or a server says must not steer the terminal."""
    return TERMINAL_CONTROLS.sub("\ufffd", text.replace("\r", ""))
