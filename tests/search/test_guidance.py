import json
import re
import sys

import pytest

import kvext
from tests.checkpoints import SMOL_135M, finish, generate, hub_folder, talker

pytestmark = pytest.mark.hub

PATTERN = r"The secret number of the day is [0-9]{4}\."


@pytest.fixture(scope="module")
def model():
    return kvext.Model(hub_folder(SMOL_135M), device="cpu")


@pytest.fixture(scope="module")
def tokenizer(model):
    return kvext.Tokenizer(model)


def guided(model, *guidance, **options):
    params = kvext.GeneratorParams(model)
    params.set_search_options(max_length=80, **options)
    params.set_guidance(*guidance)
    generator = kvext.Generator(model, params)
    generator.append_tokens([[5000, 42]] * options.get("batch_size", 1))
    return generator


@pytest.mark.parametrize("forced", [False, True])
def test_every_forced_token_is_reported(model, tokenizer, forced):
    generator, reported = guided(model, "regex", PATTERN, forced), []
    while not generator.is_done():
        generator.generate_next_token()
        reported += generator.get_next_tokens().tolist()
    assert reported == [*generator.get_sequence(0)[2:], 2]
    assert re.fullmatch(PATTERN, tokenizer.decode(reported))
    assert finish(guided(model, "regex", PATTERN, not forced))[2:] == reported[:-1]


def test_guidance_follows_a_rewind_to_any_point_of_any_turn(model, tokenizer):
    generator = guided(model, "regex", PATTERN, True, do_sample=True, random_seed=0)
    first = len(finish(generator))
    generator.append_tokens(tokenizer.encode(" Again: "))
    second = generator.token_count()
    for length, start in [
        (len(finish(generator)) - 3, second),
        (second, second),
        (first - 2, 2),
        (4, 2),
        (2, 2),
    ]:
        generator.rewind_to(length)
        assert re.fullmatch(PATTERN, tokenizer.decode(finish(generator)[start:]))


def test_a_stream_that_pauses_inside_a_character_resumes_cleanly(model):
    generator = guided(model, "regex", "🦩🦩")
    pieces = []
    while not generator.is_done():
        pieces.append("".join(generator.stream(1)))
    assert ("".join(pieces), pieces[0]) == ("🦩🦩", "")


def test_an_append_mid_grammar_is_invisible_to_it(model, tokenizer):
    generator = guided(model, "regex", "[0-9]{4}")
    generate(generator, 2)
    generator.append_tokens(tokenizer.encode("-"))
    assert re.fullmatch("[0-9]{2}-[0-9]{2}", tokenizer.decode(finish(generator)[2:]))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "do_sample": True, "random_seed": 1},
        {"num_beams": 3, "num_return_sequences": 3},
        {"batch_size": 3, "min_length": 70, "no_repeat_ngram_size": 1},
    ],
    ids=["sampled_rows", "beams", "options_that_forbid_the_only_token"],
)
def test_every_row_follows_the_grammar(model, tokenizer, options):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 3, "maxItems": 3}
    schema["x-guidance"] = {"whitespace_flexible": False}
    generator = guided(model, "json_schema", json.dumps(schema), **options)
    finish(generator)
    for index in range(3):
        items = json.loads(tokenizer.decode(generator.get_sequence(index)[2:]))
        assert len(items) == 3
        assert set(items) <= {"a", "b"}


@pytest.mark.parametrize(
    ("guidance", "message"),
    [
        (("regex", "("), "the regex is not valid"),
        (("json_schema", "{"), "the json_schema is not valid"),
        (("lark_grammar", "begin: x"), "the lark_grammar is not valid"),
        (("gbnf", "x"), "type is 'gbnf'"),
        (("regex", ""), "both type and data"),
    ],
)
def test_bad_guidance_is_named(model, guidance, message):
    with pytest.raises(ValueError, match=message):
        guided(model, *guidance)


def test_without_llguidance_the_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[guidance\]"'):
        guided(model, "regex", "a")


def test_a_fork_and_a_loaded_state_each_follow_the_grammar(model, tokenizer, tmp_path):
    parent = guided(model, "regex", PATTERN, do_sample=True, random_seed=0)
    generate(parent, 4)
    parent.save(tmp_path / "state")
    family = parent.fork(), parent, kvext.Generator.load(model, tmp_path / "state")
    texts = [tokenizer.decode(finish(generator)[2:]) for generator in family]
    assert all(re.fullmatch(PATTERN, text) for text in texts)
    assert texts[0] != texts[1] == texts[2]


@pytest.mark.parametrize("end", [1, 2])
def test_any_stop_id_ends_a_grammar_but_only_once_it_is_satisfied(end):
    config = kvext.Config(talker().folder)
    config.overlay('{"model": {"eos_token_id": [2, 1]}}')
    many = kvext.Model(config, "cpu").generate_many
    [result] = many(["a"], guidance=("regex", "x{3,}"), logit_bias={end: 100, 3 - end: -100})
    assert (result.text, result.stop_reason) == ("xxx", "eos")
