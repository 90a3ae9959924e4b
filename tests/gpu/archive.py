"""What one run on a GPU leaves for the next: its modules, its logs and each stage's outcome."""

import hashlib
import json
import shutil
import sysconfig
import tarfile
import tempfile
import zlib
from pathlib import Path

from tests.gpu.stages import Outcome

ROOT = Path(__file__).parents[2]
MODULES = ROOT / "kvext" / "ops"
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
_MODULE_NAMES = (f"_cpu{_SUFFIX}", f"_cuda{_SUFFIX}")
_OUTCOMES = "outcomes.json"


def _hash(start: str, *patterns: str) -> str:
    digest = hashlib.sha256(start.encode())
    for path in sorted(path for pattern in patterns for path in ROOT.glob(pattern)):
        digest.update(f"{path.relative_to(ROOT)} ".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


class Archive:
    """The contents of an archive, in a folder that it is given while the run lasts."""

    def __init__(self, folder: Path, architecture: str) -> None:
        self.folder = folder
        # Modules are kept under a hash of their sources, the GPU and Python's version.
        key = _hash(f"{architecture} {_SUFFIX}", "CMakeLists.txt", "setup.py", "csrc/**/*.*")
        self._modules = folder / "modules" / key
        self._code = _hash(key, "kvext/**/*.py")
        # By stage: its latest outcome, and a hash of the code that gave it.
        self._outcomes: dict[str, tuple[Outcome, str]] = {}

    def take_over(self, path: Path) -> None:
        """Unpack an earlier archive. One of the other target gives only its modules."""
        with tempfile.TemporaryDirectory() as unpacked:
            try:
                with tarfile.open(path) as opened:
                    opened.extractall(unpacked, filter="data")
                [earlier] = Path(unpacked).iterdir()
                stored = json.loads((earlier / _OUTCOMES).read_text())
            except (tarfile.TarError, zlib.error, EOFError, OSError, ValueError) as error:
                raise ValueError(f"{path} is not the whole archive of an earlier run") from error
            if earlier.name == self.folder.name:
                shutil.copytree(earlier, self.folder, dirs_exist_ok=True)
                self._outcomes = {own[0]: (Outcome(*own), code) for own, code in stored}
            elif (earlier / "modules").exists():
                shutil.copytree(earlier / "modules", self._modules.parent)

    def install_modules(self) -> bool:
        """Put the archive's modules into the checkout. Return whether it has the right ones."""
        if not self._modules.exists():
            return False
        for name in _MODULE_NAMES:
            (MODULES / name).unlink(missing_ok=True)  # Another process may have it loaded.
            shutil.copy(self._modules / name, MODULES)
        return True

    def keep_modules(self) -> bool:
        """Take the checkout's modules. Return whether it has both."""
        if not all((MODULES / name).exists() for name in _MODULE_NAMES):
            return False
        shutil.rmtree(self._modules.parent, ignore_errors=True)
        self._modules.mkdir(parents=True)
        for name in _MODULE_NAMES:
            shutil.copy(MODULES / name, self._modules)
        return True

    def note(self, outcome: Outcome) -> None:
        self._outcomes[outcome.name] = outcome, self._code

    def outcomes(self) -> list[tuple[Outcome, bool]]:
        """Return each stage's latest outcome, and whether the code has changed since."""
        return [(outcome, code != self._code) for outcome, code in self._outcomes.values()]

    def save(self, path: Path) -> None:
        (self.folder / _OUTCOMES).write_text(json.dumps(list(self._outcomes.values())))
        unfinished = path.with_name(f"{path.name}.new")  # A run that is killed leaves a whole one.
        with tarfile.open(unfinished, "w:gz", compresslevel=1) as opened:
            opened.add(self.folder, self.folder.name)
        unfinished.replace(path)
