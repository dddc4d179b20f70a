"""The exceptions that commands show as one line, without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the cause and says what to do."""


class Stopped(Exception):
    """Training ended early on request, after its state was saved."""
