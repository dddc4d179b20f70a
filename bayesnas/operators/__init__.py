"""What is known of each operator: how it couples channels, and how curvature crosses it."""
