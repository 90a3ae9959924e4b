"""How each family's config.json becomes an architecture. Each reads only its own keys.

A default here is the one that the family's own code takes when the key is absent.
"""

from collections.abc import Callable

from kvext.nn.architecture import Architecture
from kvext.nn.families import gpt2, llama, phi, qwen
from kvext.settings import Settings

FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "phi3": phi.phi3,
    "phi3_v": phi.phi3,
    "phimoe": phi.phimoe,
    "phi3small": phi.phi3small,
    "gpt2": gpt2.gpt2,
}
