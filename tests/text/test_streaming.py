import json
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

import kvext
from kvext.text.stop_strings import StopStrings
from tests import peer
from tests.checkpoints import SMOL_135M, hub_folder, new_generator, tiny

PIECES = [
    "a",
    "b",
    "ab",
    " ",
    "  ",
    "\n",
    "é",
    "日本語",
    "你",
    "🙂",
    "👩‍👩‍👧",
    "\ufffd.",
    "</s>",
    "<|im_end|>",
]
COUNTING = "1, 2, 3, 4, 5,"


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Llama 2's kind: a marked space that is dropped at the start, and bytes for the unknown."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "a", "b", "本", "▁a", "ab"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = models.BPE(vocabulary, [("▁", "a"), ("a", "b")], unk_token="<unk>", byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in tokens[:3]])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    folder = tiny("llama").edited(tmp_path_factory.mktemp("sentencepiece")).folder
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(params=["sentencepiece", pytest.param("byte_level", marks=pytest.mark.hub)])
def tokenizer(request, sentencepiece):
    return kvext.Tokenizer(
        sentencepiece if request.param == "sentencepiece" else hub_folder(SMOL_135M)
    )


@pytest.mark.parametrize("skip", ["true", "false"])
def test_streamed_text_joins_to_the_decode_of_the_whole(tokenizer, skip):
    tokenizer.update_options(skip_special_tokens=skip)
    rng = random.Random(0)
    for _ in range(300):
        ids, stream = tokenizer.encode("".join(rng.choices(PIECES, k=8))), tokenizer.create_stream()
        assert "".join(map(stream.decode, ids)) == tokenizer.decode(ids)


def test_a_stream_recovers_from_invalid_bytes(tokenizer):
    ids = [*tokenizer.encode("a\n🙂")[:-1], *tokenizer.encode(" a b")]
    text = "".join(map(tokenizer.create_stream().decode, ids))
    assert text.removeprefix(" ").startswith("a\n\ufffd")
    assert text.endswith(" a b")


@pytest.mark.hub
def test_bos_is_added_when_onnxruntime_genai_adds_it(sentencepiece):
    config = (peer.exported(SMOL_135M) / "genai_config.json").read_text()
    ours = kvext.Tokenizer(sentencepiece)
    (sentencepiece / "genai_config.json").write_text(config)
    theirs = peer.module().Tokenizer(str(sentencepiece))
    (sentencepiece / "genai_config.json").unlink()
    for _ in range(2):
        assert ours.encode("a ab 日本").tolist() == theirs.encode("a ab 日本").tolist()
        for tokenizer in (ours, theirs):
            tokenizer.update_options(add_special_tokens="true")
    assert ours.encode("a")[0] == 1


def test_stop_strings_cut_at_the_first_match_however_the_text_is_split():
    rng = random.Random(0)
    for _ in range(500):
        stops = ["".join(rng.choices("ab", k=3)), "".join(rng.choices("abc", k=3))]
        pieces = ["".join(rng.choices("abc", k=rng.randrange(4))) for _ in range(6)]
        finder, shown, whole = StopStrings(stops), "", "".join(pieces)
        for index, piece in enumerate(pieces):
            shown += "" if finder.found else finder.add(piece, is_last=index == 5)
        assert shown == whole[: min((whole.find(s) for s in stops if s in whole), default=None)]


@pytest.fixture(scope="module")
def model():
    return kvext.Model(hub_folder(SMOL_135M), device="cpu")


def counting(model, **options):
    return new_generator(model, kvext.Tokenizer(model).encode(COUNTING), **options)


@pytest.mark.hub
def test_stream_stops_at_a_string_that_spans_tokens_and_can_go_on(model):
    generator = counting(model)
    assert "".join(generator.stream(50, stop=["never", "8, 9"])) == " 6, 7, "
    assert (generator.stop_reason(), generator.is_done()) == ("stop", True)
    assert "".join(generator.stream(4, stop="10!")) == ", 10"
    assert (generator.stop_reason(), generator.is_done()) == ("length", False)
    assert kvext.Tokenizer(model).decode(generator.get_sequence(0)) == COUNTING + " 6, 7, 8, 9, 10"
    generator.rewind_to(3)
    assert generator.stop_reason() is None


@pytest.mark.hub
def test_stream_ends_with_the_generator(model):
    generator = counting(model, max_length=17)
    assert list(generator.stream(0)) == []
    assert ("".join(generator.stream()), generator.stop_reason()) == (" 6,", "length")
    assert list(generator.stream()) == []

    generator = counting(model)
    generator.set_logits(np.where(np.arange(49152) == 2, 1, 0))
    assert (list(generator.stream()), generator.stop_reason()) == ([], "eos")

    generator = counting(model)
    for _ in generator.stream():
        generator.set_runtime_option("terminate_session", "1")
    assert (generator.token_count(), generator.stop_reason()) == (15, "cancelled")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_new_tokens": -1}, "max_new_tokens is -1"),
        ({"stop": [""]}, "empty string"),
        ({"stop": 5}, "stop must"),
    ],
)
def test_stream_checks_its_arguments_at_the_call(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        counting(model).stream(**arguments)
