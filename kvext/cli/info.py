"""`kvext info`"""

from argparse import Namespace

import torch

from kvext.errors import InputError
from kvext.ops import devices, native
from kvext.system import allowance
from kvext.version import __version__


def run(flags: Namespace) -> int:
    try:
        device = devices.choose_device("cuda")
        gpu = f"{device}, {torch.cuda.get_device_name(device)}"
    except InputError:
        gpu = "none"
    n_threads = allowance.threads(torch.get_num_threads())
    print(f"kvext            {__version__}")
    print(f"torch            {torch.__version__}, {n_threads} threads")
    print(f"instruction set  {native.instruction_set}")
    print(f"thread pool      {'shared with torch' if native.SHARES_THREADS else 'none'}")
    print(f"CUDA build       {native.cuda_build() if native.has_cuda_build() else 'none'}")
    print(f"CUDA device      {gpu}")
    return 0
