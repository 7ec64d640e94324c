"""A worker's output is checked before anything is looked up by it."""

import math

from steady_common.errors import RequestError, Status
from steadyserve.internal.v1.sequence_pb2 import Logprobs


def faulty_output(fault: str) -> RequestError:
    return RequestError(f"the worker returned {fault}", Status.INTERNAL, code="faulty_output")


def check_ids(ids: list[int], vocab_size: int) -> None:
    if ids and max(ids) >= vocab_size:
        raise faulty_output(f"the token id {max(ids)}, outside the vocabulary of {vocab_size}")


def check_logprobs(logprobs: Logprobs, positions: int, vocab_size: int) -> None:
    tops = len(logprobs.top_ids)
    ragged = tops % positions if positions else tops
    if len(logprobs.chosen) != positions or len(logprobs.top_logprobs) != tops or ragged:
        raise faulty_output("logprobs that do not fit its tokens")
    check_ids(logprobs.top_ids[:], vocab_size)
    if not sum(logprobs.chosen) + sum(logprobs.top_logprobs) < math.inf:
        raise faulty_output("a logprob that is not a number")
