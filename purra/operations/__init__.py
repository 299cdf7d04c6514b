"""What an operator does with stored Runs: load an Agent, find a Run, read it and copy it."""
