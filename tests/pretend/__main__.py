"""`python -m tests.pretend SCRIPT [ARGUMENTS]` runs it on a GPU, or on the pretend device."""

import contextlib
import runpy
import sys

from tests.pretend import device

if __name__ == "__main__":
    del sys.argv[0]
    if not sys.argv:
        sys.exit(__doc__)
    if device.IS_NEEDED:
        print("There is no GPU, so this runs on the pretend device: the CUDA kernels, on the host.")
    with device.plugged_in() if device.IS_NEEDED else contextlib.nullcontext():
        runpy.run_path(sys.argv[0], run_name="__main__")
