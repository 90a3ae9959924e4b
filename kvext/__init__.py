"""A paged KV cache you can edit, with exact and fast generation on CPU and CUDA.

The names in `__all__`, here, in `kvext.ops` and in the modules of `kvext.integrations`, are
public. Everything else is private.
"""

from kvext import ops
from kvext.adapters import Adapters
from kvext.config import Config
from kvext.decoding import TokenizerStream
from kvext.engine.events import (
    EngineCapabilities,
    EngineErrorCode,
    EngineEvent,
    EngineEventFlags,
    FinishReason,
    TurnUsage,
)
from kvext.engine.public import Engine, EngineEventBuffer, Request, RequestOptions, TurnOptions
from kvext.errors import CacheFullError
from kvext.genai import (
    Audios,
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
from kvext.multimodal import Images, MultiModalProcessor, NamedTensors
from kvext.params import GeneratorParams
from kvext.scheduling.chat_calls import ChatReply
from kvext.scheduling.chat_streams import AsyncChatStream, ChatStream
from kvext.tensor import Tensor
from kvext.text.reply_parser import ToolCall
from kvext.tokenizer import Tokenizer
from kvext.version import __version__ as __version__

__all__ = [
    "Adapters",
    "AsyncChatStream",
    "Audios",
    "CacheFullError",
    "ChatReply",
    "ChatStream",
    "Config",
    "Engine",
    "EngineCapabilities",
    "EngineErrorCode",
    "EngineEvent",
    "EngineEventBuffer",
    "EngineEventFlags",
    "FinishReason",
    "Generator",
    "GeneratorParams",
    "Images",
    "Model",
    "MultiModalProcessor",
    "NamedTensors",
    "PagedCache",
    "PagedLayer",
    "Request",
    "RequestOptions",
    "Tensor",
    "Tokenizer",
    "TokenizerStream",
    "ToolCall",
    "TurnOptions",
    "TurnUsage",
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
