"""Sparse Bayesian learning as tensor functions: groups, priors, entropy and budgets."""
