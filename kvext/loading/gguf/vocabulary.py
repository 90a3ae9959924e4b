"""The tokenizer, stop ids and chat templates that a GGUF file holds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from kvext.settings import Settings
from kvext.text.chat import Chat
from kvext.text.codec import Codec, JsonCodec

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_LONGEST_PIECE = 512  # SentencePiece's own limit
# A file has room for one EOS, so these end a reply by their spelling, as they do in llama.cpp.
_ENDS = {"<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"}
# In gpt-oss, <|end|> only closes one message of a reply, such as its reasoning.
_HARMONY_ENDS = {"<|return|>", "<|call|>", "<|endoftext|>"}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _plain_words(digits: str) -> str:
    return (
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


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
    **dict.fromkeys(["smollm", "refact"], _Splitting(None, splits_digits=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "lfm2"],
        _Splitting(_plain_words("{1,3}"), takes_whole_words=True, adds_bos=True),
    ),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Splitting(_plain_words("{1,3}"))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_plain_words(""), composes=True)),
    "gpt-4o": _Splitting(_cased_words("{1,3}", f"{_CONTRACTION}?")),
    "tekken": _Splitting(_cased_words(""), takes_whole_words=True, adds_bos=True),
}


class GgufTexts:
    """Builds the tokenizer and the chat templates from a GGUF file's metadata, when first used."""

    def __init__(self, metadata: Settings) -> None:
        self._metadata = metadata
        self.has_codec = metadata.text(_KEY + "model", "none") not in ("none", "no_vocab")

    def token_ids(self) -> dict[str, Any]:
        """Return the special ids, under the keys that genai_config.json has for them."""
        ends = [index for name in ("eos", "eot", "eom") for index in self._ids(name)]
        spellings = _HARMONY_ENDS if _HARMONY_ENDS.issubset(self._tokens) else _ENDS
        ends += [
            index
            for index, (token, kind) in enumerate(zip(self._tokens, self._kinds, strict=True))
            if token in spellings and kind in (_CONTROL, _USER_DEFINED)
        ]
        return {
            "bos_token_id": self._ids("bos"),
            "eos_token_id": ends,
            "pad_token_id": self._ids("padding"),
        }

    @functools.cached_property
    def codec(self) -> Codec:
        metadata = self._metadata
        if not self.has_codec:
            raise metadata.error("it holds no tokenizer")
        makers = {"gpt2": self._byte_level, "llama": self._sentencepiece}
        make: Callable[[dict[str, int]], tuple[Tokenizer, bool]]
        make = metadata.choice(_KEY + "model", None, makers)
        # Unused tokens at the end only pad the vocabulary to the head's size.
        size = max((i + 1 for i, kind in enumerate(self._kinds) if kind != _UNUSED), default=0)
        vocabulary = {token: index for index, token in enumerate(self._tokens[:size])}
        if not size or len(vocabulary) < size:
            raise metadata.error(f"{_KEY}tokens is empty, or has a token twice")
        tokenizer, adds_bos = make(vocabulary)
        tokenizer.add_tokens(self._added_tokens())
        before = self._ids("bos") if metadata.flag(_KEY + "add_bos_token", adds_bos) else []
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
        return Chat(self.codec, templates, named)

    @functools.cached_property
    def _tokens(self) -> list[str]:
        return self._list("tokens", str, [])

    @functools.cached_property
    def _kinds(self) -> list[int]:
        return self._list("token_type", int, [_NORMAL] * len(self._tokens), len(self._tokens))

    def _list(
        self, name: str, kind: type, default: Any = None, length: int | None = None
    ) -> list[Any]:
        def check(values: Any) -> list[Any]:
            # The items of a file's list are all of one type.
            if not isinstance(values, list) or not all(isinstance(x, kind) for x in values[:1]):
                raise TypeError(f"{_KEY}{name} must be a list of {kind.__name__}")
            if length not in (None, len(values)):
                raise TypeError(f"{_KEY}{name} has {len(values)} entries for {length} tokens")
            return values

        return self._metadata.read(_KEY + name, default, check)

    def _ids(self, name: str) -> list[int]:
        """Return a list of that special id, or an empty one if it is absent or past the end."""
        ids = self._metadata.ids(f"{_KEY}{name}_token_id")[:1]
        # Some files write an id past the vocabulary to mean that there is none.
        return [index for index in ids if index < len(self._tokens) or not self._tokens]

    def _added_tokens(self) -> list[AddedToken]:
        # Phi-3's own tokenizer drops the white space after these, and the file has no field for it.
        strips = (
            self._metadata.text(_KEY + "model") == "llama"
            and "<|assistant|>" in self._tokens
            and (self._metadata.text("general.architecture", "").startswith("phi"))
        )
        return [
            AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self._tokens, self._kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def _byte_level(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        """Return a byte-level BPE tokenizer, and whether it adds BOS by default."""
        splitting = self._metadata.choice(_KEY + "pre", None, _SPLITTINGS)
        merges = [merge.partition(" ")[::2] for merge in self._list("merges", str)]
        for left, right in merges:
            if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
                raise self._metadata.error(
                    f"it merges {left!r:.40} and {right!r:.40}, but lacks a token"
                )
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
        scores = self._list("scores", float, None, len(self._tokens))
        metadata.choice(_KEY + "pre", "default", {"default": None})  # only a check
        if (
            metadata.flag(_KEY + "remove_extra_whitespaces", False)
            or _KEY + "precompiled_charsmap" in metadata
        ):
            raise metadata.error("its tokenizer normalises text, which kvext does not implement")
        pieces = [piece for piece, index in vocabulary.items() if self._kinds[index] == _NORMAL]
        if max(map(len, pieces), default=0) > _LONGEST_PIECE:
            raise metadata.error(f"a token is longer than {_LONGEST_PIECE} characters")
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary
        ]
        unknown = self._tokens[self._kinds.index(_UNKNOWN)] if _UNKNOWN in self._kinds else None
        model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        normalizing: list[Any] = [normalizers.Replace(" ", "▁")]
        decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if metadata.flag(_KEY + "add_space_prefix", True):
            normalizing.insert(0, normalizers.Prepend("▁"))
            decoding.append(decoders.Strip(" ", left=1))
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.Sequence(normalizing)
        tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer, True
