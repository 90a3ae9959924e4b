"""A folder in a repository on the Hugging Face hub, fetched file by file into its cache.

The hub's library takes as long to import as all of kvext, and a local model does not need it. It
imports each of its functions at first use, and its errors are imported here where they are caught.
"""

import functools
import logging
import multiprocessing
import re
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from kvext.errors import InputError

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LONGEST_ID = 200
_COMMIT = re.compile("[0-9a-f]{40}")
_SHARED_BLOB = re.compile(r"(.*)/blobs/([0-9a-f]{2})/\2[0-9a-f]{62}")
# A folder that holds a model or an adapter has one of these.
_CONFIGS = "config.json", "genai_config.json", "adapter_config.json"
_PARALLEL_DOWNLOADS = 8
_NOT_SERVED = 401, 403, 404  # Some mirrors answer 403 for a file that they lack.


class _Snapshot(NamedTuple):
    """Says where all the files of one load come from."""

    revision: str | None  # a commit, unless the folder holds no model
    outage: str | None = None  # why the hub is out of reach, if only its cache is used


class Folder:
    """A folder on the hub, as it is in one commit."""

    def __init__(
        self, name: str, repository: str, path: list[str], revision: str | None, gguf: str | None
    ) -> None:
        """`name` is what the user called it, for use in messages. `gguf` is any file it named."""
        self._name = name
        self._repository = repository
        self._revision = revision
        self._prefix = "".join(f"{part}/" for part in path)
        self._main_files = (gguf,) if gguf else _CONFIGS
        # Each file's path, or the reason why the hub has none. Each look-up costs a request.
        self._found: dict[str, Path | str] = {}

    def has(self, name: str) -> bool:
        return isinstance(self._look_up(name), Path)

    def file(self, name: str) -> Path:
        found = self._look_up(name)
        if isinstance(found, str):
            raise self.not_fetched(name)
        return found

    def fetch(self, names: Sequence[str]) -> None:
        """Look the files up in parallel."""
        new = [name for name in dict.fromkeys(names) if name not in self._found]
        if len(new) > 1 and not self._snapshot.outage:
            # Unlike an executor, this pool does not make Ctrl-C wait for the downloads to end.
            with ThreadPool(min(len(new), _PARALLEL_DOWNLOADS)) as pool:
                pool.map(self._look_up, new, chunksize=1)
        for name in new:
            self._look_up(name)

    @functools.cached_property
    def listing(self) -> list[str]:
        """The files in and below the folder, or none if the hub will not list them."""
        revision, outage = self._snapshot
        try:
            names = (
                []
                if outage
                else huggingface_hub.HfApi().list_repo_files(self._repository, revision=revision)
            )
        except Exception:  # the error comes from the hub's HTTP library, which varies by version
            return []
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    def not_fetched(self, name: str, cause: str | None = None) -> InputError:
        return InputError(
            f"{self._name!r} is not a folder, and its {name} could not be fetched from the Hugging "
            f"Face hub: check the name, your access and the network ({cause or self._found[name]})"
        )

    @functools.cached_property
    def _snapshot(self) -> _Snapshot:
        """Find the commit that the revision names, by fetching the first of the main files.

        That needs no listing, and has the hub's library note the commit for use without a network.
        """
        for name in self._main_files:
            cached = self._cached(name, self._revision)
            if isinstance(cached, Path):
                url = huggingface_hub.hf_hub_url(
                    self._repository, self._prefix + name, revision=self._revision
                )
                if outage := _outage(url):
                    return _Snapshot(self._commit_of(name, cached), outage)
                break
        for name in self._main_files:
            found = self._download(name, self._revision)
            if isinstance(found, Path):
                return _Snapshot(self._commit_of(name, found))
        return _Snapshot(self._revision)

    def _commit_of(self, name: str, path: Path) -> str:
        """Read a file's commit off its path in the cache, which is snapshots/COMMIT/FILE."""
        return path.parents[(self._prefix + name).count("/")].name

    def _look_up(self, name: str) -> Path | str:
        if name not in self._found:
            revision, outage = self._snapshot
            # The cache may be out of date for a branch, but never for a commit.
            cached = self._cached(name, revision) if _COMMIT.fullmatch(revision or "") else None
            self._found[name] = cached or outage or self._download(name, revision)
        return self._found[name]

    def _cached(self, name: str, revision: str | None) -> Path | str | None:
        """Return the file's path, or a reason if it is known to be absent, or else None."""
        from huggingface_hub import errors as hub_errors

        try:
            found = huggingface_hub.try_to_load_from_cache(
                self._repository, self._prefix + name, revision=revision
            )
        except hub_errors.HFValidationError as error:
            raise self.not_fetched(name, str(error)) from error
        if isinstance(found, str):
            return Path(found)
        return None if found is None else f"commit {revision} has no such file"

    def _download(self, name: str, revision: str | None) -> Path | str:
        from huggingface_hub import errors as hub_errors

        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self._repository, self._prefix + name, revision=revision
                )
            )
        except Exception as error:  # It may come from any HTTP library that the hub's uses.
            is_wrapped = isinstance(error, hub_errors.LocalEntryNotFoundError)
            cause = (is_wrapped and error.__cause__) or error
            # A server's failure or a broken download must not count as an absent file, or the
            # model would load without a part.
            if _status(cause) not in _NOT_SERVED:
                raise self.not_fetched(name, _one_line(cause)) from error
            return _one_line(cause)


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
    return Folder(name, repository, path, revision, file), file


def is_in_same_cache(real: Path, link: Path) -> bool:
    """Return whether the hub's cache that holds `link` could keep that file at `real`.

    It keeps a file among its repository's own blobs, or in a store that all repositories share.
    """
    if real.parent.name == "blobs":
        return link.parent.resolve().is_relative_to(real.parents[1] / "snapshots")
    shared = _SHARED_BLOB.fullmatch(real.as_posix())
    # Both kinds of blob lie three levels down.
    return shared is not None and link.resolve().parents[2:3] == (Path(shared[1]),)


def _outage(url: str) -> str | None:
    """Ask the hub about a file, once. Return None if it answers, and otherwise what went wrong.

    The hub's library would retry for half a minute over each file that its cache lacks.
    """
    from huggingface_hub import constants
    from huggingface_hub import errors as hub_errors

    timeout = constants.HF_HUB_ETAG_TIMEOUT
    try:
        # The library's own timeout starts again for each of the hub's addresses, and does not cover
        # looking them up. So the request runs on a thread, which is left behind if it is late.
        with ThreadPool(1) as pool:
            request = pool.apply_async(
                huggingface_hub.get_hf_file_metadata, [url], {"timeout": 2 * timeout}
            )
            if request.get(timeout).commit_hash:
                return None
        problem = "something other than the hub answered"
    except hub_errors.OfflineModeIsEnabled:
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    except multiprocessing.TimeoutError:
        problem = f"no answer in {timeout:g} s, which HF_HUB_ETAG_TIMEOUT sets"
    except Exception as error:  # It may come from any HTTP library that the hub's uses.
        if _status(error) in _NOT_SERVED:
            return None
        problem = _one_line(error)
    logging.getLogger("kvext").warning("The hub is out of reach, so its cache is used: %s", problem)
    return f"it is not in the cache, and the hub is out of reach: {problem}"


def _status(error: BaseException) -> int | None:
    from huggingface_hub import errors as hub_errors

    if isinstance(error, hub_errors.HfHubHTTPError) and error.response is not None:
        return int(error.response.status_code)
    return None


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
