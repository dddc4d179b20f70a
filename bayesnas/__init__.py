"""Small, accurate neural networks by sparse Bayesian learning."""
