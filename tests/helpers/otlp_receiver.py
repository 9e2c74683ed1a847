"""An OTLP receiver on loopback, over gRPC and HTTP, from the protocol's own stubs and messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status


@dataclass
class ReceivedSpan:
    raw: Span
    resource: dict

    def __post_init__(self):
        raw = self.raw
        self.name, self.attributes = raw.name, _plain(raw.attributes)
        self.trace, self.id = raw.trace_id.hex(), raw.span_id.hex()
        self.parent = raw.parent_span_id.hex()
        self.start, self.end = raw.start_time_unix_nano / 1e9, raw.end_time_unix_nano / 1e9
        self.failed = raw.status.code == Status.STATUS_CODE_ERROR


class OtlpReceiver(service.TraceServiceServicer):
    """It takes calls but answers none while `answering` is clear."""

    def __init__(self):
        self.spans, self.headers, self.paths = [], {}, set()
        self.answering = threading.Event()
        self.answering.set()
        self._grpc = grpc.server(ThreadPoolExecutor(4))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _HttpHandler)
        self._http.receiver, self.http_address = self, f"127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        return self.accept(request, context.invocation_metadata())

    def accept(self, request, headers):
        self.headers = {name.lower(): value for name, value in headers}
        self.answering.wait()
        self.spans += [
            ReceivedSpan(span, _plain(group.resource.attributes))
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return messages.ExportTraceServiceResponse()


class _HttpHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        request = messages.ExportTraceServiceRequest.FromString(body)
        self.server.receiver.paths.add(self.path)
        self.server.receiver.accept(request, self.headers.items())
        self.send_response(200)
        self.send_header("content-type", "application/x-protobuf")
        self.send_header("content-length", "0")
        self.end_headers()


def _plain(attributes):
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _value(value):
    if value.HasField("array_value"):
        return list(map(_value, value.array_value.values))
    return getattr(value, value.WhichOneof("value"))
