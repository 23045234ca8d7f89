"""Flags and printing. Each command calls a function that Python code can call too."""
