"""Keys, TLS and the inner links, on real processes."""

import socket
import subprocess
import sys
from contextlib import suppress

import grpc
import httpx
import pytest
import trustme

from steady_cli.main import main
from steady_common.rpc import InnerLinks
from steady_common.settings import ServiceSettings
from steadyserve import Client, ServerError
from steadyserve.internal.v1 import scheduler_pb2, worker_pb2
from steadyserve.v1 import inference_pb2
from tests.support.certificates import inner_tls
from tests.support.cluster import HOST, PATIENCE, ROOT

KEYLESS_ROUTES = {"/health", "/metrics"}
WRONG_KEYS = [None, "first-key-7c1", "first-key-7c1e,second-key-90af"]


def methods_of(*modules):
    services = [s for module in modules for s in module.DESCRIPTOR.services_by_name.values()]
    return [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]


def status_of(channel, method, metadata):
    """Of a call with one empty message, which is how a call of any kind may begin."""
    call = channel.stream_stream(method)(iter([b""]), PATIENCE, metadata)
    with suppress(grpc.RpcError):
        list(call)
    return call.code()


@pytest.mark.parametrize("key", WRONG_KEYS)
def test_every_http_route_but_health_and_metrics_wants_a_key(guarded, key):
    with guarded.http(key) as http:
        routes = http.get("/openapi.json").json()["paths"]
        assert len(routes) >= 8
        for path, methods in routes.items():
            for method in methods:
                reply = http.request(method, path.replace("{model}", "model"), json={})
                assert reply.status_code == (200 if path in KEYLESS_ROUTES else 401), path


@pytest.mark.parametrize("key", WRONG_KEYS)
def test_every_grpc_method_wants_a_key(guarded, key):
    metadata = [("authorization", f"Bearer {key}")] if key else []
    with guarded.channel() as channel:
        codes = {status_of(channel, method, metadata) for method in methods_of(inference_pb2)}
    assert codes == {grpc.StatusCode.UNAUTHENTICATED}


def test_each_key_opens_both_doors_over_tls(guarded):
    texts = set()
    for key in guarded.keys:
        with guarded.client(key) as client, guarded.http(key) as http:
            texts.add(client.generate("Hello", seed=3, max_tokens=8).choices[0].text)
            body = {"model": "model", "prompt": "Hello", "seed": 3, "max_tokens": 8}
            texts.add(http.post("/v1/completions", json=body).json()["choices"][0]["text"])
    assert len(texts) == 1


def test_neither_door_speaks_plain_text(guarded):
    tokenizer = guarded.cluster.tokenizer
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{tokenizer.url}/health", trust_env=False, timeout=PATIENCE)
    plain = Client(tokenizer.address, api_key=guarded.keys[0], retry_seconds=0)
    with plain, pytest.raises(ServerError) as refusal:
        plain.status()
    assert refusal.value.code == grpc.StatusCode.UNAVAILABLE


def test_the_commands_speak_tls_and_say_when_it_is_missing(guarded, capsys):
    tokenizer, key = guarded.cluster.tokenizer, ["--api-key", guarded.keys[0]]
    status, trust = ["status", "--address", tokenizer.address, *key], guarded.authority_file
    assert main([*status, "--tls-ca", trust]) == 0
    verify = ["verify", tokenizer.url.replace("http:", "https:"), "--requests=2", "--max-tokens=4"]
    assert main([*verify, *key, "--tls-ca", trust]) == 0
    for arguments, remedy in [(status, "give --tls"), ([*status, "--tls"], "give --tls-ca")]:
        assert main(arguments) == 2
        assert capsys.readouterr().err.endswith(f"{remedy}\n")


def test_a_key_sees_neither_the_cache_nor_the_records_of_another(guarded):
    prompt = "A prompt that fills several blocks, and that only one caller has sent. " * 3
    with guarded.client(guarded.keys[0]) as owner, guarded.client(guarded.keys[1]) as other:
        first, again, others = (
            c.generate(prompt, seed=1, max_tokens=4) for c in (owner, owner, other)
        )
        assert first.usage.cached_tokens == others.usage.cached_tokens == 0
        assert again.usage.cached_tokens > 100
        assert others.choices == first.choices
        assert owner.get(first.info.id)
        for call in (other.get, other.cancel, lambda id: list(other.resume(id))):
            with pytest.raises(ServerError) as refusal:
                call(first.info.id)
            assert refusal.value.code == grpc.StatusCode.NOT_FOUND


def test_the_scheduler_wants_the_certificate_and_the_secret(guarded, tmp_path):
    def codes(methods, **settings):
        links = InnerLinks(ServiceSettings(**settings))
        with links.channel(guarded.cluster.scheduler.address, HOST) as channel:
            return {status_of(channel, method, links.metadata) for method in methods}

    methods, secret = methods_of(scheduler_pb2, worker_pb2), guarded.inner_secret
    ours = inner_tls(tmp_path / "ours", guarded.authority, "worker")
    foreign = inner_tls(tmp_path / "foreign", trustme.CA(), "worker")
    foreign["inner_tls_ca"] = ours["inner_tls_ca"]
    census = [method for method in methods if method.endswith("/Census")]
    assert codes(census, inner_secret=secret, **ours) == {grpc.StatusCode.OK}
    assert codes(methods, inner_secret=secret) == {grpc.StatusCode.UNAVAILABLE}
    assert codes(methods, inner_secret=secret, **foreign) == {grpc.StatusCode.UNAVAILABLE}
    for wrong in (None, secret[:-1]):
        assert codes(methods, inner_secret=wrong, **ours) == {grpc.StatusCode.UNAUTHENTICATED}


def test_a_scheduler_does_not_start_open_to_the_network():
    # The port is ours, so that not even a broken guard could open it.
    with socket.create_server((HOST, 0)) as held:
        flags = ["--scheduler-host=0.0.0.0", f"--scheduler-port={held.getsockname()[1]}"]
        command = [sys.executable, "-m", "steady_cli", "scheduler", *flags]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2 and "anyone could join as a worker" in done.stderr
