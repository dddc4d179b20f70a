"""The `blocks` space: a chain whose blocks and widths are found together."""
