"""Turns a network into what a runtime executes: an ONNX file, a TFLite file or a torch module.

`layers` prepares the list that all three lowerings start from, and `model_file` is the way in for
files. Each lowering needs its own library, so it is imported only when it is used.
"""

# This is part of every target. Raise it when a change here can move the latency of a network.
LOWERING_VERSION = 1
