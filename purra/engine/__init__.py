"""The driver, and the actions that it performs."""
