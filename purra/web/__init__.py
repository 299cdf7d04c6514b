"""An ASGI app that serves one Agent over HTTP, to many users or tenants."""

from purra.web.application import app
from purra.web.caller import Caller

__all__ = ["Caller", "app"]
