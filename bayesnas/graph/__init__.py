"""Captured graphs and what can be read from them."""
