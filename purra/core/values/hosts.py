"""Tells whether a host is this machine."""

from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """No name is looked up, since another name's address may change between two lookups."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
