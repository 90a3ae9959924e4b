"""The files beside a model's weights."""

import json
import shutil

import numpy as np
import pytest
import transformers

import kvext
from tests.adapters import tiny_adapter
from tests.checkpoints import assert_close, finish, generate, new_generator, talker, tiny

MESSAGES = [{"role": "user", "content": "a"}]


@pytest.mark.parametrize("form", ["in tokenizer.json", "in the config", "as an object"])
def test_an_eos_that_only_the_tokenizer_names_ends_a_reply(form, tmp_path):
    checkpoint = talker().edited(tmp_path)
    *prompt, end = generate(new_generator(checkpoint.load(), [5, 6]), 1)
    token = {"content": chr(end - 3), "special": True}
    settings = {"eos_token": token if form == "as an object" else token["content"]}
    if form == "in tokenizer.json":
        definition = json.loads((tmp_path / "tokenizer.json").read_bytes())
        definition["added_tokens"].append(definition["added_tokens"][0] | token | {"id": end})
        (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    else:
        settings["added_tokens_decoder"] = {end: token}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert finish(new_generator(model := checkpoint.load(), prompt, max_length=9)) == prompt
    assert kvext.Tokenizer(model).eos_token_ids.tolist() == [2, end]
    config = kvext.Config(tmp_path)
    config.overlay('{"model": {"eos_token_id": 2}}')
    assert kvext.Tokenizer(config).eos_token_ids.tolist() == [2]


def test_the_template_for_tools_is_found_where_transformers_saves_it(tmp_path):
    source = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(talker().folder / "tokenizer.json")
    )
    source.chat_template = {"default": "plain", "tool_use": "{{ tools[0].name }}"}
    source.save_pretrained(talker().edited(tmp_path).folder)
    tokenizer = kvext.Tokenizer(tmp_path)
    assert tokenizer.apply_chat_template(MESSAGES, tools=[{"name": "f"}]) == "f"
    assert tokenizer.apply_chat_template(MESSAGES) == "plain"


def test_a_folder_that_is_replaced_after_loading_keeps_its_own_text(tmp_path):
    model, expected = talker().edited(tmp_path).load(), kvext.Tokenizer(talker().folder)
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        (tmp_path / name).write_text("another model's")
    tokenizer = kvext.Tokenizer(model)
    assert tokenizer.apply_chat_template(MESSAGES) == expected.apply_chat_template(MESSAGES)
    assert tokenizer.encode("abc").tolist() == expected.encode("abc").tolist()
    damaged = kvext.Model(tmp_path)  # it still runs on ids
    with pytest.raises(ValueError, match=r"tokenizer\.json in .* is damaged"):
        kvext.Tokenizer(damaged)


def test_an_adapter_beside_the_weights_applies_on_every_path(tmp_path):
    base, adapted = tiny("llama").edited(tmp_path / "model"), tiny_adapter("llama")
    shutil.copytree(adapted.folder, base.folder, dirs_exist_ok=True)
    model, prompt = base.load(), [5, 6, 7]
    generator = new_generator(model, prompt)
    adapted.assert_exact(generator)
    generator.save(tmp_path / "state")
    adapted.assert_exact(kvext.Generator.load(model, tmp_path / "state"))
    expected = generate(generator, 4)[3:]
    assert expected != generate(new_generator(tiny("llama").load(), prompt), 4)[3:]
    assert list(next(model.generate_many([prompt], 4)).tokens) == expected

    logits = adapted.logits(prompt)
    assert_close(next(model.score_many([(prompt, [9])])), logits[9] - np.logaddexp.reduce(logits))
    engine = kvext.Engine(model)
    for has_options in False, True:
        request = engine.create_request()
        request.begin_turn(prompt, kvext.TurnOptions(request) if has_options else None)
        assert [engine.run(engine.create_event_buffer(1))[0].token for _ in range(4)] == expected
        request.close()
    generator.set_active_adapter(None, None)
    base.assert_exact(generator)
