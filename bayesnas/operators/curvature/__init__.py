"""Rules that carry curvature backwards through an operator."""
