#!/usr/bin/env bash
# Installs kvext into a Windows Python, under Wine, and runs tests and the main job there. The
# compiler is Zig's Clang, because Microsoft's headers cannot be installed here.
rig=$PWD/build/windows
source tests/platforms/rig.sh
need_debian wine wine64
# Wine's folder has a link to /, which must not lie in the checkout for tools to walk into.
WINEPREFIX=$(mktemp -d)
trap 'wineserver -k || true; rm -rf "$WINEPREFIX"' EXIT
export WINEPREFIX WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe=d"
export KMP_AFFINITY=disabled LC_ALL=C.UTF-8 # Wine 8 lacks what Intel's OpenMP pins threads with
site=$rig/python/Lib/site-packages

set_up() {
  rm -rf "$rig/python"
  conda_forge --prefix "$rig/python" --platform win-64 python=3.12
  rm -rf "$rig/python/lib" # beside Lib, which Windows takes for the same name
  # NumPy 2 calls functions that Wine 8 lacks.
  uv pip install --quiet --target "$site" --python-platform x86_64-pc-windows-msvc \
    --python-version 3.12 --only-binary :all: -r pyproject.toml --extra gguf --extra serve \
    numpy==1.26.4 pip setuptools pybind11 cmake ninja ziglang \
    $(pinned torch transformers peft pytest hypothesis psutil)
  echo 'import sys; sys.modules["_wmi"] = None' >"$site/wine.pth" # whose queries hang
  # Rust's library takes its random numbers from a DLL that Wine 8 lacks too.
  python -m ziglang cc -target x86_64-windows-gnu -shared -ladvapi32 \
    -o "$rig/python/bcryptprimitives.dll" tests/platforms/random_bytes.c
}

# Wine's Python needs a pipe or a terminal on each of its streams.
windows() { true | wine "$rig/python/python.exe" "$@" 2>&1 | cat; }

once set_up
copy_checkout
wine winecfg -v win10 2>/dev/null
export WINEPATH="Z:$site/cmake/data/bin;Z:$site/bin;Z:$site/ziglang"
CXX="zig c++" windows -m pip install --quiet --no-build-isolation --no-deps --no-index \
  --no-warn-script-location "Z:$rig/source"
(cd "$rig/checks" && windows -m pytest -q -m 'not gpu' tests/ops tests/test_system.py \
  tests/editing/test_{faults,saving,pool}.py)
compare_main_job windows
mypy --platform win32 --cache-dir "$rig/mypy"
