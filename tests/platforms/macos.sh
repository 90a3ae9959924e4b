#!/usr/bin/env bash
# Compiles and links the CPU module for macOS on Arm, with Zig's Clang, and checks the Python's
# types as macOS would see them. Nothing is run.
rig=$PWD/build/macos
source tests/platforms/rig.sh

set_up() {
  rm -rf "$rig/python"
  conda_forge --prefix "$rig/python" --platform osx-arm64 python=3.12
}

compile() { # the object, then the source and its flags
  python -m ziglang c++ -target aarch64-macos -std=c++17 -O2 -Wall -Wextra -Werror -Icsrc \
    -isystem "$rig/python/include/python3.12" -isystem "$pybind11" -c -o "$rig/$1.o" "${@:2}"
}

once set_up
pybind11=$(python -c 'import pybind11; print(pybind11.get_include())')
kernels=" $(sed -n 's/^set(kernels \(.*\))$/\1/p' CMakeLists.txt) "
rm -f "$rig"/*.o
for file in csrc/{bind,cpu}/*.cpp; do
  name=$(basename "$file" .cpp)
  if [[ $kernels == *" $name "* ]]; then
    for set in portable neon; do
      compile "$name.$set" "$file" -DKVEXT_SIMD_HEADER="\"cpu/simd/$set.h\""
    done
  else
    compile "$name" "$file"
  fi
done
python -m ziglang c++ -target aarch64-macos -shared -undefined dynamic_lookup -o "$rig/_cpu.so" "$rig"/*.o
mypy --platform darwin --cache-dir "$rig/mypy"
echo "kvext compiles for macOS on Arm"
