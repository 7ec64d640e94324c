"""A client for Steadyserve's gRPC API. The messages are in `steadyserve.v1`."""

from steadyserve.answers import join
from steadyserve.async_client import AsyncClient
from steadyserve.client import Client
from steadyserve.errors import ServerError

__all__ = ["AsyncClient", "Client", "ServerError", "join"]
