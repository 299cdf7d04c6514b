"""The Python process: optional and lazy imports, forks, and the shutdown of event loops."""
