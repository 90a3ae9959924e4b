#!/usr/bin/env bash
# Builds the CPU module with Clang, and runs the tests of the kernels and of whole models on it.
rig=$PWD/build/clang
source tests/platforms/rig.sh
need_debian clang

copy_checkout
cd "$rig/source"
CXX=clang++ KVEXT_CUDA=0 KVEXT_WERROR=1 python setup.py --quiet build_ext --inplace
OMP_WAIT_POLICY=PASSIVE python -m pytest -q -n 2 --dist loadfile -m 'not gpu' tests/{ops,nn,editing} \
  tests/test_{system,threads,processes,quantize,cache_types,real_models}.py
