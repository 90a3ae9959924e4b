"""Applies tokenizer_config.json, and its older companions, to the tokenizer in tokenizer.json.

Each key has the effect that it has in transformers' AutoTokenizer. So `add_bos_token` and
`add_eos_token` have none: tokenizer.json alone says what goes around a text.
"""

import functools
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from kvext.errors import shown
from kvext.loading.source import Source
from kvext.settings import Settings

CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
FILES = CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS

_STANDARD_TOKENS = "bos_token", "eos_token", "unk_token", "pad_token"
_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_REFUSED = (
    "split_special_tokens",
    "fast_tokenizer_files",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)
_MISTRALS = "mistral", "mistral3", "ministral"
# Some of Mistral's files split words with another pattern than this one, which the model learnt.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MISTRAL_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# For these model types, transformers disregards `tokenizer_class`. "" is its generic class.
_FIXED_CLASSES = {
    **dict.fromkeys([*_MISTRALS, "ministral3", "mixtral", "granite", "granitemoehybrid"], ""),
    **dict.fromkeys(["phi3", "phi3_v", "phimoe", "llava", "llava_next", "vipllava", "smolvlm"], ""),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5Tokenizer"),
    "qwen2": "Qwen2Tokenizer",
}
# These model types have a class of their own if no file names one.
_DEFAULT_CLASSES = {
    **dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], "GemmaTokenizer"),
    **dict.fromkeys(["qwen3", "qwen3_moe"], "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "gpt2": "GPT2Tokenizer",
}
_SENTENCEPIECE_CLASSES = "LlamaTokenizer", "CodeLlamaTokenizer"
_BYTE_LEVEL_CLASSES = "GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"
# The tokens that a class names if the files do not.
_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{kind}_token": f"<{kind}>" for kind in ("bos", "eos", "unk", "pad")},
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "Qwen3_5Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
}


class TokenizerConfig:
    """Holds what a folder says about its tokenizer outside tokenizer.json."""

    def __init__(
        self, source: Source, config: Settings | None, is_byte_level: bool = False
    ) -> None:
        """Read the files.

        The model's `config`, and whether tokenizer.json is byte-level, select the class in
        transformers whose reading of the keys holds. With no `config` that is the generic class.
        """
        self._source = source
        self._config = config
        self._is_byte_level = is_byte_level
        self._settings = source.settings(CONFIG, optional=True)
        # The two older files count only if the config has no list of the added tokens.
        self.uses_older_files = "added_tokens_decoder" not in self._settings
        older = [source.settings(_SPECIAL_TOKENS, optional=True)] if self.uses_older_files else []
        self._files = [self._settings, *older]

    @functools.cached_property
    def named_tokens(self) -> dict[str, AddedToken]:
        """The tokens that the files name, by keys such as `bos_token`. A later file wins."""
        defaults = _DEFAULT_TOKENS.get(self._class_name(), {})
        named = {key: AddedToken(spelling, special=True) for key, spelling in defaults.items()}
        for file in self._files:
            named = {key: token for key, token in named.items() if key not in file.nulls}
            for key, value in file.values.items():
                is_token = key.endswith("_token") and isinstance(value, str | dict)
                if is_token or key in _STANDARD_TOKENS:
                    named[key] = _special_token(file, key)
            if isinstance(file.values.get("extra_special_tokens"), dict):
                extra = file.section("extra_special_tokens")
                named |= {key: _special_token(extra, key) for key in extra.values}
        return named

    def template_variables(self) -> dict[str, str]:
        """Return the spellings of `bos_token` and its like, which chat templates use."""
        return {key: token.content for key, token in self.named_tokens.items()}

    def added_tokens(self) -> dict[int, AddedToken]:
        """Return the added tokens that the files list, by the ids that they give them."""
        if self.uses_older_files:
            ids = _without_nulls(self._source.settings(_ADDED_TOKENS, optional=True))
            special = {token.content for token in self._special_tokens()}
            return {
                ids.size(spelling, low=0): AddedToken(spelling, special=spelling in special)
                for spelling in ids.values
            }
        listed = _without_nulls(self._settings.section("added_tokens_decoder"))
        for key in listed.values:
            if not (key.isdecimal() and len(key) < 11):
                raise listed.error(f"the key {shown(key)} is no token id")
        return {int(key): _token(listed.section(key)) for key in listed.values}

    def apply(self, tokenizer: Tokenizer) -> None:
        """Change the tokenizer as the keys say, or raise if one of them is not implemented."""
        self._check_implemented(tokenizer)
        self._set_spaces(tokenizer)
        if self._class_name() == "BertTokenizer":  # Chinese GPT-2 models have this class.
            tokenizer.normalizer = self._bert_normalizer()
        is_tekken = self._model_type() in _MISTRALS and self._is_byte_level
        if is_tekken and self._settings.flag("fix_mistral_regex", False):
            words = pre_tokenizers.Split(Regex(_MISTRAL_WORDS), "isolated")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        self._add_tokens(tokenizer)

    def _check_implemented(self, tokenizer: Tokenizer) -> None:
        # transformers never cleans up the spaces of a BPE vocabulary's text.
        is_bpe = isinstance(tokenizer.model, models.BPE)
        for key in _REFUSED if is_bpe else (*_REFUSED, "clean_up_tokenization_spaces"):
            if value := self._settings.values.get(key):
                raise self._settings.error(
                    f"{key} is {shown(value)}, which kvext does not implement: remove it"
                )

    def _set_spaces(self, tokenizer: Tokenizer) -> None:
        """Say where a space goes before a text, for the classes that take that from the config."""
        name = self._class_name()
        if name in _BYTE_LEVEL_CLASSES:
            for step in byte_level_steps(tokenizer):
                step.add_prefix_space = self._settings.flag("add_prefix_space", False)
        elif name in _SENTENCEPIECE_CLASSES:
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            scheme = "never"
            if self._settings.flag("add_prefix_space", True):
                steps.append(decoders.Strip(" ", left=1))
                # With `legacy`, the text after each special token gets a space too.
                is_legacy = name == "LlamaTokenizer" and self._settings.flag("legacy", False)
                scheme = "always" if is_legacy else "first"
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)
            tokenizer.decoder = decoders.Sequence(steps)

    def _bert_normalizer(self) -> normalizers.Normalizer:
        is_lowercase = self._settings.flag("do_lower_case", True)
        return normalizers.BertNormalizer(
            handle_chinese_chars=self._settings.flag("tokenize_chinese_chars", True),
            strip_accents=self._settings.flag("strip_accents", is_lowercase),
            lowercase=is_lowercase,
        )

    def _add_tokens(self, tokenizer: Tokenizer) -> None:
        """Add the tokens that tokenizer.json lacks, and update the flags of those that it has."""
        own = tokenizer.get_added_tokens_decoder()
        listed = self.added_tokens()
        if self.uses_older_files:
            listed |= own  # added_tokens.json has no flags, so tokenizer.json's are kept.
        tokens = {token.content: token for _, token in sorted(listed.items())}
        for token in self.named_tokens.values():
            if token.content in tokens:
                tokens[token.content].special = True
        known = {token.content for token in own.values()}
        for token in self._special_tokens():
            if token.content not in known:
                tokens.setdefault(token.content, token)
        tokenizer.add_tokens(list(tokens.values()))

    def _special_tokens(self) -> list[AddedToken]:
        """Return the named tokens, and then those in the lists of further special tokens."""
        tokens = list(self.named_tokens.values())
        for file in self._files:
            for key in "extra_special_tokens", "additional_special_tokens":
                # An object holds named tokens.
                if key in file and not isinstance(file.values[key], dict):
                    items = file.items(key)
                    tokens += [_special_token(items, index) for index in items.values]
        return tokens

    def _class_name(self) -> str:
        """Return the name of the class in transformers that decides what the keys mean, or ""."""
        if self._config is None:
            return ""
        kind = self._model_type()
        if kind in _FIXED_CLASSES:
            return _FIXED_CLASSES[kind]
        usual = self._config.text("tokenizer_class", _DEFAULT_CLASSES.get(kind, ""))
        name = self._settings.text("tokenizer_class", usual).removesuffix("Fast")
        # DeepSeek's files name a SentencePiece class for a vocabulary of bytes.
        return "" if name in _SENTENCEPIECE_CLASSES and self._is_byte_level else name

    def _model_type(self) -> str:
        return "" if self._config is None else self._config.text("model_type", "")


def _without_nulls(tokens: Settings) -> Settings:
    """Refuse a null entry, because dropping its token would shift the ids of the later ones."""
    if tokens.nulls:
        raise tokens.error(f"{shown(min(tokens.nulls))} is null")
    return tokens


def _token(entry: Settings) -> AddedToken:
    flags = {flag: entry.flag(flag, False) for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry.text("content"), **flags)


def _special_token(settings: Settings, key: str) -> AddedToken:
    """Read a special token, which is a spelling, or an object with a spelling and flags."""
    if not isinstance(settings.values[key], dict):
        return AddedToken(settings.text(key), special=True)
    token = _token(settings.section(key))
    token.special = True
    return token


def byte_level_steps(tokenizer: Tokenizer) -> list[Any]:
    """Return the steps of the pre-tokenizer that turn text into bytes."""
    whole: Any = tokenizer.pre_tokenizer
    is_sequence = isinstance(whole, pre_tokenizers.Sequence)
    steps = list(whole) if is_sequence else [whole]
    return [step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)]
