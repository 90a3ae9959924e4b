"""Checks the arguments of a call on several generators, and runs it as one transaction."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

from kvext.checks import checked_ids, checked_items
from kvext.core import ModelCore
from kvext.errors import InputError, shown
from kvext.search import joint
from kvext.search.search import Search

T = TypeVar("T")


class SearchHolder(Protocol):
    """Describes a `Generator`, which is defined above `Model` and so cannot be imported by it."""

    core: ModelCore
    search: Search | None  # None once it is closed


def generate_next_tokens(core: ModelCore, generators: Any) -> None:
    holders = _checked_generators(core, generators)
    if holders:
        edit(holders, joint.step)


def append_tokens(core: ModelCore, generators: Any, tokens: Any) -> None:
    for name, value in ("generators", generators), ("tokens", tokens):
        if isinstance(value, set | frozenset):
            raise TypeError(f"{name} must be a list, not a set, which has no order to pair by")
    holders = _checked_generators(core, generators)
    items = checked_items("tokens", tokens, "a list with ids for each generator")
    given = list(itertools.islice(items, len(holders) + 1))
    if len(given) != len(holders):
        raise InputError(
            f"tokens is {shown(tokens)}, but must hold ids for each of the "
            f"{len(holders)} generators"
        )
    ids = [checked_ids(f"tokens[{i}]", each, core.vocab_size) for i, each in enumerate(given)]

    def append(searches: list[Search]) -> None:
        own_ids = dict(zip(searches, ids, strict=True))
        joint.append(searches, lambda search: search.extend_padded(own_ids[search], None))

    if holders:
        edit(holders, append)


def edit(
    generators: Sequence[SearchHolder], work: Callable[[list[Search]], T], row: int | None = None
) -> T:
    """Call `work` on the generators' searches. If it raises, put back that row, or all rows."""

    def tracked() -> T:
        searches: list[Search] = []
        for generator in generators:
            search = generator.search
            if search is None:
                name = f"generators[{len(searches)}]" if len(generators) > 1 else "this generator"
                raise InputError(f"{name} is closed")
            search.track(row)
            searches.append(search)
        return work(searches)

    return generators[0].core.runtime.transactions.run(tracked, owners=generators)


def _checked_generators(core: ModelCore, generators: Any) -> list[SearchHolder]:
    """Return the generators, after checking that each is this model's and is given only once."""
    holders = []
    first_indices: dict[int, int] = {}
    for index, each in enumerate(checked_items("generators", generators, "a list of generators")):
        name = f"generators[{index}]"
        if not isinstance(getattr(each, "search", False), Search | None):
            raise TypeError(f"{name} must be a kvext.Generator, not {type(each).__name__}")
        if each.core is not core:
            raise InputError(f"{name} belongs to another model")
        first = first_indices.setdefault(id(each), index)
        if first != index:
            raise InputError(f"{name} is generators[{first}] again, but each may be given once")
        holders.append(cast(SearchHolder, each))
    return holders
