"""Agents, which lease work from a server and measure it on one target.

`agent` talks to the server and hands each item to a `measurer`. That passes it to a `child`
process, where one of the `runtimes` loads the model and the loop in `timing` times it.
"""
