"""The HTTP layer under every provider: endpoints, clients, stream parsing and errors."""
