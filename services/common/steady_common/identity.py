"""What a tokenizer and a worker must agree on before they share a scheduler."""

import hashlib
import json

from steady_common.errors import StartupError
from steady_common.model_files import ModelFiles
from steady_common.protocol import PROTOCOL_VERSION
from steadyserve.internal.v1.sequence_pb2 import Identity


def read_identity(files: ModelFiles, served_name: str) -> Identity:
    """The digest covers what each id means, and not how the file happens to be written."""
    spec = files.read_json("tokenizer.json")
    if not spec:
        raise StartupError(
            f"{files.name} has no tokenizer.json. Make one with transformers: "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
        )
    try:
        vocab = spec["model"]["vocab"]
        if isinstance(vocab, dict):
            pieces = {token_id: piece for piece, token_id in vocab.items()}
        else:
            pieces = {token_id: entry[0] for token_id, entry in enumerate(vocab)}
        pieces.update({token["id"]: token["content"] for token in spec.get("added_tokens") or ()})
        vocab_size = max(pieces) + 1
    except (KeyError, TypeError, ValueError) as error:
        raise StartupError(f"tokenizer.json of {files.name} has no usable vocabulary") from error
    return Identity(
        protocol_version=PROTOCOL_VERSION,
        model=served_name,
        tokenizer_digest=hashlib.sha256(json.dumps(sorted(pieces.items())).encode()).hexdigest()[
            :16
        ],
        vocab_size=vocab_size,
    )
