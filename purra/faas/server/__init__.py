"""The server behind `ar serve`: a local implementation of openYuanrong's HTTP routes."""

from purra.faas.server.app import serve

__all__ = ["serve"]
