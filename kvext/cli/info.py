"""`kvext info` prints the versions, the CPU's instruction set and the state of CUDA."""

from argparse import Namespace

import torch

from kvext.errors import CacheFullError, InputError
from kvext.ops import native
from kvext.ops.self_check import UnusableDeviceError
from kvext.runtime.device_check import usable_device
from kvext.system import allowance
from kvext.version import __version__


def run(flags: Namespace) -> int:
    try:
        device = usable_device("cuda")
        gpu = f"{device}, {torch.cuda.get_device_name(device)}"
    except UnusableDeviceError as error:
        gpu = f"none, because {error}"
    except (torch.OutOfMemoryError, CacheFullError):
        gpu = f"{torch.cuda.get_device_name()}, which has no memory free for the self-check"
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
