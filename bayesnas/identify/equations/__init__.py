"""Governing equations from samples of their two sides."""
