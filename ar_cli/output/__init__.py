"""What the commands print with. Everything goes through `Console`, which sanitises it."""
