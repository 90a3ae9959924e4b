import importlib
import os
import signal
import time

import pytest

from tests.adapters import tiny_adapter
from tests.checkpoints import talker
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
            **OPTIONS,
        )
        .sort("id")
        .take_all()
    )
    expected = talker().load().generate_many([row["question"] for row in rows], **OPTIONS)
    for row, ours, result in zip(rows, found, expected, strict=True):
        own = {"id": row["id"], "question": row["question"], "input_text": "mine", "error": None}
        assert ours == own | result.as_fields()
    assert (bad["error"], bad["tokens"]) == ("the prompt is empty", None)
    assert len(list(tmp_path.glob("actor *"))) == 3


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
