"""A checkpoint, whatever its format: an architecture, its tensors and its token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from kvext.nn.architecture import Architecture
from kvext.nn.families import FAMILIES
from kvext.nn.families.phi import SMALL_END_OF_TURN
from kvext.nn.safetensors_files import SafetensorsFiles
from kvext.nn.settings import Settings
from kvext.source import Source

# What onnxruntime-genai's exporter carries over, so both kinds of folder search alike.
_SEARCH_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p")


class Tensors(Protocol):
    def __contains__(self, name: object) -> bool: ...
    def __getitem__(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class TokenIds:
    bos: int | None
    eos: tuple[int, ...]
    pad: int | None

    @classmethod
    def read(cls, *settings: Settings) -> "TokenIds":
        """The first to name BOS or pad wins, and every stop id counts. Pad defaults to EOS."""
        bos, eos, pad = (
            [token for section in settings for token in section.ids(f"{name}_token_id")]
            for name in ("bos", "eos", "pad")
        )
        return cls(next(iter(bos), None), tuple(dict.fromkeys(eos)), next(iter(pad + eos), None))


@dataclass(frozen=True)
class Checkpoint:
    family: str
    architecture: Architecture
    tensors: Tensors


@dataclass(frozen=True)
class Description:
    """What can be known of a checkpoint without opening its weights."""

    model: Settings
    token_ids: TokenIds
    search_defaults: Mapping[str, Any]


def describe(source: Source) -> Description:
    config, generation = (
        Settings(source.json(name, optional=optional), f"{name} in {source.name}")
        for name, optional in [("config.json", False), ("generation_config.json", True)]
    )
    ids = TokenIds.read(generation, config)
    # Phi-3-small's turns end with a token that its configs do not name.
    is_small = config.text("model_type", "") == "phi3small"
    if is_small and config.size("vocab_size") > SMALL_END_OF_TURN:
        ids = replace(ids, eos=tuple(dict.fromkeys([*ids.eos, SMALL_END_OF_TURN])))
    defaults = {key: generation.values[key] for key in _SEARCH_DEFAULTS if key in generation}
    return Description(config, ids, defaults)


def read_checkpoint(source: Source, description: Description) -> Checkpoint:
    config = description.model
    architecture = config.choice("model_type", None, FAMILIES)(config)
    if "architectures" in config:
        names = config.items("architectures")
        for name in map(names.text, names.values):
            if not name.endswith(("ForCausalLM", "LMHeadModel")):
                raise config.error(
                    f"the architecture is {name}, which is not a causal language model"
                )
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "an unnamed method")
        raise config.error(f"the weights are quantised with {method}, which kvext cannot read")
    return Checkpoint(config.text("model_type"), architecture, SafetensorsFiles(source))
