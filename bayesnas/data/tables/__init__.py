"""Delimited text, as spreadsheets and people write it."""
