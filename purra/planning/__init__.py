"""Planners: what turns a request into steps."""
