"""Plain state that a fork can copy and that a failed transaction can put back."""

import copy
from array import array
from collections.abc import Callable
from typing import Self

# Each entry puts something back as it was. It can be cut short, and then be called again.
UndoLog = list[Callable[[], None]]

_GROWING = (list, array)  # the types of the values that may be extended in place


class Record:
    """Holds plain state that can be copied and put back, with no list of its fields to maintain.

    A subclass keeps to one rule: a list or an array may be extended or replaced, and any other
    value is only replaced. Putting the state back then needs no copy of any list or array.
    """

    def copy(self) -> Self:
        """Return a record with the same values, and with lists and arrays of its own."""
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if type(value) in _GROWING:
                setattr(twin, name, value[:])
        return twin

    def log_undo(self, log: UndoLog) -> None:
        """Add to the log what puts this record back as it is now."""
        fields = vars(self).copy()
        lengths = [(each, len(each)) for each in fields.values() if type(each) in _GROWING]

        def undo() -> None:
            for values, length in lengths:
                del values[length:]
            vars(self).update(fields)

        log.append(undo)
