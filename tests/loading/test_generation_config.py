"""The keys of generation_config.json. The oracle is transformers' `generate` on the same folder."""

import copy
import functools
import io
import json
import math
import re

import numpy as np
import pytest
import torch
import transformers

import kvext
from kvext.cli.main import main
from kvext.loading.generation_config import GENERATION_KEYS
from tests.checkpoints import EOS, VOCAB, finish, generate, new_folder, new_generator, talker
from tests.server.serving import ids, served

PROMPT = [5, 6, 7]
N_NEW = 12
# Every id but those of ten letters, and one that the model lacks.
LETTERS = ids("abcdefghij")
SUPPRESSED = [token for token in range(VOCAB + 1) if token not in LETTERS]


def with_keys(**keys):
    checkpoint = talker().edited(new_folder())
    (checkpoint.folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": EOS} | keys)
    )
    return checkpoint


def oracle(config):
    """Return the prompt and transformers' greedy tokens, without a final stop id."""
    reference = copy.copy(talker().reference)
    reference.generation_config = config
    tokens = reference.generate(torch.tensor([PROMPT]), max_new_tokens=N_NEW, use_cache=False)
    return [token for token in tokens[0].tolist() if token != EOS]


def ours(model, **options):
    return finish(new_generator(model, PROMPT, max_length=len(PROMPT) + N_NEW, **options))


@functools.cache
def plain():
    """The tokens that the model generates with no keys."""
    return oracle(transformers.GenerationConfig(eos_token_id=EOS))[len(PROMPT) :]


_ENDS = {"sequence_bias": [[[EOS], 50.0]]}
_LOOPS = {"sequence_bias": [[[9], 8.0]]}
# For each key: its value, from the plain tokens, and other keys that give it something to change.
CASES = {
    "suppress_tokens": (lambda plain: plain[2:6], {}),
    "begin_suppress_tokens": (lambda _: [9], _LOOPS),
    "bad_words_ids": (lambda plain: [plain[1:4], [EOS], [plain[5]], [*PROMPT, 5, 5, 5]], {}),
    "sequence_bias": (lambda plain: [[[plain[0], 9], 20.0], [[9, 8], 3.0], [[8], 2.0]], {}),
    "min_new_tokens": (lambda _: 4, _ENDS | {"min_length": 9}),
    "min_length": (lambda _: 7, _ENDS),
    "repetition_penalty": (lambda _: 4.0, _LOOPS),
    "no_repeat_ngram_size": (lambda _: 2, _LOOPS),
    "num_beams": (lambda _: 3, {}),
}


@pytest.mark.parametrize("key", CASES)
def test_a_key_changes_the_tokens_as_in_transformers(key, each_device):
    value, others = CASES[key]
    checkpoint = with_keys(**{key: value(plain())}, **others)
    expected = oracle(transformers.GenerationConfig.from_pretrained(checkpoint.folder))
    assert expected != oracle(transformers.GenerationConfig(eos_token_id=EOS, **others))
    assert ours(checkpoint.load(each_device)) == expected


def test_a_stop_id_alone_is_no_bad_word():
    assert ours(with_keys(bad_words_ids=[[EOS]], **_ENDS).load()) == PROMPT


def test_without_the_file_the_keys_of_config_json_hold(tmp_path):
    checkpoint = talker().edited(tmp_path, suppress_tokens=plain()[:3], repetition_penalty=1.5)
    assert ours(checkpoint.load()) == PROMPT + plain()
    (tmp_path / "generation_config.json").unlink()
    config = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert ours(checkpoint.load()) == oracle(config) != PROMPT + plain()


def test_sampling_keys_are_the_defaults_of_the_search_options():
    keys = {"do_sample": True, "temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1}
    keys |= {"num_return_sequences": 2, "length_penalty": 2, "early_stopping": False}
    options = kvext.GeneratorParams(with_keys(**keys, max_length=20).load()).get_search_options()
    assert options | keys | {"max_length": 8192} == options


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 1e6, "top_k": 0},
        {"num_beams": 12, "num_return_sequences": 12},
        {"num_beams": 2, "do_sample": True},
        {"logit_bias": {3: 1e30}, "presence_penalty": 1, "repetition_penalty": 2},
        {"speculation": {"ngram_size": 1}},
        {"speculation": "a draft model"},
    ],
    ids=str,
)
def test_a_suppressed_id_is_never_chosen(options, each_device):
    if options.get("speculation") == "a draft model":
        options = {"speculation": {"draft_model": talker().load(each_device)}}
    model = with_keys(suppress_tokens=SUPPRESSED).load(each_device)
    generator = new_generator(model, PROMPT, max_length=9, **options)
    finish(generator)
    for row in range(options.get("num_return_sequences", 1)):
        new = generator.get_sequence(row)[len(PROMPT) :]
        assert len(new) == 6
        assert set(new) <= set(LETTERS)


def test_every_front_suppresses_the_same_ids(tmp_path):
    checkpoint = with_keys(suppress_tokens=SUPPRESSED)
    expected = oracle(transformers.GenerationConfig.from_pretrained(checkpoint.folder))[3:]
    model = checkpoint.load()
    assert next(model.generate_many([PROMPT], N_NEW)).tokens == expected

    engine = kvext.Engine(model)
    request = engine.create_request()
    request.begin_turn(PROMPT)
    assert [engine.run(engine.create_event_buffer(1))[0].token for _ in expected] == expected

    with served(checkpoint.folder) as server:
        answer = server.complete(PROMPT, max_tokens=N_NEW, logit_bias={"3": 100})
    assert ids(answer.choices[0].text) == expected

    # The rules come from the model that loads a state or takes the params, not from their maker.
    other = talker().load()
    new_generator(other, PROMPT).save(tmp_path / "state")
    assert generate(kvext.Generator.load(model, tmp_path / "state"), N_NEW)[3:] == expected
    generator = kvext.Generator(model, kvext.GeneratorParams(other))
    generator.append_tokens(PROMPT)
    assert generate(generator, N_NEW)[3:] == expected


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_the_command_line_suppresses_the_same_ids(command, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\n")))
    folder = with_keys(suppress_tokens=SUPPRESSED).folder
    prompt = ["a"] if command == "generate" else []
    assert main([command, str(folder), *prompt, f"--max-new-tokens={N_NEW}"]) == 0
    assert re.fullmatch(f"[a-j]{{{N_NEW}}}", capsys.readouterr().out.strip())


def test_logits_and_scores_stay_those_of_the_model():
    checkpoint = with_keys(suppress_tokens=SUPPRESSED)
    generator = new_generator(checkpoint.load(), PROMPT)
    scores = generator.score([3, 4])
    np.testing.assert_array_equal(scores, new_generator(talker().load(), PROMPT).score([3, 4]))
    generate(generator, 2)
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize("skips_forced", [False, True])
def test_a_grammar_cannot_choose_a_suppressed_id(skips_forced, each_device):
    model = with_keys(suppress_tokens=ids("xy")).load(each_device)

    def guided(pattern):
        params = kvext.GeneratorParams(model)
        params.set_search_options(logit_bias=dict.fromkeys(ids("xy"), 99))
        params.set_guidance("regex", pattern, skips_forced)
        generator = kvext.Generator(model, params)
        generator.append_tokens(PROMPT)
        return finish(generator)[len(PROMPT) :]

    assert guided("[xyz]{3}") == ids("zzz")
    with pytest.raises(ValueError, match=r"allows only \[123\] here, .* suppresses"):
        guided("ax")


def test_the_start_of_a_reply_follows_appends_and_rewinds():
    generator = new_generator(with_keys(begin_suppress_tokens=[9], **_LOOPS).load(), PROMPT)
    first = generate(generator, 2)
    assert first[-2] != 9 == first[-1]
    generator.append_tokens([5, 6])
    assert generate(generator, 1)[-1] != 9
    generator.rewind_to(len(PROMPT))
    assert generate(generator, 2) == first


REFUSED = {
    "typical_p": 0.5,
    "epsilon_cutoff": 0.01,
    "eta_cutoff": 0.01,
    "top_h": 0.4,
    "encoder_repetition_penalty": 1.2,
    "encoder_no_repeat_ngram_size": 2,
    "exponential_decay_length_penalty": [5, 1.5],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "force_words_ids": [[5]],
    "constraints": [{}],
    "stop_strings": ["a"],
    "token_healing": True,
    "guidance_scale": 2,
    "watermarking_config": {},
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "num_beam_groups": 2,
}


@pytest.mark.parametrize("key", REFUSED)
def test_a_key_that_kvext_lacks_is_refused_until_an_overlay_removes_it(key):
    config = kvext.Config(with_keys(**{key: REFUSED[key]}).folder)
    with pytest.raises(ValueError, match=f"generation_config.json in .*{key} is") as error:
        kvext.Model(config, "cpu")
    config.overlay(str(error.value).partition("Config with ")[2])
    assert ours(kvext.Model(config, "cpu", "float32")) == PROMPT + plain()


def test_a_file_that_spells_out_all_of_transformers_defaults_changes_nothing():
    keys = transformers.GenerationConfig().to_dict() | {"eos_token_id": EOS}
    keys |= transformers.GenerationConfig._get_default_generation_params()
    assert ours(with_keys(**keys).load()) == PROMPT + plain()


def test_no_key_of_transformers_is_overlooked():
    """If transformers gains a key, it must be applied, refused, or listed here as harmless."""
    harmless = """
        max_length max_new_tokens max_time output_attentions output_hidden_states output_scores
        output_logits return_dict_in_generate use_cache cache_implementation cache_config
        max_cache_len compile_config disable_compile continuous_batching_config low_memory
        prefill_chunk_size renormalize_logits remove_invalid_values decoder_start_token_id use_mtp
        is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_early_exit
        assistant_confidence_threshold assistant_lookbehind assistant_ensemble_weight
        target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size speculation_type
        transformers_version _from_model_config
    """
    known = {*harmless.split(), *GENERATION_KEYS, "bos_token_id", "eos_token_id", "pad_token_id"}
    known |= kvext.GeneratorParams(talker().load()).get_search_options().keys()
    assert not transformers.GenerationConfig().to_dict().keys() - known


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"suppress_tokens": ["<s>"]}, "suppress_tokens must be an integer"),
        ({"bad_words_ids": [5, 6]}, "bad_words_ids holds 5 where there must be a list of ids"),
        ({"bad_words_ids": "word"}, "bad_words_ids is 'word'"),
        ({"bad_words_ids": [[VOCAB]]}, "each id of bad_words_ids is 131"),
        ({"sequence_bias": {"(5,)": 1}}, r"must be a list of \[ids, bias\]"),
        ({"sequence_bias": [[[5], math.inf]]}, "each bias of sequence_bias is inf"),
        ({"early_stopping": "never"}, "early_stopping must be True or False"),
    ],
)
def test_a_malformed_value_is_named(keys, message):
    with pytest.raises(ValueError, match=f"generation_config.json in .*{message}"):
        with_keys(**keys).load()


@pytest.mark.parametrize(
    "keys",
    [{"num_beams": 3}, {"num_return_sequences": 2}, {"num_beams": 3, "num_return_sequences": 2}],
    ids=str,
)
def test_a_front_that_gives_one_reply_ignores_the_models_beams(keys, tmp_path, monkeypatch, capsys):
    source = tmp_path / "in.jsonl"
    source.write_text('{"prompt": "Hi"}')

    def replies(checkpoint):
        model = checkpoint.load()
        found = [model.chat("Hi", max_new_tokens=5).tokens]
        found += [result.tokens for result in model.generate_many([PROMPT], 5)]

        engine = kvext.Engine(model)
        request = engine.create_request()
        options = kvext.TurnOptions(request)
        options.set_max_generated_tokens(5)
        request.begin_turn(np.array(PROMPT, np.int32), options)
        buffer = engine.create_event_buffer(8)
        while engine.has_pending_requests():
            found += [event.token for event in engine.run(buffer)]

        target = tmp_path / "out.jsonl"
        batch = ["generate", f"--input={source}", f"--output={target}", "--overwrite"]
        flags = [str(checkpoint.folder), "--device=cpu", "--max-new-tokens=5", "--temperature=0"]
        for command, *more in ["generate", "Hi"], ["chat"], batch:
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n"), "utf-8"))
            assert main([command, flags[0], *more, *flags[1:]]) == 0
            found.append(capsys.readouterr().out)
        return [*found, json.loads(target.read_text())["tokens"]]

    assert replies(with_keys(**keys)) == replies(with_keys())
