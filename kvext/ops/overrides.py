"""Changes torch's settings for the length of one call, and puts them back even after Ctrl-C."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def overriding(change: Callable[[], None], restore: Callable[[], None], work: Callable[[], T]) -> T:
    """Call `change`, then `work`, and then `restore`, whatever is raised.

    `restore` must be safe to call twice, and after only a part of `change` has run.

    This is no context manager, because Ctrl-C can strike as an `__exit__` that is written in Python
    starts, and the settings would then stay changed.
    """
    try:
        try:
            change()
            return work()
        finally:
            restore()
    except BaseException:
        restore()  # Ctrl-C may have struck in the first attempt.
        raise
