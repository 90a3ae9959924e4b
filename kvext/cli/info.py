"""`kvext info` describes a model, or else the versions, the instruction set and CUDA."""

from argparse import Namespace

import torch

from kvext.cli import model_facts
from kvext.cli.terminal import show
from kvext.config import Config
from kvext.errors import CacheFullError, InputError
from kvext.ops import native
from kvext.ops.self_check import UnusableDeviceError
from kvext.runtime.device_check import usable_device
from kvext.system import allowance
from kvext.version import __version__


def run(flags: Namespace) -> int:
    if flags.model is not None:
        facts = model_facts.of_model(Config(flags.model, revision=flags.revision).description)
    elif flags.revision is not None:
        raise InputError("--revision needs a model")
    else:
        facts = _installation()
    for label, text in facts.items():
        show(f"{label:16} {text}")
    return 0


def _installation() -> dict[str, str]:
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
    return {
        "kvext": __version__,
        "torch": f"{torch.__version__}, {n_threads} threads",
        "instruction set": native.instruction_set,
        "thread pool": "shared with torch" if native.SHARES_THREADS else "none",
        "CUDA build": str(native.cuda_build()) if native.has_cuda_build() else "none",
        "CUDA device": gpu,
    }
