"""Every front takes images, reuses them by their content, and refuses what it cannot take."""

import asyncio
import io
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image, ImageDraw

import kvext
from kvext.cli.conversation import Conversation
from kvext.cli.main import main
from kvext.scheduling.prompts import chat_prompt
from kvext.vision import vision
from kvext.vision.encoder import Encoder
from tests.checkpoints import NO_EOS, assert_close, new_generator, talker
from tests.vision.models import TAGS, asking, data_url, file_of, images_of, picture, with_vision

ONE, OTHER = picture(), picture(seed=1)
ROOT = Path(__file__).parents[2]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHORT = {"max_new_tokens": 4, **NO_EOS}


@pytest.fixture
def own():
    return with_vision("idefics3")


@pytest.fixture
def encoded(monkeypatch):
    """A list that gains an entry for each image that goes through an encoder."""
    calls = []
    vectors = Encoder.vectors
    monkeypatch.setattr(Encoder, "vectors", lambda *all: calls.append(1) or vectors(*all))
    return calls


def prompt_of(model, messages):
    return chat_prompt(model.core, model.core.defaults, messages)[0]


def test_the_python_fronts_agree_with_transformers(own, tmp_path):
    model = own.load()
    ONE.save(path := tmp_path / "one.png")
    expected = [own.greedy("<s>user:<image>What?</s><s>", [each]) for each in (ONE, OTHER)]
    assert expected[0] != expected[1]
    by_url = asking("What?")
    by_url[0]["content"].insert(0, {"type": "image_url", "image_url": {"url": data_url(ONE)}})
    for messages in by_url, *(asking(given, "What?") for given in (ONE, path, file_of(ONE))):
        assert model.chat(messages, **SHORT).tokens == expected[0]
    assert asyncio.run(model.achat(by_url, **SHORT)).tokens == expected[0]
    model.release_cache()
    prompts = [{"messages": asking(each, "What?")} for each in (ONE, OTHER, ONE)]
    results = model.generate_many(prompts, **SHORT)
    assert [result.tokens for result in results] == [*expected, expected[0]]


def test_an_image_sent_again_is_neither_encoded_nor_prefilled_again(own, encoded):
    model = own.load()
    messages = asking(file_of(ONE), "What is this?")
    end = max(start + len(span.vectors) for start, span in prompt_of(model, messages).images)
    model.chat(messages, **SHORT)
    assert model.chat(asking(file_of(ONE), "What is that?"), **SHORT).cached_tokens >= end
    assert len(encoded) == 1
    assert model.chat(asking(file_of(OTHER), "What is this?"), **SHORT).cached_tokens < 16
    assert len(encoded) == 2


def test_the_cache_drops_the_least_recently_used_image(encoded, monkeypatch):
    model = with_vision("llava").load()
    monkeypatch.setattr(vision, "MOST_CACHED_BYTES", 2 * 16 * 48 * 4)
    counts = []
    for seed in 0, 1, 0, 2, 0, 1:
        prompt_of(model, asking(picture(seed=seed)))
        counts.append(len(encoded))
    assert counts == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("kind", ["idefics3", "llava", "gemma3", "gemma4", "qwen3_5"])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_text_that_spells_a_placeholder_stays_text(kind, role):
    model = with_vision(kind).load()
    text = TAGS[kind] + "".join(sorted(model.core.vision.syntax.spellings)) + "<row_1_col_1>"
    spelt = " ".join(str(3 + ord(letter)) for letter in text)
    for first in asking("a"), asking(ONE):
        prompt = prompt_of(model, [*first, {"role": role, "content": text}])
        assert spelt in " ".join(map(str, prompt.tokens))
        assert len(prompt.images) == len(prompt_of(model, first).images)


def test_a_template_for_text_alone_still_gets_the_tags(tmp_path):
    own = with_vision("qwen3_5")
    folder = shutil.copytree(own.folder, tmp_path / "model")
    shutil.copy(talker().folder / "chat_template.jinja", folder)
    messages = asking("a", ONE, "b")
    model = kvext.Model(folder, device="cpu")
    assert prompt_of(model, messages).tokens == prompt_of(own.load(), messages).tokens


@pytest.mark.hub
@pytest.mark.parametrize(
    ("kind", "name"), [("qwen3_5", "Qwen3.5-4B"), ("gemma4", "google-gemma-4-31B-it")]
)
def test_published_templates_place_images_as_in_transformers(kind, name, tmp_path):
    from tests import llama_cpp_source

    own = with_vision(kind)
    folder = shutil.copytree(own.folder, tmp_path / "model")
    source = (llama_cpp_source.root() / "models" / "templates" / f"{name}.jinja").read_text()
    (folder / "chat_template.jinja").write_text(source)
    messages = [*asking(ONE, "a"), {"role": "assistant", "content": "b"}, *asking("c", OTHER, "d")]
    text = own.processor.tokenizer.apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    model = kvext.Model(folder, device="cpu")
    assert prompt_of(model, messages).tokens == own.inputs(text, [ONE, OTHER]).input_ids[0].tolist()

    call = {"id": "1", "function": {"name": "look", "arguments": {}}}
    messages += [{"role": "assistant", "tool_calls": [call]}]
    messages += [asking(ONE)[0] | {"role": "tool", "tool_call_id": "1"}]
    digests = [span.digest for _, span in prompt_of(model, messages).images]
    assert digests[2] == digests[0] != digests[1]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (asking(ONE, b"text"), r"messages.0, content\[1\] is not a JPEG"),
        (asking(*[ONE] * 65), "there are 65 images"),
        ([{"role": "user", "content": [{"type": "image"}]}], "image is missing"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "type is 'input_audio'"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}], "data: URL"),
        ([asking(ONE)[0] | {"role": "system"}], "only a user's or a tool's message"),
    ],
)
def test_a_bad_chat_is_refused_before_any_image_is_encoded(own, messages, message, encoded):
    with pytest.raises(ValueError, match=message):
        own.load().chat(messages)
    assert not encoded


def test_images_that_cannot_fit_are_not_encoded(own, encoded):
    with pytest.raises(ValueError, match="the images have 40 tokens, but max_length is 30"):
        own.load().chat(asking(ONE, OTHER), max_length=30)
    assert len(encoded) == 1


def test_a_model_without_an_encoder_names_the_cause():
    model = talker().load()
    for use in model.create_multimodal_processor, lambda: model.chat(asking(ONE)):
        with pytest.raises(RuntimeError, match=r"no image encoder .* model_type is 'phi3'"):
            use()


@pytest.mark.parametrize(
    "kind", ["a GGUF file", pytest.param("an ONNX export", marks=pytest.mark.hub)]
)
def test_an_export_or_a_gguf_file_names_the_way_out(kind, tmp_path):
    from tests.dropin.exports import exported
    from tests.loading.gguf_files import write_gguf

    checkpoint = (
        write_gguf(tmp_path / "a.gguf", "llama") if "GGUF" in kind else exported("llama_tied")
    )
    with pytest.raises(RuntimeError, match=f"is {kind}, .* load the model's Hugging Face folder"):
        checkpoint.load().create_multimodal_processor()


def test_ids_alone_cannot_hold_an_image(own):
    with pytest.raises(ValueError, match="ids alone cannot hold"):
        kvext.Tokenizer(own.folder).encode_chat(asking(ONE))


def test_bad_inputs_leave_a_generator_as_it_was(own):
    model = own.load()
    processor = model.create_multimodal_processor()
    for prompt, images in ("a", images_of(ONE)), ("<image>", None), ("<image>" * 2, images_of(ONE)):
        with pytest.raises(RuntimeError, match=r"number of images is \d, but .* <image> tags"):
            processor(prompt, images=images)
    with pytest.raises(RuntimeError, match="no audio encoder"):
        processor("a", audios=[1])

    changed = processor("<image>", images=images_of(ONE))
    changed["pixel_values"] = np.zeros(3)
    by_hand = kvext.NamedTensors()
    by_hand["input_ids"] = by_hand["pixel_values"] = [[3 + ord("b")]]
    foreign = own.load().create_multimodal_processor()("<image>", images=images_of(ONE))
    damaged = kvext.Images.open_bytes(file_of(ONE)[:200])
    generator = new_generator(model, [3 + ord("a")], max_length=25)
    for make, message in [
        (lambda: changed, "pixel_values in inputs has been changed"),
        (lambda: by_hand, "must hold only input_ids"),
        (lambda: foreign, "another model"),
        (lambda: processor("<image>", images=damaged), "image 1 is damaged"),
        (lambda: processor("<image>", images=images_of(ONE)), "max_length"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            generator.set_inputs(make())
    del by_hand["pixel_values"]
    generator.set_inputs(by_hand)
    assert_close(generator.get_logits()[0, 0], own.logits("ab", []))
    assert processor.create_stream().decode(generator.get_sequence(0)[1]) == "b"


def run(command, own, *flags):
    usual = ["--device=cpu", "--dtype=float32", "--temperature=0", "--max-new-tokens=4"]
    return main([command, str(own.folder), *usual, *flags])


def test_generate_and_a_batch_file_take_images(own, tmp_path, capsys):
    ONE.save(path := tmp_path / "one.png")
    expected = own.load().chat(asking(ONE, "What?"), max_new_tokens=4)
    assert run("generate", own, "--image", str(path), "What?") == 0
    assert capsys.readouterr().out.strip() == expected.text.strip() != ""
    assert run("generate", own, "--image", str(path), "--raw", "What?") == 1
    assert "--image needs a chat template" in capsys.readouterr().err

    lines = []
    for name in tmp_path / "none.png", path:
        messages = asking("What?")
        messages[0]["content"].insert(0, {"type": "image", "image": str(name)})
        lines.append(json.dumps({"messages": messages}))
    (tmp_path / "in").write_text("\n".join(lines))
    assert run("generate", own, f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}") == 1
    bad, good = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert "cannot read the image" in bad["error"]
    assert good["tokens"] == expected.tokens


def test_the_terminal_chat_tells_images_of_one_size_apart(own, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ONE.save("one.png")
    OTHER.save("other one.png")
    lines = ["/image none.png", "/image one.png", "/undo", "/image one.png", "What?", "/save kept"]
    lines += ["/undo", "/image 'other one.png'", "What?", "/load kept", "And?"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    assert run("chat", own) == 0

    model = own.load()
    first, second = (model.chat(asking(each, "What?"), max_new_tokens=4) for each in (ONE, OTHER))
    third = model.chat([*asking(ONE, "What?"), first.message, *asking("And?")], max_new_tokens=4)
    printed = capsys.readouterr()
    assert first.text != second.text
    assert printed.out == "".join(f"{reply.text}\n" for reply in (first, second, third))
    assert "cannot read the image none.png" in printed.err


def test_a_long_terminal_chat_drops_whole_images():
    own = with_vision("llava")
    conversation = Conversation(own.load(), [], {"max_length": 96})
    pictures = [picture(seed=seed) for seed in range(7)]
    messages = []
    for index, each in enumerate(pictures):
        messages += asking(each, "a" * index)
        prompt = conversation.prompt(messages, 1)
        conversation.print_reply(prompt, conversation.new_reply(prompt, 1))
        conversation._generator.rewind_to(len(prompt.tokens))
        text = conversation._core.codec.decode(prompt.tokens, False).replace(
            "<image>" * 16, "<image>"
        )
        expected = own.logits(text, pictures[index + 1 - len(prompt.images) : index + 1])
        assert_close(conversation._generator.get_logits()[0, 0], expected)
    assert 0 < len(prompt.images) < 4


@pytest.fixture
def in_smolvlms_place(own, monkeypatch):
    """A small model, which a script gets for SmolVLM's name. The real one takes seconds a tile."""
    model = own.load()
    monkeypatch.setattr(kvext, "Model", {SMOLVLM: model}.__getitem__)
    return model


def test_the_scripts_in_the_docs_run(own, in_smolvlms_place, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ONE.save("cat.jpg")
    page = (ROOT / "docs" / "images.md").read_text()
    chat, with_generator = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(chat, names)
    seen = [Image.open("cat.jpg")]
    assert names["reply"].tokens[:2] == own.greedy("<s>user:<image>What is this?</s><s>", seen, 2)
    assert capsys.readouterr().out == names["reply"].text + "\n"
    exec(with_generator, names)
    n_prompt = len(own.inputs(names["prompt"], [ONE]).input_ids[0])
    tokens = names["generator"].get_sequence(0)[n_prompt:].tolist()
    assert tokens[:2] == own.greedy(names["prompt"], seen, 2)
    assert capsys.readouterr().out.strip()


def test_the_examples_second_question_reuses_the_image(in_smolvlms_place, encoded, capsys):
    runpy.run_path(str(ROOT / "examples" / "ask_about_an_image.py"))
    first, second = map(int, re.findall(r"\((\d+) tokens were cached", capsys.readouterr().out))
    assert (first, len(encoded)) == (0, 1)
    assert second >= 16


@pytest.mark.hub
@pytest.mark.slow
def test_real_smolvlm_answers_as_transformers_does(tmp_path):
    from huggingface_hub import hf_hub_download

    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    for file in *files, "generation_config.json", "chat_template.json", "processor_config.json":
        (tmp_path / file).symlink_to(hf_hub_download(SMOLVLM, file))
    settings = Path(hf_hub_download(SMOLVLM, "preprocessor_config.json"))
    image = Image.new("RGB", (600, 400), "white")
    ImageDraw.Draw(image).ellipse((150, 50, 450, 350), fill="red")
    messages = asking(file_of(image), "What colour is the circle?")

    def prepared(**changes):
        (tmp_path / settings.name).write_text(
            json.dumps(json.loads(settings.read_text()) | changes)
        )
        theirs = transformers.AutoProcessor.from_pretrained(tmp_path)
        text = theirs.apply_chat_template(messages, add_generation_prompt=True)
        expected = theirs(text=text, images=[image], return_tensors="pt")
        model = kvext.Model(tmp_path, device="cpu", dtype="float32")
        inputs = model.create_multimodal_processor()(text, images=images_of(image))
        assert inputs["input_ids"].as_numpy().tolist() == expected.input_ids.tolist()
        assert np.array_equal(inputs["pixel_values"], expected.pixel_values[0])
        return model, inputs, expected

    assert prepared()[1]["pixel_values"].shape() == [13, 3, 512, 512]
    model, inputs, expected = prepared(do_image_splitting=False)  # Each tile takes seconds.
    assert prompt_of(model, messages).tokens == expected.input_ids[0].tolist()
    assert "red" in model.chat(messages, max_new_tokens=6).text.lower()
    generator = new_generator(model)
    generator.set_inputs(inputs)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype="float32")
    logits = reference.requires_grad_(False)(**expected, logits_to_keep=1).logits
    assert_close(generator.get_logits(), logits.numpy())
