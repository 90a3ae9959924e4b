"""What a prompt and its options mean is the same from every front."""

import json

import pytest
import tokenizers
import transformers

import kvext
from kvext.cli.main import main
from kvext.scheduling.prompts import ids_of
from tests.checkpoints import (
    BOS,
    NO_EOS,
    assert_close,
    generate,
    new_folder,
    new_generator,
    talker,
)


@pytest.fixture(scope="module")
def folder():
    """A model whose tokenizer adds BOS."""
    folder = talker().edited(new_folder()).folder
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_text_gets_bos_as_its_tokenizer_adds_it(folder, tmp_path):
    model = kvext.Model(folder, "cpu", "float32")
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    ids = oracle("Once").input_ids
    assert ids == [BOS, *kvext.Tokenizer(model).encode("Once")]

    from_text, from_ids, without = model.generate_many(["Once", ids, ids[1:]], 6, logprobs=0)
    assert from_text.tokens == from_ids.tokens
    assert_close(from_text.logprobs, from_ids.logprobs)
    assert from_text.logprobs != pytest.approx(without.logprobs, abs=0.01)

    [scores] = model.score_many([("Once", " upon")])
    continuation = oracle(" upon", add_special_tokens=False).input_ids
    assert_close(scores, new_generator(model, ids).score(continuation))

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "Once"}')
    flags = "--device=cpu", "--dtype=float32", "--temperature=0", "--max-new-tokens=6"
    assert main(["generate", str(folder), f"--input={source}", f"--output={target}", *flags]) == 0
    assert json.loads(target.read_text())["tokens"] == from_text.tokens


def test_a_text_that_spells_bos_gets_no_second_one(folder):
    core = kvext.Model(folder, "cpu").core
    assert ids_of(core, "the prompt", "<s>aa") == ids_of(core, "the prompt", "aa")
    assert len(ids_of(talker().load().core, "the prompt", "aa")) == 2


@pytest.mark.parametrize(
    ("call", "own", "samples"),
    [
        ({"temperature": 1.5}, {}, True),
        ({"top_p": 0.99}, {}, True),
        ({}, {"temperature": 1.5}, True),
        ({"do_sample": False}, {"temperature": 1.5, "do_sample": True}, True),
        ({}, {}, False),
        ({"top_p": 1}, {}, False),
        ({"temperature": 1.5, "do_sample": False}, {}, False),
        ({"do_sample": False}, {"temperature": 1.5}, False),
        ({"temperature": 1.5}, {"do_sample": False}, False),
    ],
)
def test_a_sampling_parameter_samples_unless_do_sample_is_false(call, own, samples):
    model = talker().load()
    prompt = {"prompt": [5], "random_seed": 1, **own}
    [result] = model.generate_many([prompt], 12, **call, **NO_EOS)
    options = call | own | {"random_seed": 1} | NO_EOS
    sampled, greedy = (
        generate(new_generator(model, [5], **options | {"do_sample": each}), 12)[1:]
        for each in (True, False)
    )
    assert sampled != greedy
    assert result.tokens == (sampled if samples else greedy)


def test_a_reply_to_messages_has_its_reasoning_apart(tmp_path):
    folder = talker().edited(new_folder()).folder
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text() + "<think>")
    line = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {3 + ord("m"): 99}}
    [result] = kvext.Model(folder, "cpu").generate_many([line], 3)
    assert (result.reasoning, result.text) == ("mmm", "")

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps(line))
    flags = f"--input={source}", f"--output={target}", "--device=cpu", "--max-new-tokens=3"
    assert main(["generate", str(folder), *flags]) == 0
    assert json.loads(target.read_text())["reasoning_content"] == "mmm"
