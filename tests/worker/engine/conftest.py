import pytest
from tokenizers import Tokenizer

from tests.support.engine_runs import load_worker
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="session")
def worker(folder):
    return load_worker(folder, quantization="int4")


@pytest.fixture(scope="session")
def speculating(folder):
    return load_worker(folder, quantization="int4", speculative_tokens=6)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))
