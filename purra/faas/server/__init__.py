"""`ar serve`: openYuanrong's register and invoke routes, answered on this machine."""

from purra.faas.server.app import serve

__all__ = ["serve"]
