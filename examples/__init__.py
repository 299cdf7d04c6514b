"""Programs built on Purra. Run them from the root of the repository."""
