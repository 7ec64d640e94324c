"""Who may use the links between services."""

import contextlib
import socket

import grpc
import pytest
import trustme

from steady_common import rpc
from steady_common.errors import StartupError
from steady_common.settings import ServiceSettings
from tests.support.certificates import inner_tls


def links(**settings):
    return rpc.InnerLinks(ServiceSettings(**settings))


@contextlib.asynccontextmanager
async def guarded(own):
    """Gives a function that calls the server with other links, and returns the status."""

    async def handle(request, context):
        await own.authorize(context)
        return b""

    async def call(theirs, name="scheduler"):
        async with theirs.async_channel(f"127.0.0.1:{port}", name) as channel:
            return await channel.unary_unary("/t/Call")(b"", metadata=theirs.metadata).code()

    server, port = own.server("127.0.0.1", 0)
    methods = {"Call": grpc.unary_unary_rpc_method_handler(handle)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", methods)])
    await server.start()
    try:
        yield call
    finally:
        await server.stop(None)


async def test_the_secret_is_needed_however_it_was_saved(tmp_path):
    (file := tmp_path / "secret").write_bytes("\ufeffsésame\r\n".encode())
    async with guarded(links(inner_secret_file=str(file))) as call:
        assert await call(links(inner_secret="sésame\n")) == grpc.StatusCode.OK
        for wrong in (None, "sésam", "sésame2"):
            assert await call(links(inner_secret=wrong)) == grpc.StatusCode.UNAUTHENTICATED


async def test_mutual_tls_checks_both_ends(tmp_path):
    authority = trustme.CA()
    ours = inner_tls(tmp_path / "ours", authority, "scheduler")
    stranger = inner_tls(tmp_path / "stranger", trustme.CA(), "scheduler")
    async with guarded(links(**ours)) as call:
        peer = links(**inner_tls(tmp_path / "peer", authority, "worker"))
        assert await call(peer) == grpc.StatusCode.OK
        assert await call(peer, "another-name") == grpc.StatusCode.UNAVAILABLE
        trusting_stranger = links(**stranger | {"inner_tls_ca": ours["inner_tls_ca"]})
        assert await call(trusting_stranger) == grpc.StatusCode.UNAVAILABLE
        assert await call(links()) == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "scheduler"])
@pytest.mark.parametrize("secret", [None, " "])
def test_no_open_port_off_loopback(host, secret):
    with pytest.raises(StartupError, match="anyone could join"):
        links(inner_secret=secret).server(host, 0)


def test_bad_credentials_are_named(tmp_path):
    good, other = (inner_tls(tmp_path / name, trustme.CA(), name) for name in "ab")
    (empty := tmp_path / "empty").write_text("\n")
    for settings, words in [
        ({"inner_secret_file": str(empty)}, "is empty"),
        ({"inner_secret_file": str(tmp_path / "absent")}, "cannot read --inner-secret-file"),
        (good | {"inner_tls_ca": None}, "needs all of"),
        (good | {"inner_tls_ca": good["inner_tls_key"]}, "--inner-tls-ca .* no PEM certificate"),
        (good | {"inner_tls_key": other["inner_tls_key"]}, "its own unencrypted key"),
    ]:
        with pytest.raises(StartupError, match=words):
            links(**settings)


async def test_a_port_is_never_shared():
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as other,
        pytest.raises(StartupError, match="cannot listen"),
    ):
        links().server("127.0.0.1", other.getsockname()[1])


@pytest.mark.parametrize("host", ["10.0.0.1", "::1", "a_b.steady.svc.cluster.local."])
def test_addresses_survive_a_round_trip(host):
    assert rpc.split_address(rpc.join_address(host, 80)) == (host, 80)


@pytest.mark.parametrize(
    "text", ["a", ":80", "a:", "a:0", "a:65536", "http://a:80", "::1", "a..b:1"]
)
def test_what_is_not_an_address(text):
    with pytest.raises(StartupError, match="HOST:PORT"):
        rpc.split_address(text)


def test_a_name_gives_each_replica_once(monkeypatch):
    def look_up(host, port, **_):
        if host == "none-yet":
            raise socket.gaierror
        records = [
            (socket.AF_INET, "10.0.0.1"),
            (socket.AF_INET, "10.0.0.2"),
            (socket.AF_INET6, "::2"),
        ]
        return [(family, 0, 0, "", (address, port)) for family, address in records]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert rpc.resolve(["s:7", "none-yet:7"]) == {"10.0.0.1:7": "s", "10.0.0.2:7": "s"}
