import os
import subprocess
import sys

import pytest

from steady_common import telemetry
from tests.support.otlp import Receiver

TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x"}, True),
        ({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "x"}, False),
        ({"OTEL_TRACES_EXPORTER": "console, OTLP"}, True),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_TRACES_EXPORTER": "none"}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_SDK_DISABLED": "TRUE"}, False),
    ],
)
def test_the_standard_variables_decide(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert telemetry.exports("traces") is expected


def test_with_tracing_off_only_a_valid_traceparent_goes_on(monkeypatch):
    monkeypatch.setattr(telemetry, "_tracer", None)
    assert telemetry.Span("s", TRACEPARENT).traceparent == TRACEPARENT
    assert telemetry.Span("s", "\udcff" * 1000).traceparent == ""


def test_spans_leave_over_http_before_the_process_ends():
    script = f"""
from steady_common import telemetry
telemetry.start_tracing("worker")
telemetry.Span("step", "{TRACEPARENT}").end(error="not_finite")
"""
    with Receiver() as receiver:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.http_url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_SERVICE_NAME": "renamed",
        }
        subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
    span = receiver.trace(TRACE_ID)["renamed"]
    assert (span.parent_span_id.hex(), span.status.message) == (PARENT_ID, "not_finite")
