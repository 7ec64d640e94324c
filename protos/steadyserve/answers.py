"""Joins the pieces of a streamed answer."""

from collections import defaultdict
from collections.abc import Iterable

from steadyserve.v1.generation_pb2 import Choice, ToolCall
from steadyserve.v1.inference_pb2 import Answer


def join(pieces: Iterable[Answer]) -> Answer:
    """The answer that the same request gets without streaming."""
    whole = Answer()
    parts: dict[int, list[Choice]] = defaultdict(list)
    for piece in pieces:
        if piece.HasField("info"):
            whole.info.CopyFrom(piece.info)
        if piece.HasField("usage"):
            whole.usage.CopyFrom(piece.usage)
        whole.prompt_logprobs.extend(piece.prompt_logprobs)
        for part in piece.choices:
            parts[part.index].append(part)
    for index in sorted(parts):
        _join_choice(parts[index], whole.choices.add(index=index))
    return whole


def _join_choice(parts: list[Choice], choice: Choice) -> None:
    calls: dict[int, list[ToolCall]] = defaultdict(list)
    for part in parts:
        choice.MergeFrom(part)
        for call in part.tool_calls:
            calls[call.index].append(call)
    choice.text = "".join(part.text for part in parts)
    choice.reasoning = "".join(part.reasoning for part in parts)
    del choice.tool_calls[:]
    for index in sorted(calls):
        choice.tool_calls.add(
            index=index,
            id="".join(call.id for call in calls[index]),
            name="".join(call.name for call in calls[index]),
            arguments="".join(call.arguments for call in calls[index]),
        )
