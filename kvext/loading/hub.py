"""A folder in a repository on the Hugging Face hub, fetched file by file into its cache."""

import functools
import re
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub import errors as hub_errors

from kvext.errors import InputError

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LONGEST_ID = 200
_SHARED_BLOB = re.compile(r"(.*)/blobs/([0-9a-f]{2})/\2[0-9a-f]{62}")


class Folder:
    """A folder on the hub. `name` is what the user called it, for use in messages."""

    def __init__(self, name: str, repository: str, path: list[str], revision: str | None) -> None:
        self._name = name
        self._repository = repository
        self._revision = revision
        self._prefix = "".join(f"{part}/" for part in path)
        # Each file's path, or the reason why the hub has none. Each look-up costs a request.
        self._found: dict[str, Path | str] = {}

    def has(self, name: str) -> bool:
        return isinstance(self._look_up(name), Path)

    def file(self, name: str) -> Path:
        found = self._look_up(name)
        if isinstance(found, str):
            raise self.not_fetched(name)
        return found

    @functools.cached_property
    def listing(self) -> list[str]:
        """The files in and below the folder, or none if the hub will not list them."""
        try:
            names = HfApi().list_repo_files(self._repository, revision=self._revision)
        except Exception:  # the error comes from the hub's HTTP library, which varies by version
            return []
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    def not_fetched(self, name: str, cause: str | None = None) -> InputError:
        return InputError(
            f"{self._name!r} is not a folder, and its {name} could not be fetched from the Hugging "
            f"Face hub: check the name, your access and the network, or set HF_HUB_OFFLINE=1 to "
            f"use what is cached ({cause or self._found[name]})"
        )

    def _look_up(self, name: str) -> Path | str:
        if name not in self._found:
            self._found[name] = self._fetch(name)
        return self._found[name]

    def _fetch(self, name: str) -> Path | str:
        try:
            return Path(
                hf_hub_download(self._repository, self._prefix + name, revision=self._revision)
            )
        except (OSError, hub_errors.EntryNotFoundError, hub_errors.HFValidationError) as error:
            is_wrapped = isinstance(error, hub_errors.LocalEntryNotFoundError)
            explanation = " ".join(str((is_wrapped and error.__cause__) or error).split())
            # Offline, a file that is not cached counts as absent. But if the hub lists the file,
            # then it exists, and its download failed.
            was_cut_off = is_wrapped and not isinstance(error.__cause__, hub_errors.HfHubHTTPError)
            if not _says_absent(error) or (was_cut_off and name in self.listing):
                raise self.not_fetched(name, explanation) from error
            return explanation


def parse(name: str, revision: str | None) -> tuple[Folder, str | None] | None:
    """Split a hub id such as `org/repo/sub/folder/file.gguf` into its folder and any GGUF file.

    Return None if the name is not a hub id.
    """
    parts = name.rstrip("/").split("/")
    repository = "/".join(parts[:2])
    path = parts[2:]
    is_gguf = parts[-1].lower().endswith(".gguf")
    if not _REPOSITORY.fullmatch(repository) or {"", ".", ".."} & {*path}:
        return None
    if (is_gguf and len(parts) == 1) or len(repository) > _LONGEST_ID:
        return None
    file = path.pop() if is_gguf and path else None
    return Folder(name, repository, path, revision), file


def is_in_same_cache(real: Path, link: Path) -> bool:
    """Return whether the hub's cache that holds `link` could keep that file at `real`.

    It keeps a file among its repository's own blobs, or in a store that all repositories share.
    """
    if real.parent.name == "blobs":
        return link.parent.resolve().is_relative_to(real.parents[1] / "snapshots")
    shared = _SHARED_BLOB.fullmatch(real.as_posix())
    # Both kinds of blob lie three levels down.
    return shared is not None and link.resolve().parents[2:3] == (Path(shared[1]),)


def _says_absent(error: Exception) -> bool:
    """Return whether the error means that the file does not exist.

    A server's failure or a broken download must not count, or the model would load without a part.
    """
    for cause in error, error.__cause__:
        if isinstance(cause, hub_errors.HfHubHTTPError) and cause.response is not None:
            return cause.response.status_code in (401, 403, 404)
    return isinstance(error, hub_errors.EntryNotFoundError)
