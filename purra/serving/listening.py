"""Opens a listening socket, and serves an ASGI app on it with uvicorn."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from purra.core.values.errors import PurraError


class Server(uvicorn.Server):
    """It logs no request, since an address may hold a secret."""

    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            http="h11",  # which caps the size of a request's headers
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers: signals belong to the program that awaits `serve`."""
        yield


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a name that IDNA cannot encode
        message = f"Cannot listen on {host}:{port}: {error}. Choose another address or port."
        raise PurraError("address_unavailable", message) from None
    # Accepted connections inherit this option. asyncio would not set it on them, and Nagle's
    # algorithm would delay small frames.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
