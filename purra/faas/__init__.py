"""Support for openYuanrong, a serverless platform: a client, a handler and a local server."""

from typing import TYPE_CHECKING

from purra.process.lazy import on_first_use

if TYPE_CHECKING:
    from purra.faas.agent_handler import handler
    from purra.faas.client import FaasClient
    from purra.faas.errors import FaasError
    from purra.faas.spec import read_spec
else:
    __getattr__ = on_first_use(
        __name__,
        {
            "FaasClient": "client",
            "FaasError": "errors",
            "read_spec": "spec",
            "handler": "agent_handler",
        },
    )

__all__ = ["FaasClient", "FaasError", "handler", "read_spec"]
