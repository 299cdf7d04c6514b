"""openYuanrong: its client, agents as its functions, and a local server that stands in for it."""

from typing import TYPE_CHECKING

from purra._lazy import on_first_use

if TYPE_CHECKING:
    from purra.faas.bridge import handler
    from purra.faas.client import FaasClient
else:
    __getattr__ = on_first_use(__name__, {"FaasClient": "client", "handler": "bridge"})

__all__ = ["FaasClient", "handler"]
