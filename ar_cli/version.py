"""The version of the distribution, which the build reads from this file."""

__version__ = "0.2.0"
