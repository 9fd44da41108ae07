"""The error that bad input raises."""


class MTPError(ValueError):
    """A problem that the user can fix. The message is one line: the cause, then the cure."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".: ") if lines else type(error).__name__
