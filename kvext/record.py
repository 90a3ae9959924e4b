"""Plain state that a fork can copy and that a failed transaction can put back."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

# Calling an entry's function with its two arguments puts something back as it was. The call can be
# cut short, and then be made again. Entries are tuples because each step logs several for each row.
UndoLog = list[tuple[Callable[[Any, Any], None], Any, Any]]


class Record:
    """Holds plain state that can be copied and put back.

    A subclass keeps to one rule: it only ever replaces a field's value, except that it may also
    extend the lists and arrays that `growing` names. Putting the state back then needs no copy of
    any of them, but only their lengths.
    """

    growing: ClassVar[tuple[str, ...]] = ()

    def copy(self) -> Self:
        """Return a record with the same values, whose growing fields are its own."""
        twin = copy.copy(self)
        for name in self.growing:
            setattr(twin, name, getattr(self, name)[:])
        return twin

    def log_undo(self, log: UndoLog) -> None:
        """Add to the log what puts this record back as it is now."""
        fields = self.__dict__.copy()
        lengths = [*map(len, map(fields.__getitem__, self.growing))]
        log.append((_put_back, self, (fields, lengths)))


def _put_back(record: Record, saved: tuple[dict[str, Any], list[int]]) -> None:
    fields, lengths = saved
    record.__dict__.update(fields)
    for name, length in zip(record.growing, lengths, strict=True):
        del fields[name][length:]
