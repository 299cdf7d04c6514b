"""What Purra needs from the Python process: imports, threads, forks and event loops."""
