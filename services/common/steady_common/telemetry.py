"""Traces, set up from the standard OTEL_ variables. With none set they cost nothing."""

import os
import re
from collections.abc import Mapping
from typing import Any

Attributes = Mapping[str, str | int | float | bool]

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_tracer: Any = None


def exports(signal: str) -> bool:
    """Whether the environment asks for "traces" or "metrics" over OTLP."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    if chosen := os.environ.get(f"OTEL_{signal.upper()}_EXPORTER"):
        return "otlp" in chosen.lower().replace(" ", "").split(",")
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
    return any(os.environ.get(name) for name in endpoints)


def uses_http(signal: str) -> bool:
    protocol = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL")
    protocol = protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    return protocol.strip().lower().startswith("http")


def resource(service: str) -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    # Merged last, so that OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES win.
    ours = Resource.create({"service.name": f"steady-{service}"})
    return ours.merge(OTELResourceDetector().detect())


def start_tracing(service: str) -> None:
    global _tracer
    if not exports("traces"):
        return
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporter = over_http.OTLPSpanExporter() if uses_http("traces") else over_grpc.OTLPSpanExporter()
    provider = TracerProvider(resource=resource(service))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer = provider.get_tracer("steadyserve")


class Span:
    """One service's part of a request. Its `traceparent` goes on to the next service."""

    __slots__ = ("_span", "traceparent")

    def __init__(self, name: str, traceparent: str, attributes: Attributes | None = None) -> None:
        self._span: Any = None
        # It is a caller's header, and goes into our messages.
        self.traceparent = traceparent[:55] if _TRACEPARENT.match(traceparent) else ""
        if _tracer is None:
            return
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator = TraceContextTextMapPropagator()
        parent = propagator.extract({"traceparent": self.traceparent})
        self._span = _tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
        carrier: dict[str, str] = {}
        propagator.inject(carrier, trace.set_span_in_context(self._span))
        self.traceparent = carrier.get("traceparent", "")

    def event(self, name: str, attributes: Attributes | None = None) -> None:
        if self._span is not None:
            self._span.add_event(name, attributes)

    def end(self, attributes: Attributes | None = None, error: str = "") -> None:
        span, self._span = self._span, None
        if span is None:
            return
        from opentelemetry.trace import StatusCode

        span.set_attributes(attributes or {})
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end()
