"""What Purra's own HTTP servers share: `ar serve` and `ar ui`."""
