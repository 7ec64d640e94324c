import pytest

from tests.support.cluster import Redis
from tests.support.replicas import deploy


@pytest.fixture
async def deployment(tmp_path):
    async with deploy(tmp_path / "model") as running:
        yield running


@pytest.fixture
def redis(tmp_path):
    server = Redis(tmp_path)
    try:
        yield server.wait_ready()
    finally:
        server.kill()
