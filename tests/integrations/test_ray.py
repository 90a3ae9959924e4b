import importlib
import json
import os
import shutil
import signal
import time

import pyarrow
import pytest
import tokenizers

import kvext
from tests.adapters import tiny_adapter
from tests.checkpoints import BOS, talker
from tests.server.serving import ids, user, with_template
from tests.test_adapters import assert_greedy

pytestmark = pytest.mark.slow

OPTIONS = {"max_new_tokens": 20, "stop": "k", "do_sample": True, "random_seed": 2, "batch_size": 2}


@pytest.fixture
def integration(local_ray):
    """Imported only now, because Ray reads its settings at import."""
    return importlib.import_module("kvext.integrations.ray")


def test_two_actors_give_the_results_of_one_process_though_one_is_killed(
    local_ray, integration, tmp_path, monkeypatch
):
    class Mortal(integration._Actor):
        def __call__(self, table, *arguments):
            (tmp_path / f"actor {os.getpid()}").touch()
            while len(list(tmp_path.glob("actor *"))) < 2:  # so that both get work
                time.sleep(0.01)
            if 50 in table["id"].to_pylist() and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(table, *arguments)

    Mortal.__module__ = "__main__"  # so that it travels by value
    monkeypatch.setattr(integration, "_Actor", Mortal)
    rows = [{"id": n, "question": f"Prompt {n % 40}", "text": "mine"} for n in range(100)]
    dataset = local_ray.data.from_items([*rows, {"id": 100, "question": "", "text": ""}])
    *found, bad = (
        integration.generate_dataset(
            dataset.repartition(2),
            talker().folder,
            "question",
            n_actors=2,
            dtype="float32",
            cache_dir=tmp_path / "kv",
            **OPTIONS,
        )
        .sort("id")
        .take_all()
    )
    expected = talker().load().generate_many([row["question"] for row in rows], **OPTIONS)
    for row, ours, result in zip(rows, found, expected, strict=True):
        own = {"id": row["id"], "question": row["question"], "input_text": "mine", "error": None}
        added = {"tokens": result.tokens, "text": result.text, "stop_reason": result.stop_reason}
        assert ours == own | added
    assert (bad["error"], bad["tokens"]) == ("the prompt is empty", None)
    assert len(list(tmp_path.glob("actor *"))) == 3
    assert list(tmp_path.glob("kv/kvext-cache/pages-*"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dataset": [1]}, TypeError, "dataset must be a ray.data.Dataset"),
        ({}, ValueError, r"prompt_column is 'prompt', but the columns are \['id'\]"),
        ({"top_p": 2}, ValueError, "top_p is 2"),
        ({"num_beams": 2}, ValueError, "num_beams is 2"),
        ({"device": "tpu"}, ValueError, "device is 'tpu'"),
        ({"n_threads": 0}, ValueError, "n_threads is 0"),
    ],
)
def test_bad_arguments_are_refused_before_any_actor_starts(
    local_ray, integration, arguments, error, message
):
    good = {"dataset": local_ray.data.range(1), "model_source": talker().folder}
    with pytest.raises(error, match=message):
        integration.generate_dataset(**good | arguments)


def test_an_empty_dataset_gives_no_rows(local_ray, integration):
    assert integration.generate_dataset(local_ray.data.range(0), talker().folder).take_all() == []


def test_a_column_sets_an_option_for_its_rows(local_ray, integration):
    rows = [
        {"id": 0, "prompt": "a", "max_new_tokens": 2, "guidance": None},
        {"id": 1, "prompt": "a", "max_new_tokens": None, "guidance": ["regex", "[0]{9}"]},
    ]
    dataset = local_ray.data.from_items(rows)
    options = {"max_new_tokens": 3, "guidance": ("regex", "wxyz"), "n_actors": 1}
    found = integration.generate_dataset(dataset, talker().folder, **options).take_all()
    assert {row["id"]: row["text"] for row in found} == {0: "wx", 1: "000"}


def test_a_column_names_its_rows_adapter(local_ray, integration):
    adapter, rows = (
        tiny_adapter("phi3_narrow"),
        [{"prompt": [5], "adapter": a} for a in ("a", None)],
    )
    options = {"max_new_tokens": 6, "min_length": 99, "dtype": "float32", "n_actors": 1}
    dataset = local_ray.data.from_items(rows)
    found = integration.generate_dataset(
        dataset, talker().folder, adapters={"a": adapter.folder}, **options
    )
    tokens = {row["adapter"]: row["tokens"] for row in found.take_all()}
    assert_greedy(adapter, [5], tokens["a"])
    assert_greedy(talker(), [5], tokens[None])
    assert tokens["a"] != tokens[None]


def test_a_row_is_read_as_a_line_of_a_batch_file_is(local_ray, integration, tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}<think>"
    folder = shutil.copytree(with_template(template), tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    processors = tokenizers.processors
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))

    def forcing(key):
        properties = {key: {"const": "Rome"}}
        parameters = {"type": "object", "properties": properties, "required": [key]}
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        return {"messages": [user("Hi")], "tools": tools, "tool_choice": "required"}

    rows = [
        {"prompt": "Once", "max_tokens": 6},
        {"messages": [user("Hi")], "max_tokens": 3},
        forcing("city"),
        forcing("town"),
        {"prompt": "Once", "n": 2},
    ]
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    dataset = local_ray.data.from_arrow(pyarrow.table(columns))
    options = {"dtype": "float32", "n_actors": 1}
    text, chat, *calls, bad = integration.generate_dataset(dataset, folder, **options).take_all()

    model = kvext.Model(folder, "cpu", "float32")
    prompts = [[BOS, *ids("Once")], ids("Once"), {"messages": [user("Hi")], "max_new_tokens": 3}]
    with_bos, without_bos, reply = model.generate_many(prompts, 6)
    assert text["tokens"] == with_bos.tokens != without_bos.tokens
    assert (chat["text"], chat["tool_calls"]) == ("", None)
    assert chat["reasoning_content"] == reply.reasoning != ""
    arguments = [json.loads(row["tool_calls"][0]["function"]["arguments"]) for row in calls]
    assert arguments == [{"city": "Rome"}, {"town": "Rome"}]
    assert "n is 2" in bad["error"]
