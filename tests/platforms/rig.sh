# What the checks of other platforms share. Each sets `rig`, its own folder, and then reads this.
set -euo pipefail
root=$PWD
mkdir -p "$rig"
source tests/debian.sh

conda_forge() {
  command -v micromamba >/dev/null || { echo "this check needs micromamba" >&2 && exit 1; }
  micromamba create --log-level error --yes --override-channels --channel conda-forge "$@" >/dev/null
}

# Calls that function, unless it has run before and neither it nor the requirements have changed.
once() {
  local inputs=$(declare -f "$1"; sed '/^\[tool/,$d' "$root/pyproject.toml"; cat "$root/requirements-dev.txt")
  if [[ $(cat "$rig/$1.done" 2>/dev/null) != "$inputs" ]]; then
    "$1"
    echo "$inputs" >"$rig/$1.done"
  fi
}

# The development set-up's pins of those packages.
pinned() { for name; do grep -E "^$name(==|$)" "$root/requirements-dev.txt"; done; }

# $rig/source is what gets installed. $rig/checks is the same without the package, so that the tests
# there can only import the installed one.
copy_checkout() {
  rm -rf "$rig/checks" "$rig"/source/{kvext,csrc,build/lib.*}
  mkdir -p "$rig/source" "$rig/checks"
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    (cd "$root" && xargs -0 cp -p --parents -t "$rig/source")
  cp -r "$rig"/source/{tests,pyproject.toml} "$rig/checks"
}

# Runs the main job with that Python, and with the checkout's own. Their tokens must be the same.
compare_main_job() (
  local weights=$(cd "$root" && python -c 'from tests.checkpoints import *; print(hub_folder(SMOL_135M))')
  cd "$rig/checks"
  python tests/platforms/main_job.py "$weights" >expected.txt
  "$@" tests/platforms/main_job.py "$weights" | diff --strip-trailing-cr expected.txt -
  echo "the same tokens as on this machine:" && cat expected.txt
)
