"""The tokenizer, stop ids and chat templates that a GGUF file holds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from kvext.loading.gguf.stops import stop_ids
from kvext.settings import LARGEST_SIZE, Settings
from kvext.text.chat import Chat
from kvext.text.codec import Codec, JsonCodec

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_LARGEST_ID = 2**32 - 1
_LONGEST_PIECE = 512  # SentencePiece's own limit
# Gemma 4's own tokenizer has these as special tokens. The converter makes them ordinary ones, so
# that llama.cpp's parser sees them, but then a user's text could forge a call or its result.
_GEMMA4_SPECIAL = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
_NORMALISERS = (
    "remove_extra_whitespaces",
    "precompiled_charsmap",
    "normalizer.lowercase",
    "normalizer.strip_accents",
)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # for a file that leaves them out
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _plain_words(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{digits}|{others}|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text before merging. The file has only a name for it."""

    pattern: str | None  # None means GPT-2's
    splits_digits: bool = False
    composes: bool = False  # whether it first normalises the text to NFC
    takes_whole_words: bool = False  # without merging, if the vocabulary has them
    adds_bos: bool = False  # applies if the file does not say


_SPLITTINGS = {
    "gpt-2": _Splitting(None),
    **dict.fromkeys(["smollm", "refact", "starcoder"], _Splitting(None, splits_digits=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "lfm2"],
        _Splitting(_plain_words("{1,3}"), takes_whole_words=True, adds_bos=True),
    ),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Splitting(_plain_words("{1,3}"))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_plain_words(""), composes=True)),
    "qwen35": _Splitting(_plain_words("", r"\p{L}\p{M}"), composes=True),
    "gpt-4o": _Splitting(_cased_words("{1,3}", f"{_CONTRACTION}?")),
    "tekken": _Splitting(_cased_words(""), takes_whole_words=True, adds_bos=True),
}


class GgufTexts:
    """Builds the tokenizer and the chat templates from a GGUF file's metadata, when first used."""

    def __init__(self, metadata: Settings) -> None:
        self._metadata = metadata
        self._model = metadata.text(_KEY + "model", "none")
        self.has_codec = self._model not in ("none", "no_vocab")

    def token_ids(self) -> dict[str, Any]:
        """Return the special ids, under the keys that genai_config.json has for them."""
        return {
            "bos_token_id": self._ids("bos"),
            "eos_token_id": self._stop_ids,
            "pad_token_id": self._ids("padding"),
        }

    @functools.cached_property
    def codec(self) -> Codec:
        metadata = self._metadata
        if not self.has_codec:
            raise metadata.error("it holds no tokenizer")
        makers = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        make: Callable[[dict[str, int]], tuple[Tokenizer, bool]]
        make = metadata.choice(_KEY + "model", None, makers)
        for key in _NORMALISERS:
            if metadata.values.get(_KEY + key):
                raise metadata.error(f"{_KEY}{key} is set, but kvext does not implement it")
        # Unused tokens at the end only pad the vocabulary to the head's size.
        size = max((i + 1 for i, kind in enumerate(self._kinds) if kind != _UNUSED), default=0)
        vocabulary = {token: index for index, token in enumerate(self._tokens[:size])}
        if not size or len(vocabulary) < size:
            raise metadata.error(f"{_KEY}tokens is empty, or has a token twice")
        tokenizer, adds_bos = make(vocabulary)
        tokenizer.add_tokens(self._added_tokens())
        # The first files of Gemma 4 wrongly say that it takes no BOS.
        adds_bos = metadata.flag(_KEY + "add_bos_token", adds_bos) or self._model == "gemma4"
        before = self._ids("bos") if adds_bos else []
        after = self._ids("eos") if metadata.flag(_KEY + "add_eos_token", False) else []
        specials = [("bos", index) for index in before] + [("eos", index) for index in after]
        template = ["bos"] * len(before) + ["$A"] + ["eos"] * len(after)
        tokenizer.post_processor = TemplateProcessing(template, special_tokens=specials)
        return JsonCodec(tokenizer)

    @functools.cached_property
    def chat(self) -> Chat:
        metadata = self._metadata
        keys = {"default": _TEMPLATE, "tool_use": f"{_TEMPLATE}.tool_use"}
        templates = {use: metadata.text(key) for use, key in keys.items() if key in metadata}
        named = {
            key: self._tokens[index] for key, name in _NAMED.items() for index in self._ids(name)
        }
        bos = self._ids("bos")
        adds_bos = bool(bos) and self.codec.encode("", add_special=True)[:1] == bos
        return Chat(self.codec, templates, named, named["bos_token"] if adds_bos else "")

    @functools.cached_property
    def _stop_ids(self) -> list[int]:
        return stop_ids(self._tokens, self._ids)

    @functools.cached_property
    def _tokens(self) -> list[str]:
        return self._list("tokens", str, [])

    @functools.cached_property
    def _kinds(self) -> list[int]:
        return self._list("token_type", int, [_NORMAL] * len(self._tokens), len(self._tokens))

    def _list(
        self,
        name: str,
        kind: type | tuple[type, ...],
        default: Any = None,
        length: int | None = None,
    ) -> list[Any]:
        def check(values: Any) -> list[Any]:
            # The items of a file's list are all of one type.
            if not isinstance(values, list) or not all(isinstance(x, kind) for x in values[:1]):
                raise TypeError(
                    f"{_KEY}{name} must be a list of {'strings' if kind is str else 'numbers'}"
                )
            if length not in (None, len(values)):
                raise TypeError(f"{_KEY}{name} has {len(values)} entries for {length} tokens")
            return values

        return self._metadata.read(_KEY + name, default, check)

    def _ids(self, name: str) -> list[int]:
        """Return a list of that special id, or an empty one if it is absent or past the end."""
        key = f"{_KEY}{name}_token_id"
        default = _SENTENCEPIECE_IDS.get(name, -1) if self._model == "llama" else -1
        index = self._metadata.size(key, default, low=-1, high=_LARGEST_ID)
        # Some files write -1 or an id past the vocabulary to mean that there is none.
        return [index] if 0 <= index < (len(self._tokens) or LARGEST_SIZE) else []

    def _added_tokens(self) -> list[AddedToken]:
        # Phi-3's own tokenizer drops the white space after these, and the file has no field for it.
        strips = (
            self._model == "llama"
            and "<|assistant|>" in self._tokens
            and (self._metadata.text("general.architecture", "").startswith("phi"))
        )
        # A token that starts a text or ends a reply is special, whatever type the file gives it.
        # The exception is </s>, which many vocabularies have as HTML's tag.
        special = {self._tokens[index] for index in self._stop_ids} - {"</s>"}
        special |= {self._tokens[index] for index in self._ids("bos") + self._ids("eos")}
        if self._model == "gemma4":
            special |= _GEMMA4_SPECIAL
        return [
            AddedToken(
                token,
                special=kind != _USER_DEFINED or token in special,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self._tokens, self._kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or (token in special and kind != _UNUSED)
        ]

    def _merges(self, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
        merges = [merge.partition(" ")[::2] for merge in self._list("merges", str)]
        for left, right in merges:
            if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
                raise self._metadata.error(
                    f"it merges {left!r:.40} and {right!r:.40}, but lacks a token"
                )
        return merges

    def _byte_level(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        """Return a byte-level BPE tokenizer, and whether it adds BOS by default."""
        splitting = self._metadata.choice(_KEY + "pre", None, _SPLITTINGS)
        merges = self._merges(vocabulary)
        tokenizer = Tokenizer(
            models.BPE(vocabulary, merges, ignore_merges=splitting.takes_whole_words)
        )
        steps: list[Any] = []
        if splitting.splits_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if splitting.pattern:
            steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
        steps.append(
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern)
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer, splitting.adds_bos

    def _sentencepiece(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        """Return a BPE tokenizer that acts as SentencePiece, and whether it adds BOS by default.

        SentencePiece joins the neighbours that make the piece with the best score, so each way of
        cutting a piece in two becomes a merge.
        """
        metadata = self._metadata
        scores = self._list("scores", (float, int), None, len(self._tokens))
        metadata.choice(_KEY + "pre", "default", {"default": None})  # only a check
        pieces = [piece for piece, index in vocabulary.items() if self._kinds[index] == _NORMAL]
        if max(map(len, pieces), default=0) > _LONGEST_PIECE:
            raise metadata.error(f"a token is longer than {_LONGEST_PIECE} characters")
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary
        ]
        return self._with_spaces_as_marks(vocabulary, merges, adds_space=True), True

    def _gemma4(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        """Return a tokenizer like SentencePiece's, but with the file's own merges. It adds BOS."""
        merges = self._merges(vocabulary)
        return self._with_spaces_as_marks(vocabulary, merges, adds_space=False), True

    def _with_spaces_as_marks(
        self, vocabulary: dict[str, int], merges: list[tuple[str, str]], adds_space: bool
    ) -> Tokenizer:
        """Return a BPE tokenizer over characters, which spells a space as SentencePiece does.

        `adds_space` says whether a space goes before a text, if the file does not say.
        """
        unknown = self._tokens[self._kinds.index(_UNKNOWN)] if _UNKNOWN in self._kinds else None
        model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        normalizing: list[Any] = [normalizers.Replace(" ", "▁")]
        decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._metadata.flag(_KEY + "add_space_prefix", adds_space):
            normalizing.insert(0, normalizers.Prepend("▁"))
            decoding.append(decoders.Strip(" ", left=1))
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.Sequence(normalizing)
        tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer
