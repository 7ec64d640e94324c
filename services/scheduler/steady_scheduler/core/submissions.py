"""The tokenizer has validated a submission. These checks keep its bugs away from the workers."""

from steady_scheduler.core.client import Client
from steady_scheduler.core.sequence import Request
from steadyserve.internal.v1.scheduler_pb2 import Submission


def find_fault(submission: Submission, request: Request, client: Client) -> str | None:
    if not request.prompt:
        return "the prompt is empty"
    vocab_size = client.identity.vocab_size
    for ids in (request.prompt, *(choice.output_ids for choice in submission.choices)):
        if (highest := max(ids, default=0)) >= vocab_size:
            return f"token id {highest} is outside the vocabulary of {vocab_size}"
    if any(len(choice.output_ids) > request.max_tokens for choice in submission.choices):
        return "the output is already longer than max_tokens"
    handles = {choice.handle for choice in submission.choices}
    if len(handles) < len(submission.choices) or any(h in client.sequences for h in handles):
        return "a handle is used twice"
    return None
