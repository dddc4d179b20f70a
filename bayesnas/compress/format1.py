def is_format_1(state):
    return "model.keep" in state


def migrated(state, c):
    raise NotImplementedError
