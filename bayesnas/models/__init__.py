"""Networks and found architectures."""
