#!/usr/bin/env bash
# A plain isolated `pip install .`, with nvcc if there is one and then without, each run from
# outside the checkout. The dependencies are those of the Python on the PATH.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$work/source"
awk '/^```python/ { on = 1; next } /^```/ && on { exit } on' README.md >"$work/readme.py"
cd "$work"

check() { # name, what `kvext info` must say of the CUDA build, then the install's environment
  local target=$work/$1 expected=$2
  shift 2
  env "$@" "$(command -v python)" -m pip install --quiet --no-deps --target "$target" ./source
  export PYTHONPATH=$target
  [[ $(python -c 'import kvext; print(kvext.__file__)') == "$target"/* ]]
  python "$target/bin/kvext" info | tee info.txt
  grep -Eq "^CUDA build +$expected" info.txt
  python readme.py
  unset PYTHONPATH
}

# The same PATH, less nvcc.
mkdir tools
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}"; do
  [[ -d $folder ]] && find "$folder/" -mindepth 1 -maxdepth 1 ! -name nvcc -exec cp -sn -t tools {} + 2>/dev/null || true
done

if command -v nvcc >/dev/null; then check with-nvcc nvcc; fi
check without-nvcc none PATH="$work/tools" CUDA_HOME="$work/absent"
echo "$root installs and runs"
