"""`pip install` into a new environment, outside the checkout, serves the model."""

import subprocess
import sys

import pytest

from steadyserve import Client
from tests.support.cluster import PATIENCE, ROOT, Process, as_arguments, free_port

pytestmark = pytest.mark.slow


def built_wheel(folder):
    """By way of the source distribution, so that a file missing from either shows."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return f"{next(folder.glob('*.whl'))}[worker]"


def git_url(folder):
    # The pip that comes with Python 3.11 wants a host in the URL.
    return f"steadyserve[worker] @ git+file://localhost{ROOT}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_package_serves(smollm, tmp_path, source):
    programs = tmp_path / "venv" / "bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run(["scripts/install-torch", programs / "python"], cwd=ROOT, check=True)
    subprocess.run([programs / "pip", "install", "-q", source(tmp_path)], cwd=tmp_path, check=True)

    flags = {"quantization": "int8", "port": free_port(), "grpc_port": free_port()}
    command = [programs / "steady", "serve", smollm, *as_arguments(flags)]
    server = Process(command, tmp_path / "serve.log", cwd=tmp_path)
    try:
        with Client(f"127.0.0.1:{flags['grpc_port']}", retry_seconds=PATIENCE) as client:
            question = [{"role": "user", "content": "What is the capital of France?"}]
            answer = client.generate(question, temperature=0, max_tokens=16)
        assert "Paris" in answer.choices[0].text
    finally:
        assert server.terminate() == 0, server.log
