"""The links between the services: addresses, keep-alive, and who may join."""

import asyncio
import hmac
import ipaddress
import os
import re
import socket
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import grpc

from steady_common.errors import StartupError
from steady_common.settings import ServiceSettings

SECRET_HEADER = "steady-secret-bin"
MAX_INNER_MESSAGE_BYTES = 256 << 20
_ADDRESS = re.compile(r"(\[[\w:.%-]+\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):(\d{1,5})", re.ASCII)

KEEPALIVE_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
]
# With SO_REUSEPORT, gRPC's default, two servers would share a port in silence.
SERVER_OPTIONS: list[tuple[str, Any]] = [*KEEPALIVE_OPTIONS, ("grpc.so_reuseport", 0)]
_SIZE_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", MAX_INNER_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_INNER_MESSAGE_BYTES),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    if not (parts := _ADDRESS.fullmatch(address)) or not 0 < int(parts[2]) <= 65535:
        raise StartupError(f"{address!r} is not an address of the form HOST:PORT or [IPv6]:PORT")
    return parts[1].strip("[]"), int(parts[2])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def resolve(addresses: Iterable[str]) -> dict[str, str]:
    """Each IP:PORT behind the addresses, with the name it came from. It blocks on DNS."""
    found = {}
    for address in addresses:
        host, port = split_address(address)
        try:
            entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError):
            continue  # a service with no replica yet has no record
        # A dual-stack host would otherwise count as two peers.
        for entry in [e for e in entries if e[0] == socket.AF_INET] or entries:
            found[join_address(str(entry[4][0]), port)] = host
    return found


async def resolve_async(addresses: Iterable[str]) -> dict[str, str]:
    return await asyncio.to_thread(resolve, addresses)


def read_credential(path: str, flag_name: str) -> bytes:
    try:
        content = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise StartupError(f"cannot read {flag_name} {path}: {error.strerror}") from error
    if not content.strip():
        raise StartupError(f"{flag_name} {path} is empty")
    return content


def read_authority(path: str, flag_name: str) -> bytes:
    content = read_credential(path, flag_name)
    try:
        ssl.create_default_context(cadata=content.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError) as error:
        raise StartupError(f"{flag_name} {path} holds no PEM certificate") from error
    return content


def read_key_pair(certificate: str, key: str, flags: str) -> tuple[bytes, bytes]:
    """The key and the certificate, checked here because gRPC would not say what is wrong.

    `flags` is what the two flags start with, such as "--tls".
    """
    pair = read_credential(key, f"{flags}-key"), read_credential(certificate, f"{flags}-cert")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise StartupError(
            f"{flags}-cert and {flags}-key must be a PEM certificate and its own unencrypted key "
            f"({error.reason or 'they cannot be read as such'})"
        ) from error
    return pair


def bind(
    server: grpc.Server | grpc.aio.Server,
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None = None,
) -> int:
    """Listen, and return the port, which is picked freely when 0."""
    address = join_address(host, port)
    try:
        if credentials is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise StartupError(
            f"cannot listen on {address}: the port is in use or closed to this user, "
            "or the address is not this machine's"
        ) from error


class InnerLinks:
    """Makes the servers and channels between services, with the shared secret or mutual TLS."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._secret = os.fsencode(settings.inner_secret or "").strip()
        if settings.inner_secret_file:
            self._secret = read_credential(
                settings.inner_secret_file, "--inner-secret-file"
            ).strip()
        self._tls: list[bytes] = []
        ca, cert, key = settings.inner_tls_ca, settings.inner_tls_cert, settings.inner_tls_key
        if ca and cert and key:
            authority = read_authority(ca, "--inner-tls-ca")
            self._tls = [authority, *read_key_pair(cert, key, "--inner-tls")]
        elif ca or cert or key:
            raise StartupError(
                "mutual TLS needs all of --inner-tls-ca, --inner-tls-cert and --inner-tls-key"
            )

    @property
    def metadata(self) -> tuple[tuple[str, bytes], ...]:
        """Goes with every inner call."""
        return ((SECRET_HEADER, self._secret),) if self._secret else ()

    async def authorize(self, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        """The first line of every inner handler."""
        given: Any = dict(context.invocation_metadata() or ()).get(SECRET_HEADER, b"")
        if self._secret and not hmac.compare_digest(given, self._secret):
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "the inner secret is missing or wrong"
            )

    def server(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        """A bound server, not yet started, and its port."""
        if not (is_loopback(host) or self._secret or self._tls):
            raise StartupError(
                f"on {host}, anyone could join as a worker and read prompts: set "
                "STEADY_INNER_SECRET or --inner-secret-file, or the --inner-tls-* flags"
            )
        server = grpc.aio.server(options=SERVER_OPTIONS + _SIZE_OPTIONS)
        credentials = None
        if self._tls:
            authority, key, certificate = self._tls
            credentials = grpc.ssl_server_credentials([(key, certificate)], authority, True)
        return server, bind(server, host, port, credentials)

    def channel(self, address: str, name: str) -> grpc.Channel:
        """To one entry of `resolve`."""
        if self._tls:
            credentials = grpc.ssl_channel_credentials(*self._tls)
            return grpc.secure_channel(address, credentials, self._channel_options(name))
        return grpc.insecure_channel(address, self._channel_options(name))

    def async_channel(self, address: str, name: str) -> grpc.aio.Channel:
        if self._tls:
            credentials = grpc.ssl_channel_credentials(*self._tls)
            return grpc.aio.secure_channel(address, credentials, self._channel_options(name))
        return grpc.aio.insecure_channel(address, self._channel_options(name))

    def _channel_options(self, name: str) -> list[tuple[str, Any]]:
        options = [
            *KEEPALIVE_OPTIONS,
            *_SIZE_OPTIONS,
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]
        # We dial an address, but the certificate holds the name that it was found under.
        return [*options, ("grpc.ssl_target_name_override", name)] if self._tls else options
