"""The Runs in the fixtures of format 2, beside those of `scenes` and `workflows`.

The stored Runs resume with the Agents in `cast`, so those must not change either.
"""
