"""The migration guide lists exactly those of onnxruntime-genai's names that kvext lacks."""

import inspect
import re
from pathlib import Path

import kvext
from tests import peer

GUIDE = Path(__file__).parents[2] / "docs" / "migration.md"
MODULE = "the module"
# A script uses these without naming them. The other special methods are pybind11's own.
OPERATORS = {"__call__", "__contains__", "__delitem__", "__getitem__", "__len__", "__setitem__"}


def public_names(owner):
    names = {name for name in dir(owner) if not name.startswith("_") or name in OPERATORS}
    return {name for name in names if not inspect.ismodule(getattr(owner, name, None))}


def names_of_our_class(ours):
    """Include the attributes that only an instance has, such as a dataclass's fields."""
    names = public_names(ours) | inspect.get_annotations(ours).keys()
    for base in ours.__mro__:
        names |= vars(base).keys()
    return names


def missing_names():
    theirs = peer.module()
    # The module's own facts, such as `__version__`, count too.
    facts = {name for name in vars(theirs) if re.fullmatch(r"__\w+__", name)}
    missing = {MODULE: (public_names(theirs) | facts) - set(dir(kvext))}
    for name in public_names(theirs) - missing[MODULE]:
        if inspect.isclass(their_class := getattr(theirs, name)):
            missing[name] = public_names(their_class) - names_of_our_class(getattr(kvext, name))
    return {owner: names for owner, names in missing.items() if names}


def listed_names():
    section = GUIDE.read_text().partition("## What is missing")[2]
    rows = re.findall(r"^\| (the module|`\w+`) \| (.*?) \|", section, re.MULTILINE)
    listed = {}
    for owner, names in rows:
        listed.setdefault(owner.strip("`"), set()).update(re.findall(r"`(\w+)`", names))
    return listed


def test_the_guide_lists_every_missing_name_and_no_other():
    assert listed_names() == missing_names()


def test_the_guide_compares_with_the_installed_version():
    major, minor, *_ = peer.module().__version__.split(".")
    assert f"compares with version {major}.{minor}." in GUIDE.read_text()
