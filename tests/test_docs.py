"""The code in the docs and examples runs, and says what they say it does."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.checkpoints import TOLERANCE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}

pytestmark = pytest.mark.hub


def test_every_link_leads_somewhere():
    links = [(p, link) for p in PAGES for link in re.findall(r"]\(([^):\s]+)\)", p.read_text())]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page, link)
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], link


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"]\((docs/[\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(name, marks=pytest.mark.slow) if "import ray" in code else name
        for name, code in BLOCKS.items()
    ],
)
def test_each_script_prints_what_its_comments_say(block, capsys, request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    # One script puts kvext in onnxruntime-genai's place. This undoes that after the test.
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", None)
    if "import ray" in BLOCKS[block]:
        request.getfixturevalue("local_ray")
    exec(BLOCKS[block], {})
    printed, promised = capsys.readouterr().out, re.findall(r"print\(.*  # (.*)", BLOCKS[block])
    assert promised
    assert all(text in printed for text in promised), printed


def test_the_demo_answers_twice(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo.py"])
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    printed = capsys.readouterr().out
    steps = re.findall(r"^(append|generate|rewind)", printed, re.MULTILINE)
    assert steps == ["append", "append", "generate", "rewind", "append", "generate"]
    assert "scattering" in printed


@pytest.mark.slow
def test_the_cuda_demo_replays_each_step_and_agrees_at_both_precisions(cuda, capsys):
    runpy.run_path(str(ROOT / "examples" / "demo_cuda.py"))  # It exits if a check fails.
    printed = capsys.readouterr().out
    each = r"32 prompts.* (\d+) of \{} decode steps were replayed.*Paris.*rewind.*Italy"
    whole = rf"device +CUDA.*transformers.*{each.format(1)}.*int4.*{each.format(2)}"
    assert re.search(whole, printed, re.DOTALL)


def test_the_rope_example_crosses_both_ways_exactly(capsys):
    runpy.run_path(str(ROOT / "examples" / "rope_switch.py"))
    lines = re.findall(r"(short|long) +error (\S+)", capsys.readouterr().out)
    assert [regime for regime, _ in lines] == ["short", "short", "long", "long", "short", "long"]
    assert all(float(error) < TOLERANCE for _, error in lines)


@pytest.mark.parametrize(
    ("name", "promised"),
    [
        ("best_of_n", "40 tokens computed for 8 prompts of 40"),
        ("evict_by_attention", "attention diverges less: True"),
        ("score_choices", "answer: honey and wax."),
        ("speculate", "equal text: True"),
        ("ternary_model", "equal tokens: True"),
        ("tree_search", "one pass over the path agrees: True"),
        ("verify_draft", "accepted 4 of 6; equal tokens: True"),
    ],
)
def test_the_examples_check_themselves(name, promised, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert promised in capsys.readouterr().out


def test_the_documents_example_computes_a_document_only_once(capsys, monkeypatch, tmp_path):
    text = "The lighthouse keeper is called Ada. " * 10 + "Voil\xe0."
    (tmp_path / "ada.txt").write_bytes(text.encode("latin-1"))  # It need not be UTF-8.
    for question in "Who keeps the lighthouse?", "What does Ada keep?":
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path), question, f"--cache-dir={tmp_path}"])
        runpy.run_path(str(ROOT / "examples" / "ask_about_documents.py"))["model"].flush_cache()
    first, second = map(int, re.findall(r"(\d+) tokens cached", capsys.readouterr().out))
    assert (first, second >= 96) == (0, True)


def test_the_documents_example_says_so_if_there_is_no_document(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "missing"), "Why?"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples" / "ask_about_documents.py"))
    assert "there is no .md or .txt file in" in capsys.readouterr().err
