"""The work behind the larger commands. A command imports its action only when it runs."""
