"""Dynamical systems from a record of their inputs and outputs."""
