import json

import pytest

from steady_common.errors import StartupError
from steady_common.identity import read_identity
from steady_common.model_files import open_model


@pytest.mark.parametrize(
    ("name", "words"),
    [("my-modle", "did you mean .*my-model"), ("m.gguf", "a GGUF file"), ("notes", "is a file")],
)
def test_a_path_that_is_no_model(tmp_path, name, words):
    (tmp_path / "my-model").mkdir()
    (tmp_path / "m.gguf").touch()
    (tmp_path / "notes").touch()
    with pytest.raises(StartupError, match=words):
        open_model(str(tmp_path / name))


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"{", "not valid JSON"), (b"[" * 10**5, "not valid"), (b"[]", "object"), (b"\xe9", "UTF-8")],
    ids=range(4),
)
def test_a_damaged_config_is_named(tmp_path, content, words):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=rf"config\.json.* {words}"):
        open_model(str(tmp_path)).read_json("config.json")


def test_a_tokenizers_digest_follows_what_its_ids_mean(tmp_path):
    def identity(vocab):
        added = [{"id": 2, "content": "<s>"}]
        spec = {"model": {"vocab": vocab}, "added_tokens": added}
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
        return read_identity(open_model(str(tmp_path)), "model")

    first = identity({"a": 0, "b": 1})
    assert first.vocab_size == 3
    assert first == identity({"b": 1, "a": 0}) == identity([["a", -1.0], ["b", -2.0]])
    assert first != identity({"a": 1, "b": 0})
    with pytest.raises(StartupError, match="no usable vocabulary"):
        identity(None)
