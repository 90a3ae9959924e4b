#!/usr/bin/env bash
# Installs a wheel, an sdist and a git URL, each into a new environment outside the checkout, and
# runs the README's script there. Then checks what a broken tool chain is told.
set -euo pipefail
root=$PWD python=$(command -v python)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CCACHE_BASEDIR=$(dirname "$work") # so that ccache, if it is in use, knows these copies
mkdir "$work/source"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$work/source"
awk '/^```python/ { on = 1; next } /^```/ && on { exit } on' README.md >"$work/readme.py"
cd "$work"
git -C source init --quiet
git -C source add .
git -C source -c user.name=check -c user.email=check@localhost commit --quiet -m "The working tree"

check() { # the environment, and what `kvext info` must say of the CUDA build
  [[ $("$1/bin/python" -c 'import kvext; print(kvext.__file__)') == "$work/$1"/* ]]
  "$1/bin/kvext" info | tee info.txt
  grep -Eq "^CUDA build +$2" info.txt
  "$1/bin/python" readme.py | grep Italy
}

install() { "$python" -m pip --python "$1/bin/python" install --quiet --no-compile "${@:2}"; }

# Only the first environment installs the dependencies, which take a gigabyte. The rest link to them.
new_environment() {
  "$python" -m venv --without-pip "$1"
  if [[ $1 != git ]]; then echo "$work"/git/lib/*/site-packages >"$(echo "$1"/lib/*/site-packages)/a.pth"; fi
}

fails_with() { # the message, then the command
  if "${@:2}" >log.txt 2>&1 || ! grep -qF "$1" log.txt; then cat log.txt; echo "expected: $1"; exit 1; fi
}

# The same PATH, less nvcc.
mkdir tools
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}"; do
  [[ -d $folder ]] && find "$folder/" -mindepth 1 -maxdepth 1 ! -name nvcc -exec cp -sn -t tools {} + 2>/dev/null || true
done

# Two builds serve all three: pip keeps the wheel that it makes of a commit.
new_environment git
torch=$(grep ^torch== "$root/requirements-dev.txt")
install git --cache-dir cache "$torch" "git+file://$work/source@$(git -C source rev-parse HEAD)"
cuda=$(command -v nvcc >/dev/null && echo nvcc || echo none)
check git "$cuda"
for extra in ray transformers; do
  fails_with "pip install \".[$extra]\"" git/bin/python -c "import kvext.integrations.$extra"
done
fails_with "pip install \".[serve]\"" git/bin/kvext serve absent --port 0
"$python" -m pip --python git/bin/python uninstall --quiet --yes kvext

new_environment wheel
# Beside old versions that other libraries pin. This transformers needs huggingface_hub under 1.0.
install wheel "$(find cache -name 'kvext-*.whl')[guidance,serve]" transformers==4.57.6 llguidance==1.5.0
check wheel "$cuda"
fails_with "needs transformers 5" wheel/bin/python -c "import kvext.integrations.transformers"
echo 'print(next(model.generate_many(["1 + 1 ="], guidance=("regex", "x{3}"))).text)' |
  cat readme.py - | wheel/bin/python | grep xxx
wheel/bin/python -c "import kvext.server.running"
ls wheel/lib/*/site-packages/{kvext/py.typed,kvext/ops/_{cpu,cuda}.pyi,kvext-*/licenses/LICENSE} >/dev/null

"$python" -m build --sdist --no-isolation --outdir dist source >log.txt 2>&1 || { cat log.txt; exit 1; }
new_environment sdist
PATH="$work/tools" CUDA_HOME="$work/absent" install sdist --no-cache-dir dist/*.tar.gz
check sdist none

# Each attempt finds what the one before it left, as a user's would.
mkdir old
printf '#!/bin/sh\nexec %s -U__GNUC__ -D__GNUC__=9 "$@"\n' "$(command -v c++)" >old/c++
printf '#!/bin/sh\nexit 1\n' >tools/nvcc
chmod +x old/c++ tools/nvcc
compile() { (cd source && env "$@" "$python" setup.py build_ext); }
fails_with "It needs GCC 11 or later" compile CXX="$work/absent"
fails_with "is GCC 9" compile PATH="$work/old:$work/tools" KVEXT_CUDA=0
fails_with "KVEXT_CUDA=0 pip install ." compile PATH="$work/tools"
compile PATH="$work/tools" KVEXT_CUDA=0 >log.txt 2>&1 || { cat log.txt; exit 1; } # as it advises
fails_with "is GCC 9" compile CXX="$work/old/c++" KVEXT_CUDA=0
echo "kvext installs and runs"
