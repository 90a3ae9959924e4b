"""Where a model's files come from: a folder, or a repository on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

from kvext.errors import InputError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FOLDERS = {
    "snapshots": "it is a repository in the hub's cache, so give a folder under snapshots",
    "adapter_config.json": "it is an adapter, so load it into a kvext.Adapters of its model",
    "*.gguf": "kvext does not read GGUF, so give the model's safetensors folder",
}


class Source:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a folder or a hub id, not {type(source).__name__}")
        self.name = os.fspath(source)
        path = Path(os.path.expanduser(source))
        self.folder: Path | None = None
        if path.is_file():
            raise InputError(f"{self.name} is a file: give the folder that holds it")
        if self.name and path.is_dir():
            self.folder = path.absolute()
        elif not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
            raise InputError(f"there is no model folder at {self.name!r}")

    def file(self, name: str) -> Path:
        # By name, not by where links lead: the hub's cache is made of links out of the folder.
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InputError(
                f"{self.name} refers to {name!r}, which lies outside the model's folder"
            )
        if self.folder is None:
            try:
                return Path(hf_hub_download(self.name, name))
            except (OSError, hub_errors.EntryNotFoundError, hub_errors.HFValidationError) as error:
                raise self._not_fetched(name, error) from error
        if not self.has(name):
            raise InputError(f"{self.name} has no {name:.200}{self._remedy(name)}")
        if not (path := self.folder / name).exists():
            raise InputError(f"{name} in {self.name} is a link to nothing: fetch it again")
        return path

    def has(self, name: str) -> bool:
        """On the hub this fetches the file, because not every mirror can list a repository. With
        no network, the cache is all that there is."""
        if self.folder is not None:
            return os.path.isfile(path := self.folder / name) or os.path.islink(path)
        try:
            hf_hub_download(self.name, name)
        except (OSError, hub_errors.EntryNotFoundError) as error:
            if _says_absent(error):
                return False
            raise self._not_fetched(name, error) from error
        return True

    def damaged(self, name: str, cause: object) -> InputError:
        self._whole(name)
        return InputError(
            f"{name} in {self.name} is damaged or cut short: fetch it again ({cause})"
        )

    def text(self, name: str) -> str:
        try:
            return self._whole(name).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{name} in {self.name} is not UTF-8: save it as UTF-8") from error

    def json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(name):
            return {}
        return parse_object(self._whole(name).read_bytes(), f"{name} in {self.name}")

    def _whole(self, name: str) -> Path:
        with (path := self.file(name)).open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{name} in {self.name} is a Git LFS pointer: run `git lfs pull`")
        return path

    def _remedy(self, name: str) -> str:
        if self.folder and name == "config.json":
            return next(
                (f": {v}" for k, v in _OTHER_FOLDERS.items() if any(self.folder.glob(k))), ""
            )
        if name == "tokenizer.json":
            return ": transformers' AutoTokenizer writes one with save_pretrained"
        return ": fetch it again"

    def _not_fetched(self, name: str, error: Exception) -> InputError:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        return InputError(
            f"{self.name!r} is not a folder, and its {name} could not be fetched from the Hugging "
            f"Face hub: check the name, your access and the network, or set HF_HUB_OFFLINE=1 to "
            f"use what is cached ({cause})"
        )


def _says_absent(error: Exception) -> bool:
    """A server's failure or a broken download does not, or the model would load without a part."""
    for cause in error, error.__cause__:
        if isinstance(cause, hub_errors.HfHubHTTPError):
            return cause.response.status_code in (401, 403, 404)
    return isinstance(error, hub_errors.EntryNotFoundError)


def parse_object(text: str | bytes, described: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{described} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{described} must hold a JSON object, not a {type(value).__name__}")
    return value
