"""An ASGI app that serves one Agent to many tenants. `docs/web.md` is its manual."""

from purra.web.application import app
from purra.web.caller import Caller

__all__ = ["Caller", "app"]
