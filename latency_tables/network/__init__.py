"""Ops, blocks and networks: the one description that every count and lowering derives from."""
