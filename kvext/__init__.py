"""A paged KV cache you can edit, with exact and fast generation on CPU and CUDA.

The names in `__all__`, here and in `kvext.ops`, are public. Everything else is private.
"""

from kvext import ops
from kvext.errors import CacheFullError
from kvext.generator import Generator
from kvext.model import Model
from kvext.params import GeneratorParams
from kvext.tokenizer import Tokenizer, TokenizerStream

__version__ = "0.1.0"
__all__ = [
    "CacheFullError",
    "Generator",
    "GeneratorParams",
    "Model",
    "Tokenizer",
    "TokenizerStream",
    "ops",
]
