"""Opens either kind of model folder: Hugging Face's, or one exported for onnxruntime-genai."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvext.nn.architecture import Checkpoint
from kvext.nn.exported.reader import read_exported
from kvext.nn.families import FAMILIES
from kvext.nn.families.phi import SMALL_END_OF_TURN
from kvext.nn.safetensors_files import SafetensorsFiles
from kvext.nn.settings import LARGEST_SIZE, Settings
from kvext.nn.source import Source

_EXPORTED = "genai_config.json"
# What onnxruntime-genai's exporter carries over, so both kinds of folder search alike.
_SEARCH_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p")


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
class Description:
    """What can be known of a checkpoint without opening its weights."""

    source: Source
    genai: Settings  # in the shape of genai_config.json, whichever kind the folder is
    config: Settings | None  # a Hugging Face folder's config.json

    @property
    def model(self) -> Settings:
        return self.genai.section("model")

    @property
    def session(self) -> Settings:
        return self.model.section("decoder").section("session_options")

    @property
    def token_ids(self) -> TokenIds:
        ids = TokenIds.read(self.model)
        # Some fine-tunes name a pad id that they never added to the vocabulary.
        if (ids.pad or 0) >= self.model.size("vocab_size", LARGEST_SIZE):
            return replace(ids, pad=next(iter(ids.eos), None))
        return ids

    def overlaid(self, changes: Mapping[str, Any]) -> "Description":
        return replace(self, genai=Settings(_merged(self.genai.values, changes), self.genai.origin))


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def describe(source: Source) -> Description:
    def read(name: str, optional: bool = False) -> Settings:
        return Settings(source.json(name, optional=optional), f"{name} in {source.name}")

    if source.has(_EXPORTED):
        return Description(source, read(_EXPORTED), None)
    config, generation = read("config.json"), read("generation_config.json", optional=True)
    ids, vocab_size = TokenIds.read(generation, config), config.size("vocab_size", 1)
    model = {
        "bos_token_id": ids.bos,
        "eos_token_id": list(ids.eos),
        "pad_token_id": ids.pad,
        "vocab_size": vocab_size,
    }
    # Phi-3-small's turns end with a token that its configs do not name.
    if config.text("model_type", "") == "phi3small" and vocab_size > SMALL_END_OF_TURN:
        model["eos_token_id"] = [*ids.eos, SMALL_END_OF_TURN]
    search = {key: generation.values[key] for key in _SEARCH_DEFAULTS if key in generation}
    origin = f"config.json or generation_config.json in {source.name}"
    genai = Settings({"model": model, "search": search}, origin)
    return Description(source, genai, config)


def read_checkpoint(description: Description) -> Checkpoint:
    if (config := description.config) is None:
        return read_exported(description.source, description.model)
    architecture = config.choice("model_type", None, FAMILIES)(config)
    if "architectures" in config:
        names = config.items("architectures")
        for name in map(names.text, names.values):
            if not name.endswith(("ForCausalLM", "LMHeadModel")):
                raise config.error(f"the architecture is {name}, which is no causal language model")
    if not config.flag("is_causal", True):
        raise config.error("is_causal is false, but kvext implements only causal attention")
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "an unnamed method")
        raise config.error(f"the weights are quantised with {method}, which kvext cannot read")
    return Checkpoint(config.text("model_type"), architecture, SafetensorsFiles(description.source))
