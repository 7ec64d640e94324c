"""`steady probe`: a health check for containers, whose images hold no other gRPC client."""

import argparse
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from steady_cli import flags
from steady_common.errors import StartupError
from steady_common.rpc import join_address
from steady_common.settings import flag

PROBES = ("startup", "liveness", "readiness")
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    health_host: str = flag("127.0.0.1", "the service's --health-host")
    health_port: int | None = flag(None, "the service's --health-port", low=1, high=65535)


def dial_address(host: str, port: int) -> str:
    """Where this machine reaches something that listens on `host`."""
    return join_address(WILDCARDS.get(host, host), port)


def passes(address: str, probe: str, timeout: float = 5) -> bool:
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, options) as channel:
        request = health_pb2.HealthCheckRequest(service=probe)
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=timeout)
        except grpc.RpcError:
            return False
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [{'|'.join(PROBES)}] [flags]"
    parser.add_argument("probe", nargs="?", choices=PROBES, default="readiness")
    flags.add_options(parser, flags.options_of(ProbeSettings), "flags")


def run(args: argparse.Namespace) -> int:
    settings = ProbeSettings(**flags.given_values(args, flags.options_of(ProbeSettings)))
    if settings.health_port is None:
        raise StartupError("give --health-port, or set STEADY_HEALTH_PORT")
    passed = passes(dial_address(settings.health_host, settings.health_port), args.probe)
    print(f"{args.probe}: {'yes' if passed else 'no'}")
    return 0 if passed else 1
