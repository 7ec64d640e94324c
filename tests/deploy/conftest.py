import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc
import httpx
import pytest
import trustme

from steadyserve import Client
from tests.support.certificates import inner_tls
from tests.support.cluster import HOST, PATIENCE, Cluster
from tests.support.otlp import Receiver
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@dataclass
class Guarded:
    """A server with every protection on, which reports to a receiver and logs all that it can."""

    cluster: Cluster
    receiver: Receiver
    authority: trustme.CA
    authority_file: str
    keys = ("first-key-7c1e", "second-key-90af")
    inner_secret = "inner-secret-55d2"

    def client(self, key=keys[0]):
        address = self.cluster.tokenizer.address
        return Client(address, api_key=key, tls=self.authority_file, retry_seconds=0)

    def channel(self):
        credentials = grpc.ssl_channel_credentials(Path(self.authority_file).read_bytes())
        return grpc.secure_channel(self.cluster.tokenizer.address, credentials)

    def http(self, key=keys[0]):
        return httpx.Client(
            base_url=self.cluster.tokenizer.url.replace("http:", "https:"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            verify=ssl.create_default_context(cafile=self.authority_file),
            timeout=PATIENCE,
            trust_env=False,
        )


@pytest.fixture(scope="module")
def guarded(model, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    inner = inner_tls(folder / "inner", authority, HOST)
    # Another authority signs the doors' certificate, as a public one would.
    door = inner_tls(folder / "door", trustme.CA(), HOST)
    doors = {"tls_cert": door["inner_tls_cert"], "tls_key": door["inner_tls_key"]}
    with Receiver() as receiver:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc_url,
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
            "STEADY_LOG_LEVEL": "debug",
            "STEADY_STALL_SECONDS": "600",  # a test freezes the worker
            "STEADY_API_KEY": ",".join(Guarded.keys),
            "STEADY_INNER_SECRET": Guarded.inner_secret,
        }
        cluster = Cluster(model, env=variables)
        with cluster.start(tokenizer=inner | doors, scheduler=inner, worker=inner):
            yield Guarded(cluster, receiver, authority, door["inner_tls_ca"])
