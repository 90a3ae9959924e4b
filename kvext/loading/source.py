"""Where a model's files come from: a folder, or one in a repository on the Hugging Face hub."""

import copy
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from kvext.checks import checked_type
from kvext.errors import InputError, shown
from kvext.loading import hub
from kvext.settings import Settings, parse_object
from kvext.text_files import read_text

GGUF_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"
_LATER_SPLIT = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_MOST_DEPTH, _MOST_FOLDERS, _MOST_CHOICES = 4, 2000, 40  # in a search for models


class Source:
    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a folder or a hub id, not {type(source).__name__}")
        checked_type("revision", revision, str | None, "a string or None")
        self.name = os.fspath(source)
        self.gguf: str | None = None  # the file that it names, in its folder
        self._kept: dict[str, bytes | InputError | None] = {}
        self._place: Path | hub.Folder
        path = Path(os.path.expanduser(source))
        if os.path.isfile(path):
            if path.suffix.lower() != ".gguf" and not _starts_with(path, GGUF_MAGIC):
                raise InputError(f"{self.name} is a file: give the folder that holds it")
            self._place, self.gguf = path.absolute().parent, path.name
        elif self.name and os.path.isdir(path):
            self._place = path.absolute()
        elif isinstance(source, str) and (found := hub.parse(source, revision)):
            self._place, self.gguf = found
        else:
            kind = "GGUF file" if path.suffix.lower() == ".gguf" else "model folder"
            raise InputError(f"there is no {kind} at {self.name!r:.200}")
        if revision is not None and self.is_local:
            raise InputError(f"revision is {shown(revision)}, but {self.name} is not a hub id")

    @property
    def is_local(self) -> bool:
        return isinstance(self._place, Path)

    def described(self, name: str) -> str:
        return self.name if name == self.gguf else f"{name} in {self.name}"

    def has(self, name: str) -> bool:
        """On the hub this fetches the file, because not every mirror can list a repository. With
        no network, the cache is all that there is."""
        if name in self._kept:
            return self._kept[name] is not None
        if isinstance(self._place, hub.Folder):
            return self._place.has(name)
        return os.path.isfile(path := self._place / name) or os.path.islink(path)

    def file(self, name: str) -> Path:
        # By name, not by where links lead: the hub's cache is made of links out of the folder.
        # Read as Windows would, which also has drives and backslashes.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise InputError(
                f"{self.name} refers to {name!r}, which lies outside the model's folder"
            )
        if not self.has(name):
            raise self._missing(name)
        if isinstance(self._place, hub.Folder):
            return self._place.file(name)
        if not (path := self._place / name).exists():
            raise InputError(f"{self.described(name)} is a link to nothing: fetch it again")
        return path

    def data_file(self, name: str, named_by: str) -> Path:
        """A link may leave the folder only for where the file that names it is, or for the place
        that the hub's cache keeps it in."""
        path, own = self.file(name), self.file(named_by)
        real = path.resolve()
        is_near = real.is_relative_to(own.parent.resolve()) or real.parent == own.resolve().parent
        if not (is_near or hub.is_in_same_cache(real, own)):
            raise InputError(
                f"{self.described(name)} is a link that leads outside the model's folder"
            )
        return path

    def keeping(self, names: Iterable[str]) -> "Source":
        """A copy for which those files stay as they are now. One that cannot be read raises only
        when it is wanted."""
        kept = copy.copy(self)
        kept._kept = {name: self._contents(name) for name in names}  # noqa: SLF001
        return kept

    def text(self, name: str) -> str:
        return read_text(self._bytes(name), self.described(name))

    def json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(name):
            return {}
        return parse_object(self._bytes(name), self.described(name))

    def settings(self, name: str, *, optional: bool = False) -> Settings:
        return Settings(self.json(name, optional=optional), self.described(name))

    def damaged(self, name: str, cause: object) -> InputError:
        if name not in self._kept:
            self._whole(name)
        return InputError(
            f"{self.described(name)} is damaged or cut short: fetch it again ({cause})"
        )

    def choices(self) -> str:
        """For a message about a folder that is no model: the models further down, if any."""
        place = self._place
        files = place.listing() if isinstance(place, hub.Folder) else _listing(place)
        models = {
            name.parent if name.suffix != ".gguf" else name
            for name in map(PurePosixPath, files)
            if name.name in ("config.json", "genai_config.json")
            or (name.suffix == ".gguf" and not _LATER_SPLIT.search(name.name))
        }
        names = sorted(f"{self.name.rstrip('/')}/{model}" for model in models if model.parts)
        listed = "".join(f"\n  {name}" for name in names[:_MOST_CHOICES])
        more = f"\n  and {len(names) - _MOST_CHOICES} more" * (len(names) > _MOST_CHOICES)
        return f"give one of the models in it:{listed}{more}" if names else ""

    def _contents(self, name: str) -> bytes | InputError | None:
        if not self.has(name):
            return None
        try:
            return self._bytes(name)
        except (InputError, OSError) as error:
            return InputError(str(error))

    def _bytes(self, name: str) -> bytes:
        if isinstance(kept := self._kept.get(name), InputError):
            raise kept
        return self._whole(name).read_bytes() if kept is None else kept

    def _whole(self, name: str) -> Path:
        if _starts_with(path := self.file(name), _LFS_POINTER):
            raise InputError(f"{self.described(name)} is a Git LFS pointer: run `git lfs pull`")
        return path

    def _missing(self, name: str) -> InputError:
        remedy = self.choices() if name in ("config.json", "tokenizer.json") else ""
        if name == "config.json" and not remedy:
            if self.has("adapter_config.json"):
                remedy = "it is an adapter, so load it into a kvext.Adapters of its model"
            elif isinstance(self._place, Path) and (self._place / "snapshots").exists():
                remedy = "it is a repository in the hub's cache, so give a folder under snapshots"
        if isinstance(self._place, hub.Folder) and not remedy:
            return self._place.not_fetched(name)
        if name == "tokenizer.json" and not remedy:
            remedy = "transformers' AutoTokenizer writes one with save_pretrained"
        remedy = remedy or ("" if name == "config.json" else "fetch it again")
        where = f"the folder of {self.name}" if self.gguf else self.name
        return InputError(f"{where} has no {name:.200}{remedy and ': '}{remedy}")


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _listing(root: Path) -> list[str]:
    found: list[str] = []
    for folder, folders, files in itertools.islice(os.walk(root), _MOST_FOLDERS):
        inner = Path(folder).relative_to(root)
        found += [(inner / name).as_posix() for name in files]
        is_deep = len(inner.parts) >= _MOST_DEPTH
        folders[:] = [name for name in folders if not (is_deep or name.startswith("."))]
    return found
