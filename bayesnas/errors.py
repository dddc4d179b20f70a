"""The exceptions that commands show as one line, without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the cause and says what to do."""


class Stopped(Exception):
    """Training ended early on request, after its state was saved."""


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to end a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
