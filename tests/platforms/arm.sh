#!/usr/bin/env bash
# Installs kvext into Debian's aarch64 Python, under QEMU, and runs the kernel tests and
# then the main job there. The argument `kernels` leaves out the main job.
rig=$PWD/build/arm
source tests/platforms/rig.sh
need_debian qemu-user g++-aarch64-linux-gnu
arm=$rig/env/bin/python

set_up() {
  rm -rf "$rig"/{apt,root,env}
  mkdir -p "$rig"/apt/{lists,archives}/partial "$rig/env/bin"
  local apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::Cache="$rig/apt"
    -oDir::State::Lists="$rig/apt/lists" -oDir::State::status=/dev/null -oDebug::NoLocking=1
    -oAPT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$rig"/apt/archives/*.deb; do dpkg -x "$package" "$rig/root"; done
  [[ -e $rig/root/lib ]] || ln -s usr/lib "$rig/root/lib"
  local version=$(readlink "$rig/root/usr/bin/python3" | tr -d a-z)
  # Later releases of torch for Arm bring gigabytes of CUDA.
  uv pip install --quiet --target "$rig/env/lib/python$version/site-packages" \
    --python-platform aarch64-manylinux_2_28 --python-version "$version" --only-binary :all: \
    --compile-bytecode -r pyproject.toml torch==2.9.1 pip setuptools pybind11 \
    $(pinned pytest transformers psutil)
  # A virtual environment, whose Python is a script, so that it can start itself again.
  echo "home = $rig/root/usr/bin" >"$rig/env/pyvenv.cfg"
  cat >"$arm" <<END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -0 "$arm" -L "$rig/root" "$rig/root/usr/bin/python3" "\$@"
END
  chmod +x "$arm"
}

once set_up
copy_checkout
CXX=aarch64-linux-gnu-g++ CXXFLAGS="-idirafter $rig/root/usr/include" KVEXT_CUDA=0 \
  "$arm" -m pip install --quiet --no-build-isolation --no-deps --no-compile "$rig/source"
python tests/platforms/neon_code.py "$rig/source/build"
(cd "$rig/checks" && "$arm" -m pytest -q tests/ops -k neon)
[[ ${1:-} == kernels ]] || compare_main_job "$arm"
