"""A paged KV cache you can edit, with exact and fast generation on CPU and CUDA.

The names in `__all__`, here, in `kvext.ops` and in the modules of `kvext.integrations`, are
public. Everything else is private.
"""

import os
import sys

from kvext.version import __version__ as __version__


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run
        return sys.orig_argv[-len(sys.argv) :][:1] in (["kvext"], ["-mkvext"])
    return os.path.basename(getattr(sys.modules.get("__main__"), "__file__", None) or "") == "kvext"


# The `kvext` command imports what it needs once it has parsed its flags, so --help waits for
# nothing. Lazy names would do that too, but would leave torch.ops.kvext.* unregistered.
if not _is_the_command():
    from kvext import ops
    from kvext.config import Config
    from kvext.errors import CacheFullError
    from kvext.genai import (
        Adapters,
        Audios,
        Engine,
        Images,
        disable_telemetry_events,
        enable_telemetry_events,
        get_current_gpu_device_id,
        is_cuda_available,
        is_dml_available,
        is_openvino_available,
        is_qnn_available,
        is_webgpu_available,
        register_execution_provider_library,
        set_current_gpu_device_id,
        set_log_callback,
        set_log_options,
        unregister_execution_provider_library,
    )
    from kvext.generator import Generator
    from kvext.integrations.editing import gather_kv_cache, trim_kv_cache
    from kvext.integrations.generation import generate, sample
    from kvext.integrations.paged_cache import PagedCache, PagedLayer
    from kvext.model import Model
    from kvext.params import GeneratorParams
    from kvext.tensor import Tensor
    from kvext.tokenizer import Tokenizer, TokenizerStream

__all__ = [
    "Adapters",
    "Audios",
    "CacheFullError",
    "Config",
    "Engine",
    "Generator",
    "GeneratorParams",
    "Images",
    "Model",
    "PagedCache",
    "PagedLayer",
    "Tensor",
    "Tokenizer",
    "TokenizerStream",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "gather_kv_cache",
    "generate",
    "get_current_gpu_device_id",
    "is_cuda_available",
    "is_dml_available",
    "is_openvino_available",
    "is_qnn_available",
    "is_webgpu_available",
    "ops",
    "register_execution_provider_library",
    "sample",
    "set_current_gpu_device_id",
    "set_log_callback",
    "set_log_options",
    "trim_kv_cache",
    "unregister_execution_provider_library",
]
