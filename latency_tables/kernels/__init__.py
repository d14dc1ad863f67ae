"""Kernel tables: how a target fuses a model's nodes, and what each fused kernel costs."""

OPS = "ops"  # stands where a space's name would
