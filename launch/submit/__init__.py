"""Turns a command line into a run folder with frozen config and code.

A `launch` is one start of a run. `script` and `trainer` have each workload's part in it.
"""
