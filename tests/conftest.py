"""Fixtures for every test. It imports little, as `make gpu-check` runs with few packages."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the outside test data, ../shared, is not here")
    return SHARED


@pytest.fixture(scope="session")
def smollm():
    """The folder of SmolLM2-135M-Instruct, downloaded once."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))
