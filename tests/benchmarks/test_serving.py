"""The arithmetic of the comparison with llama.cpp, on streams whose timing is known."""

import json

import pytest

from benchmarks.serving import report, rows
from benchmarks.serving.load import Request, read_stream
from benchmarks.serving.results import Results
from benchmarks.serving.runner import OURS, PEER

HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def recording(times, tokens):
    """Each event is cut in two, and counts from when its second half comes."""
    pieces, text = [(0.0, HEAD)], event(choices=[{"text": "x"}])
    for time in times:
        pieces += [(time - 0.01, text[:9]), (time, text[9:])]
    usage = event(choices=[], usage={"prompt_tokens": 10, "completion_tokens": tokens})
    return [*pieces, (times[-1], usage + b"data: [DONE]\n\n")]


def test_the_figures_of_a_stream_whose_events_hold_several_tokens():
    streams = [read_stream(Request([1] * 10, 9), 0.0, recording([2.0, 2.5, 4.0], 9))]
    assert rows.prefill_rate(streams) == 5
    assert rows.decode_rate(streams) == 4
    assert rows.output_rate(streams) == 2.25
    assert rows.p99_gap_ms(streams) == 1500


@pytest.mark.parametrize(
    "pieces",
    [
        recording([1.0], 8),
        recording([1.0], 9)[:-1],
        [(0.0, HEAD + event(error="lost"))],
        [(0.0, b"HTTP/1.1 429 Busy\r\nContent-Length: 0\r\n\r\n")],
    ],
)
def test_a_server_that_does_less_than_was_asked_gets_no_figure(pieces):
    with pytest.raises(RuntimeError):
        read_stream(Request([1] * 10, 9), 0.0, pieces)


def test_a_run_resumes_only_under_the_same_conditions(tmp_path):
    path, conditions = tmp_path / "results.jsonl", {"vnni": True}
    results = Results(path, conditions)
    for number, (ours, peer) in enumerate([(30, 10), (25, 9), (900, 11)]):
        for row in ("prefill-512", "decode"):
            pair = {OURS: {"value": ours}, PEER: {"value": peer}}
            results.add("pair", row, "int8", number, value=pair)
    results.forget("pair", "decode")
    (line,) = report.table_lines(Results(path, conditions))
    assert (line.row, line.rounds, line.ratio, line.verdict) == ("prefill-512", 3, 3, "3×, met")
    assert not report.table_lines(Results(path, {"vnni": False}))
