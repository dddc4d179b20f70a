"""The run folder and the command line."""
