"""From a network to what a runtime executes. Each lowering is imported only when it is used."""

# Part of every target: raise it when a change here can move a latency.
LOWERING_VERSION = 1
