#!/usr/bin/env bash
# Everything that only a GPU can prove. It needs no network and installs nothing.
set -euo pipefail
python=${PYTHON:-python3}
export HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check: no CUDA device")'
command -v compute-sanitizer >/dev/null || { echo "gpu-check: no compute-sanitizer" >&2; exit 1; }

"$python" setup.py --quiet build_ext --inplace
"$python" -m kvext info
"$python" -m pytest -q --require-gpu -m 'gpu and not hub'

# Without torch's caching allocator, each tensor is an allocation whose bounds memcheck can see.
small='outside_the_pool or past_the_pool or small_attention or reads_came_first or any_page_size'
small+=' or several_batches or in_place or rope_append or activations'
for tool in memcheck racecheck; do
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name kns=kvext "$python" -m pytest -q --require-gpu -m gpu -k "$small" tests/ops
done

"$python" -m benchmarks.micro --device cuda --size quick
echo "gpu-check passed"
