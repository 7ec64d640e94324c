"""An OTLP receiver, over gRPC and over HTTP, built on the protocol's own messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_grpc


class Receiver:
    def __init__(self):
        self.spans, self.metric_names = [], set()
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        traces_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        metrics_grpc.add_MetricsServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _OverHttp)
        self._http.receiver = self
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        if isinstance(request, metrics.ExportMetricsServiceRequest):
            scopes = [scope for each in request.resource_metrics for scope in each.scope_metrics]
            self.metric_names |= {metric.name for scope in scopes for metric in scope.metrics}
            return metrics.ExportMetricsServiceResponse()
        for each in request.resource_spans:
            facts = {fact.key: fact.value.string_value for fact in each.resource.attributes}
            for scope in each.scope_spans:
                self.spans += [(facts["service.name"], span) for span in scope.spans]
        return traces.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """One span for each service."""
        return {service: span for service, span in self.spans if span.trace_id.hex() == trace_id}


class _OverHttp(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            self.server.receiver.Export(traces.ExportTraceServiceRequest.FromString(body), None)
        self.send_response(200)
        self.end_headers()
