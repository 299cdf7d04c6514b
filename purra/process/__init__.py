"""What Purra needs from the Python process: optional imports, and safety across a fork."""
