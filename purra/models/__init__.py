"""Gateways to model providers."""
