"""Where a model's files come from: a folder, or one in a repository on the Hugging Face hub."""

import copy
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Self

from kvext.checks import checked_type
from kvext.errors import InputError, shown
from kvext.loading import hub
from kvext.settings import Settings, parse_object
from kvext.text_files import read_text

GGUF_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"
_LATER_SPLIT = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
# These limit the search for models in the subfolders of a folder that is no model itself.
_MOST_DEPTH = 4
_MOST_FOLDERS = 2000
_MOST_CHOICES = 40


class Source:
    """Finds and reads a model's files by name, in a local folder or on the hub."""

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None = None, holds: str = "model"
    ) -> None:
        """Find the source. If it is missing, the error uses `holds` for the kind of folder."""
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a folder or a hub id, not {type(source).__name__}")
        checked_type("revision", revision, str | None, "a string or None")
        self.name = os.fspath(source)
        self.gguf: str | None = None  # the file's name, if the source is one GGUF file
        self._kept: dict[str, bytes | InputError | None] = {}  # see `keeping`
        self._opened: dict[Path, os.stat_result] | None = None  # see `recording`
        self._place: Path | hub.Folder
        path = Path(os.path.expanduser(source))
        if os.path.isfile(path):
            if path.suffix.lower() != ".gguf" and not _starts_with(path, GGUF_MAGIC):
                raise InputError(f"{self.name} is a file: give the folder that holds it")
            self._place = path.absolute().parent
            self.gguf = path.name
        elif self.name and os.path.isdir(path):
            self._place = path.absolute()
        elif isinstance(source, str) and (found := hub.parse(source, revision)):
            self._place, self.gguf = found
        else:
            kind = "GGUF file" if path.suffix.lower() == ".gguf" else f"{holds} folder"
            raise InputError(f"there is no {kind} at {self.name!r:.200}")
        if revision is not None and self.is_local:
            raise InputError(f"revision is {shown(revision)}, but {self.name} is not a hub id")

    @property
    def is_local(self) -> bool:
        return isinstance(self._place, Path)

    def described(self, name: str) -> str:
        return self.name if name == self.gguf else f"{name} in {self.name}"

    def has(self, name: str) -> bool:
        """Return whether the file exists.

        On the hub this downloads the file, because not every mirror can list a repository. With the
        hub out of reach, only the files in its cache exist.
        """
        if name in self._kept:
            return self._kept[name] is not None
        if isinstance(self._place, hub.Folder):
            return self._place.has(name)
        path = self._place / name
        return os.path.isfile(path) or os.path.islink(path)

    def fetch(self, names: Sequence[str]) -> None:
        """Download those of the files that exist on the hub, in parallel, ahead of their use."""
        for name in names:
            self._check_is_inside(name)
        if isinstance(self._place, hub.Folder):
            self._place.fetch(names)

    def file(self, name: str) -> Path:
        """Return the path of a file, whose name must not lead out of the model's folder."""
        self._check_is_inside(name)
        if not self.has(name):
            raise self._missing(name)
        if isinstance(self._place, hub.Folder):
            path = self._place.file(name)
        elif not (path := self._place / name).exists():
            raise InputError(f"{self.described(name)} is a link to nothing: fetch it again")
        if self._opened is not None and path not in self._opened:
            self._opened[path] = path.stat()
        return path

    def data_file(self, name: str, named_by: str) -> Path:
        """Return the path of a file that another file, `named_by`, refers to.

        If it is a link, it may lead only into the folder of `named_by`, to the folder that
        `named_by` itself links to, or into the same cache of the hub.
        """
        path = self.file(name)
        referrer = self.file(named_by)
        target = path.resolve()
        is_inside = target.is_relative_to(referrer.parent.resolve())
        is_beside = target.parent == referrer.resolve().parent
        if not (is_inside or is_beside or hub.is_in_same_cache(target, referrer)):
            raise InputError(
                f"{self.described(name)} is a link that leads outside the model's folder"
            )
        return path

    def keeping(self, names: Iterable[str]) -> Self:
        """Return a copy that holds those files in memory, so later changes on disk do not show.

        A file that cannot be read raises its error only when it is asked for.
        """
        kept: Self = copy.copy(self)
        kept._kept = {name: self._contents(name) for name in names}
        return kept

    def recording(self, opened: dict[Path, os.stat_result]) -> Self:
        """Return a copy that adds to `opened` each file that it gives out, as it first finds it."""
        recorder: Self = copy.copy(self)
        recorder._opened = opened
        return recorder

    def text(self, name: str) -> str:
        return read_text(self._bytes(name), self.described(name))

    def settings(self, name: str, *, optional: bool = False) -> Settings:
        """Read a JSON file. If it is `optional` and absent, return empty settings."""
        described = self.described(name)
        if optional and not self.has(name):
            return Settings({}, described)
        return Settings(parse_object(self._bytes(name), described), described)

    def damaged(self, name: str, cause: object) -> InputError:
        """Return the error for a file that cannot be parsed. Raise if it is a Git LFS pointer."""
        if name not in self._kept:
            self._real_file(name)
        return InputError(
            f"{self.described(name)} is damaged or cut short: fetch it again ({cause})"
        )

    def choices(self) -> str:
        """Return a hint that lists the models in subfolders, or "" if there are none."""
        place = self._place
        files = place.listing if isinstance(place, hub.Folder) else _listing(place)
        models = {
            name.parent if name.suffix != ".gguf" else name
            for name in map(PurePosixPath, files)
            if name.name in ("config.json", "genai_config.json")
            or (name.suffix == ".gguf" and not _LATER_SPLIT.search(name.name))
        }
        names = sorted(f"{self.name.rstrip('/')}/{model}" for model in models if model.parts)
        if not names:
            return ""
        lines = ["give one of the models in it:", *names[:_MOST_CHOICES]]
        if len(names) > _MOST_CHOICES:
            lines.append(f"and {len(names) - _MOST_CHOICES} more")
        return "\n  ".join(lines)

    def _check_is_inside(self, name: str) -> None:
        # We judge the name and not where links lead, because the hub's cache is made of links out
        # of the folder. We parse it as Windows would, to catch drives and backslashes too.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise InputError(
                f"{self.name} refers to {name!r}, which lies outside the model's folder"
            )

    def _contents(self, name: str) -> bytes | InputError | None:
        if not self.has(name):
            return None
        try:
            return self._bytes(name)
        except (InputError, OSError) as error:
            return InputError(str(error))

    def _bytes(self, name: str) -> bytes:
        kept = self._kept.get(name)
        if isinstance(kept, InputError):
            raise kept
        return self._real_file(name).read_bytes() if kept is None else kept

    def _real_file(self, name: str) -> Path:
        """Return the file's path, unless it is only a Git LFS pointer."""
        path = self.file(name)
        if _starts_with(path, _LFS_POINTER):
            raise InputError(f"{self.described(name)} is a Git LFS pointer: run `git lfs pull`")
        return path

    def _missing(self, name: str) -> InputError:
        where = f"the folder of {self.name}" if self.gguf else self.name
        problem = f"{where} has no {name:.200}"
        if hint := self._wrong_folder_hint(name):
            return InputError(f"{problem}: {hint}")
        if isinstance(self._place, hub.Folder):
            return self._place.not_fetched(name)
        if name == "config.json":
            return InputError(problem)
        if name == "tokenizer.json":
            return InputError(
                f"{problem}: transformers' AutoTokenizer writes one with save_pretrained"
            )
        return InputError(f"{problem}: fetch it again")

    def _wrong_folder_hint(self, missing: str) -> str:
        """Return advice if the file seems to be missing because the folder is the wrong one."""
        if missing == "tokenizer.json":
            return self.choices()
        if missing != "config.json":
            return ""
        if choices := self.choices():
            return choices
        if self.has("adapter_config.json"):
            return "it is an adapter, so load it into a kvext.Adapters of its model"
        if isinstance(self._place, Path) and (self._place / "snapshots").exists():
            return "it is a repository in the hub's cache, so give a folder under snapshots"
        return ""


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
