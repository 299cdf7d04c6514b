"""The agent loop: the program that calls a model, runs the tools that it asks for, and repeats.

Start with `program.py`.
"""
