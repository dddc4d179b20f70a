"""Rules for the positions that an operator makes stay or go together."""
