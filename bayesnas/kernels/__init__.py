"""Fused operations, each beside its plain definition."""
