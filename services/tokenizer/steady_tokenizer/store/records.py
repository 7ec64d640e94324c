"""What a record's bytes mean."""

import json
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from steady_common.errors import RequestError, Status
from steady_tokenizer.store.interface import State, Stored
from steadyserve.internal.v1.record_pb2 import RecordBatch, RecordHeader

RECORD_VERSION = 1


@dataclass(frozen=True)
class Record:
    header: RecordHeader
    batches: list[RecordBatch]
    state: State
    error: RequestError | None = None


def record_key(owner: str, request_id: str) -> str:
    """With the owner in the key, another caller's record cannot even be found."""
    return f"{owner or 'public'}:{request_id}"


def encode_error(error: RequestError) -> bytes:
    fields = {"status": error.status.name, "message": error.message, "code": error.code}
    return json.dumps(fields).encode()


def decode(stored: Stored, tokenizer_digest: str) -> Record:
    try:
        header = RecordHeader.FromString(stored.header)
        if header.version != RECORD_VERSION:
            raise RequestError(
                f"the record is of version {header.version}; this replica reads {RECORD_VERSION}",
                Status.CONFLICT,
                code="record_version",
            )
        batches = [RecordBatch.FromString(batch) for batch in stored.batches]
        error = _decode_error(stored.error) if stored.state is State.FAILED else None
    except (DecodeError, ValueError, KeyError) as cause:
        raise damaged() from cause
    if header.tokenizer_digest != tokenizer_digest:
        raise RequestError(
            "the request was made with another tokenizer", Status.CONFLICT, code="other_tokenizer"
        )
    return Record(header, batches, stored.state, error)


def damaged() -> RequestError:
    return RequestError("the record is damaged", Status.INTERNAL, code="damaged_record")


def _decode_error(stored: bytes) -> RequestError:
    fields = json.loads(stored)
    return RequestError(fields["message"], Status[fields["status"]], code=fields["code"])
