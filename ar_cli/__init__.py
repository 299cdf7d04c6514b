"""`ar`, the command line of Purra."""

__version__ = "0.1.0"
