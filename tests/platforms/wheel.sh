#!/usr/bin/env bash
# Checks the wheel workflow and its settings. Then builds this machine's wheel, audits it and runs
# the main job from it, with the oldest Python and torch and with the newest. That takes 12 GB of disk.
rig=$PWD/build/wheel
source tests/platforms/rig.sh
pairs=(3.11:torch==2.6.0 3.14:torch)

set_up() {
  rm -rf "$rig"/{tools,python3.*}
  conda_forge --prefix "$rig/tools" actionlint shellcheck patchelf
  uv pip install --quiet --target "$rig/tools/site" auditwheel cibuildwheel==4.4.0
  for pair in "${pairs[@]}"; do
    conda_forge --prefix "$rig/python${pair%:*}" "python=${pair%:*}"
  done
}

tool() { PATH=$rig/tools/bin:$PATH PYTHONPATH=$rig/tools/site "$@"; }

once set_up
tool actionlint
for platform in linux windows macos; do
  tool python -m cibuildwheel --platform $platform --print-build-identifiers | xargs
done

copy_checkout
for pair in "${pairs[@]}"; do
  python=$rig/python${pair%:*}/bin/python
  rm -rf "$rig"/{built,dist,env}
  uv build --quiet --wheel --python "$python" --out-dir "$rig/built" "$rig/source"
  tool python -m auditwheel repair --wheel-dir "$rig/dist" "$rig"/built/*.whl
  if python -m zipfile --list "$rig"/dist/*.whl | grep -F .libs/; then
    echo "the wheel must bring no library of its own" >&2 && exit 1
  fi
  uv venv --quiet --python "$python" "$rig/env"
  uv pip install --quiet --python "$rig/env" --only-binary :all: "$rig"/dist/*.whl "${pair#*:}"
  PATH=$rig/env/bin kvext info | tee "$rig/info.txt"
  grep -q 'CUDA build *nvcc' "$rig/info.txt"
  compare_main_job env PATH="$rig/env/bin" python
done

# The workflow's tests must find all that they import.
uv pip install --quiet --python "$rig/env" $(python -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["tool"]["cibuildwheel"]["test-requires"])')
cd "$rig/checks"
"$rig/env/bin/python" -m pytest -q tests/ops tests/test_system.py -m "not (gpu or large)"
