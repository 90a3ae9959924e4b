#!/usr/bin/env bash
# Builds kvext for Windows with Zig's Clang, and runs tests and the main job on it under Wine.
# Microsoft's headers cannot be installed here, and Zig does not run under Wine, so it cross-compiles.
rig=$PWD/build/windows
source tests/platforms/rig.sh
need_debian wine wine64
# Wine's folder has a link to /, which must not lie in the checkout for tools to walk into.
WINEPREFIX=$(mktemp -d)
trap 'wineserver -k || true; rm -rf "$WINEPREFIX"' EXIT
export WINEPREFIX WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe=d"
export KMP_AFFINITY=disabled LC_ALL=C.UTF-8 # Wine 8 lacks what Intel's OpenMP pins threads with
site=$rig/python/Lib/site-packages
version=$(python -c 'import sysconfig; print(sysconfig.get_python_version())') # CMake wants the two alike

set_up() {
  rm -rf "$rig/python"
  conda_forge --prefix "$rig/python" --platform win-64 "python=$version"
  rm -rf "$rig/python/lib" # beside Lib, which Windows takes for the same name
  # NumPy 2 calls functions that Wine 8 lacks.
  uv pip install --quiet --target "$site" --python-platform x86_64-pc-windows-msvc \
    --python-version "$version" --only-binary :all: -r pyproject.toml --extra gguf --extra serve \
    numpy==1.26.4 pip setuptools pybind11 cmake \
    $(pinned torch transformers peft pytest hypothesis psutil)
  # Rust's library takes its random numbers from a DLL that Wine 8 lacks too.
  python -m ziglang cc -target x86_64-windows-gnu -shared -ladvapi32 \
    -o "$rig/python/bcryptprimitives.dll" tests/platforms/random_bytes.c
}

# Wine's Python needs a pipe or a terminal on each of its streams.
windows() { true | wine "$rig/python/python.exe" "$@" 2>&1 | cat; }

once set_up
# Under Wine 8, WMI's queries hang and CopyFile2 aborts.
echo 'import sys, _winapi; sys.modules["_wmi"] = None; vars(_winapi).pop("CopyFile2", 0)' \
  >"$site/wine.pth"
copy_checkout
wine winecfg -v win10 2>/dev/null

# There is no compiler under Wine, so pip must say how to get one.
export WINEPATH=Z:$site/cmake/data/bin
{ windows -m pip install --no-build-isolation --no-deps --no-index "Z:$rig/source" || true; } |
  grep -F "It needs clang-cl"

CXX="python -m ziglang c++ -target x86_64-windows-gnu" cmake -S "$rig/source" -B "$rig/module" -G Ninja \
  --log-level=WARNING -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_COMPILE_WARNING_AS_ERROR=1 -DPython_EXECUTABLE="$(command -v python)" \
  -DPython_INCLUDE_DIR="$rig/python/include" -DPython_LIBRARY="$rig/python/libs/python${version/.}.lib" \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)"
cmake --build "$rig/module"
rm -rf "$site/kvext"
cp -r "$rig/source/kvext" "$site"
cp "$rig"/module/_cpu.*.so "$site/kvext/ops/_cpu.pyd"

# torch.compile would need Microsoft's compiler.
(cd "$rig/checks" && windows -m pytest -q -m 'not gpu' -k 'not compile_into' tests/ops \
  tests/test_system.py tests/editing/test_{faults,saving,pool}.py)
compare_main_job windows
mypy --platform win32 --cache-dir "$rig/mypy"
