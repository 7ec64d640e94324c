"""From a worker's flat lists of logprobs to the public entries."""

from collections.abc import Sequence

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from steadyserve.internal.v1.sequence_pb2 import Logprobs
from steadyserve.v1.generation_pb2 import TokenLogprob


def add_entry(
    entries: "RepeatedCompositeFieldContainer[TokenLogprob]",
    token_id: int,
    logprobs: Logprobs,
    position: int,
    token_bytes: Sequence[bytes],
) -> None:
    entry = entries.add(
        token_id=token_id, token=token_bytes[token_id], logprob=logprobs.chosen[position]
    )
    width = len(logprobs.top_ids) // len(logprobs.chosen)
    row = slice(position * width, (position + 1) * width)
    for top_id, logprob in zip(logprobs.top_ids[row], logprobs.top_logprobs[row], strict=True):
        entry.top.add(token_id=top_id, token=token_bytes[top_id], logprob=logprob)
