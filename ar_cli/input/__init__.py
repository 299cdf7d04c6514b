"""Input from the user: typed lines, answers to prompts, and signals such as Ctrl-C."""
