"""Planners, which turn a request into steps."""
