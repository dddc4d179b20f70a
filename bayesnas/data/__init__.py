"""Data sets, and batches that are augmented on the device."""
