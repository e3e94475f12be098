"""Having the type checker prove that a `match` leaves no case out."""

from typing import NoReturn


def unreachable(value: NoReturn) -> NoReturn:
    """Stand in the last case of a `match`, as `typing.assert_never` does from Python 3.11 on."""
    raise AssertionError(f"{value!r} is not handled")
