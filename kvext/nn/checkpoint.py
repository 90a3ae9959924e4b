"""A checkpoint, whatever its format: an architecture, its tensors and its token ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from kvext.errors import InputError
from kvext.nn.architecture import Architecture
from kvext.nn.families import FAMILIES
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
    token_ids: TokenIds
    search_defaults: Mapping[str, Any]

    def __post_init__(self) -> None:
        if (eos := max(self.token_ids.eos, default=0)) >= (size := self.architecture.vocab_size):
            raise InputError(f"eos_token_id is {eos}, but the vocabulary has {size} tokens")


def read_settings(source: Source) -> tuple[Settings, Settings]:
    """config.json, and generation_config.json if there is one."""
    config, generation = (
        Settings(source.json(name, optional=optional), f"{name} in {source.name}")
        for name, optional in [("config.json", False), ("generation_config.json", True)]
    )
    return config, generation


def read_checkpoint(source: Source) -> Checkpoint:
    config, generation = read_settings(source)
    architecture = config.choice("model_type", None, FAMILIES)(config)
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "an unnamed method")
        raise config.error(f"the weights are quantised with {method}, which kvext cannot read")
    return Checkpoint(
        family=config.text("model_type"),
        architecture=architecture,
        tensors=SafetensorsFiles(source),
        token_ids=TokenIds.read(generation, config),
        search_defaults={
            key: generation.values[key] for key in _SEARCH_DEFAULTS if key in generation
        },
    )
