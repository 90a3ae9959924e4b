"""Opens each kind of model: a Hugging Face folder, one exported for onnxruntime-genai, or GGUF."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvext.loading.generation_config import read_generation_config, sections_of
from kvext.loading.gguf.generation import generation_config_of
from kvext.loading.gguf.header import Header, read_header
from kvext.loading.gguf.reader import read_gguf, vocab_size
from kvext.loading.gguf.vocabulary import GgufTexts
from kvext.loading.hub_tensors import HubTensors
from kvext.loading.onnx.reader import read_exported
from kvext.loading.quantized_folders import check_quantization_config, check_tensor_names
from kvext.loading.safetensors_files import WEIGHT_FILES, SafetensorsFiles
from kvext.loading.source import Source
from kvext.loading.texts import FolderTexts, Texts, tokenizers_eos
from kvext.nn.architecture import Architecture, Checkpoint
from kvext.nn.families import architecture_of, language_model
from kvext.nn.families.phi import SMALL_END_OF_TURN
from kvext.settings import LARGEST_SIZE, Settings
from kvext.text.token_ids import TokenIds

_EXPORTED = "genai_config.json"


@dataclass(frozen=True)
class Description:
    """The settings of a model that can be read without opening its weights."""

    source: Source
    genai: Settings  # in the shape of genai_config.json, whichever kind the model is
    config: Settings | Header | None  # config.json, or GGUF's header; None for an export

    @property
    def model(self) -> Settings:
        return self.genai.section("model")

    @property
    def generation(self) -> Settings:
        """The keys of generation_config.json that are not search options."""
        return self.genai.section("generation")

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
        """Return a copy with those changes merged into `genai`."""
        return replace(self, genai=Settings(_merged(self.genai.values, changes), self.genai.origin))


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def describe(source: Source) -> Description:
    if source.gguf:
        header = read_header(source, source.gguf)
        model = GgufTexts(header.metadata).token_ids() | {"vocab_size": vocab_size(header)}
        sections = sections_of(generation_config_of(header.metadata))
        return Description(source, Settings({"model": model} | sections, source.name), header)
    if source.has(_EXPORTED):
        found = Description(source, source.settings(_EXPORTED), None)
    else:
        found = _describe_folder(source)
    # A fine-tune often names its new end-of-turn token only in its tokenizer's config.
    eos = tokenizers_eos(source)
    known = found.token_ids.eos
    if eos is None or eos in known or not 0 <= eos < found.model.size("vocab_size", 1):
        return found
    return found.overlaid({"model": {"eos_token_id": [*known, eos]}})


def _describe_folder(source: Source) -> Description:
    config = source.settings("config.json")
    text = language_model(config)
    generation = read_generation_config(source, config, text)
    ids = TokenIds.read(generation, config)
    if not ids.eos:
        ids = TokenIds.read(generation, config, text)
    n_ids = text.size("vocab_size", 1)
    model = {
        "bos_token_id": ids.bos,
        "eos_token_id": list(ids.eos),
        "pad_token_id": ids.pad,
        "vocab_size": n_ids,
    }
    # Phi-3-small's turns end with a token that its configs do not name.
    if config.text("model_type", "") == "phi3small" and n_ids > SMALL_END_OF_TURN:
        model["eos_token_id"] = [*ids.eos, SMALL_END_OF_TURN]
    origin = f"config.json or generation_config.json in {source.name}"
    return Description(source, Settings({"model": model} | sections_of(generation), origin), config)


def read_texts(description: Description) -> Texts:
    if isinstance(description.config, Header):
        return GgufTexts(description.config.metadata)
    return FolderTexts(description.source, description.config)


def read_checkpoint(description: Description) -> Checkpoint:
    if (config := description.config) is None:
        return read_exported(description.source, description.model)
    if isinstance(config, Header):
        return read_gguf(description.source, config)
    family, architecture = read_architecture(description)
    files = SafetensorsFiles(description.source)
    check_tensor_names(files, description.source.name)
    tensors = HubTensors(files, architecture)
    return Checkpoint(family, architecture, tensors.names(), tensors)


def read_architecture(description: Description) -> tuple[str, Architecture]:
    """Return a model's family and architecture. Of a Hugging Face folder, open no weights file."""
    config = description.config
    if not isinstance(config, Settings):
        checkpoint = read_checkpoint(description)
        return checkpoint.family, checkpoint.architecture
    # A repository of exports may have a config.json at its root only so that downloads are counted.
    if "model_type" not in config and (choices := description.source.choices()):
        raise config.error(f"model_type is missing; {choices}")
    text = language_model(config)
    architecture = architecture_of(text)
    _check_is_causal_lm(config, is_multimodal=text is not config)
    _check_names_no_other_files(config)
    for each in config, text:
        check_quantization_config(each, architecture)
    return text.text("model_type"), architecture


def _check_names_no_other_files(config: Settings) -> None:
    """Refuse the keys by which transformers would take its config or weights from other files."""
    if "configuration_files" in config:
        raise config.error("configuration_files is set, but kvext reads only config.json")
    weights = config.text("transformers_weights", WEIGHT_FILES[0])
    if weights not in WEIGHT_FILES:
        raise config.error(
            f"transformers_weights is {weights!r:.80}, "
            f"but kvext reads only {' or '.join(WEIGHT_FILES)}"
        )


def _check_is_causal_lm(config: Settings, is_multimodal: bool) -> None:
    if "architectures" not in config:
        return
    endings: tuple[str, ...] = ("ForCausalLM", "LMHeadModel")
    if is_multimodal:
        endings += ("ForConditionalGeneration",)
    names = config.items("architectures")
    if others := [name for name in map(names.text, names.values) if not name.endswith(endings)]:
        raise config.error(f"the architecture is {others[0]}, which is no causal language model")
