"""Each family's ids, pixels and logits are those of transformers' processor and model."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import kvext
from kvext.loading.safetensors_files import SafetensorsFiles
from kvext.text.image_syntax import SYNTAXES
from kvext.vision.encoder import FAMILIES, Encoder
from tests.checkpoints import NO_EOS, assert_close, generate, mean_kl, new_generator
from tests.vision.models import (
    TAGS,
    VisionModel,
    as_in_generation,
    asking,
    images_of,
    picture,
    with_vision,
)

PICTURES = [picture(50, 30), picture(24, 60, seed=1)]


def check(own, model, text=None, adapter=None):
    text = text or f"<s>a\n{own.tag}\nb{own.tag}c"
    inputs = model.create_multimodal_processor()(text, images=images_of(*PICTURES))
    expected = own.inputs(text, PICTURES)
    assert inputs["input_ids"].as_numpy().tolist() == expected["input_ids"].tolist()
    generator = new_generator(model)
    if adapter:
        generator.set_active_adapter(*adapter)
    generator.set_inputs(inputs)
    assert_close(generator.get_logits()[0, 0], own.logits(text, PICTURES))
    return generator


def test_each_family_with_a_syntax_has_an_encoder_and_a_test():
    assert set(SYNTAXES) == set(FAMILIES) == {*TAGS, "phi3_v"}


@pytest.mark.parametrize("kind", TAGS)
def test_the_processors_inputs_give_transformers_logits(kind, each_device):
    own = with_vision(kind)
    check(own, own.load(each_device))


@pytest.mark.parametrize("kind", ["idefics3", "llava", "gemma3", "gemma4", "qwen3_5"])
def test_a_chat_gives_transformers_tokens(kind):
    own = with_vision(kind)
    messages = asking("a", PICTURES[0], "b", "c", PICTURES[1])
    reply = own.load().chat(messages, max_new_tokens=4, **NO_EOS)
    assert reply.tokens == own.greedy(f"<s>user:a{own.tag}b\nc{own.tag}</s><s>", PICTURES)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_5"])
def test_a_later_turn_adds_an_image(kind):
    own = with_vision(kind)
    model = own.load()
    processor = model.create_multimodal_processor()
    generator = new_generator(model, **NO_EOS)
    generator.set_inputs(processor(f"<s>{own.tag}a", images=images_of(PICTURES[0])))
    length = generator.token_count()
    generate(generator, 2)
    generator.rewind_to(length)
    generator.set_inputs(processor("b"))
    generator.set_inputs(processor(f"c{own.tag}d", images=images_of(PICTURES[1])))
    assert_close(generator.get_logits()[0, 0], own.logits(f"<s>{own.tag}abc{own.tag}d", PICTURES))


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_5"])
def test_the_processors_images_are_scored_forked_and_saved_without_the_encoder(
    kind, tmp_path, monkeypatch
):
    own = with_vision(kind)
    model = own.load()
    generator = check(own, model, text := f"<s>{own.tag}a{own.tag}b")
    monkeypatch.delattr(Encoder, "vectors")
    before, after = own.logits(text, PICTURES), own.logits(f"{text}c", PICTURES)
    token = 3 + ord("c")
    assert_close(generator.score([[token]]), [torch.tensor(before).log_softmax(0)[token]])
    generator.save(tmp_path / "state")
    for other in generator.fork(), kvext.Generator.load(own.load(), tmp_path / "state"):
        other.append_tokens([token])
        assert_close(other.get_logits()[0, 0], after)
        other.rewind_to(generator.token_count())
        assert_close(other.get_logits()[0, 0], before)


def test_gemma3s_pan_and_scan_adds_its_crops(tmp_path):
    own = copy.copy(with_vision("gemma3"))
    own.folder = shutil.copytree(own.folder, tmp_path / "model")
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    path = own.folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    processor = own.processor
    own.processor = lambda **inputs: processor(**inputs, **options)
    assert check(own, own.load()).token_count() > 6 * 16


@pytest.mark.parametrize("kind", ["llava", "gemma3"])
def test_the_tensors_names_in_published_checkpoints_are_read(kind, tmp_path):
    own = copy.copy(with_vision(kind))
    tensors = {}
    for name, tensor in safetensors.torch.load_file(own.folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("vision_model.", "")
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensor
    own.folder = shutil.copytree(own.folder, tmp_path / "model")
    safetensors.torch.save_file(tensors, own.folder / "model.safetensors")
    check(own, own.load())


def check_roughly(own, model):
    """The logits must be far nearer to those for the image than to those for another."""
    generator = new_generator(model)
    processor = model.create_multimodal_processor()
    generator.set_inputs(processor(own.tag, images=images_of(PICTURES[0])))
    right, wrong = (
        mean_kl(own.logits(own.tag, [each]), generator.get_logits()) for each in PICTURES
    )
    assert right < wrong / 20


@pytest.mark.parametrize(("kind", "quantize"), [("qwen3_5_moe", "int8"), ("llava", "int4")])
def test_quantised_weights_take_images(kind, quantize, each_device):
    own = with_vision(kind)
    check_roughly(own, own.load(each_device, dtype="auto", quantize=quantize))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["idefics3", "gemma4", "qwen3_5"])
def test_a_bfloat16_model_on_cuda_encodes_in_bfloat16(kind, cuda, tmp_path):
    own = with_vision(kind)
    path = shutil.copytree(own.folder, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file({name: each.bfloat16() for name, each in tensors.items()}, path)
    model = kvext.Model(path.parent, device=cuda)
    check_roughly(own, model)
    weights = list(model.core.vision._encoder._family.module.parameters())
    assert {(each.device.type, each.dtype) for each in weights} == {("cuda", torch.bfloat16)}


def test_only_the_encoders_tensors_are_read_and_only_at_the_first_image(monkeypatch):
    names = []
    read = SafetensorsFiles.__getitem__
    monkeypatch.setattr(
        SafetensorsFiles, "__getitem__", lambda files, name: names.append(name) or read(files, name)
    )
    model = with_vision("llava").load()
    model.create_multimodal_processor()("a")
    model.chat("a", max_new_tokens=1)
    for_text = set(names)
    assert all(name.startswith("language_model") for name in for_text)
    names.clear()
    random_state = torch.get_rng_state()
    for each in PICTURES:
        model.chat(asking(each), max_new_tokens=1)
    assert len(names) == len(set(names)) > 20
    assert not for_text & set(names)
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.slow
def test_text_alone_imports_neither_transformers_nor_pillow():
    script = (
        "import sys, kvext.cli.main, kvext.server.running; "
        "kvext.Model(sys.argv[1], device='cpu').chat('a', max_new_tokens=1); "
        "assert not {'transformers', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, with_vision("llava").folder], check=True)


def adapted(kind, targets, folder):
    import peft

    own = with_vision(kind)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets)
    base = copy.deepcopy(own.reference)
    if kind == "gemma4_unified":  # The copy's wrapper would still call the original model.
        del base.forward
        base.forward = as_in_generation(base)
    reference = peft.get_peft_model(base, config).eval()
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.1)
    reference.save_pretrained(folder)
    return VisionModel(own.folder, reference, own.processor, own.tag)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("idefics3", "all-linear"),
        ("llava", ["q_proj", "v_proj"]),
        ("llava", ["linear_1"]),  # which is in the projector alone
        ("gemma3", "all-linear"),
        ("gemma4", r".*\.(q_proj|v_proj)\.linear|.*language_model.*\.(q|o)_proj"),
        ("gemma4", None),  # peft's default, which leaves the encoder alone
        ("gemma4_unified", "all-linear"),
        ("qwen3_5", "all-linear"),
    ],
)
def test_an_adapter_applies_to_the_encoder_too(kind, targets, tmp_path):
    own = adapted(kind, targets, tmp_path)
    model = own.load()
    adapters = kvext.Adapters(model)
    adapters.load(tmp_path, "tuned")
    assert model.core.adapter(adapters, "tuned").encoder_parts or targets is None
    check(with_vision(kind), model)
    check(own, model, adapter=(adapters, "tuned"))
    model.release_cache()
    check(with_vision(kind), model)


@pytest.mark.parametrize(
    ("kind", "layer"), [("gemma4", "per_layer_input_gate"), ("qwen3_5_moe", "shared_expert_gate")]
)
def test_all_linear_is_refused_where_the_docs_say(kind, layer, tmp_path):
    own = adapted(kind, "all-linear", tmp_path)
    with pytest.raises(ValueError, match=f"adapts .*{layer}, which kvext cannot adapt"):
        kvext.Adapters(own.load()).load(tmp_path, "tuned")


def test_an_adapter_that_would_change_held_images_is_refused(tmp_path):
    own = adapted("llava", ["q_proj"], tmp_path / "both")
    for_text = adapted("llava", ["gate_proj"], tmp_path / "text")
    model = own.load()
    adapters = kvext.Adapters(model)
    for name in "both", "text":
        adapters.load(tmp_path / name, name)
    text = f"a{own.tag}{own.tag}"
    generator = check(with_vision("llava"), model, text)
    with pytest.raises(ValueError, match="would encode this generator's images differently"):
        generator.set_active_adapter(adapters, "both")
    generator.set_active_adapter(adapters, "text")
    assert_close(generator.get_logits()[0, 0], for_text.logits(text, PICTURES))
    generator.rewind_to(1)
    generator.set_active_adapter(adapters, "both")
    assert_close(generator.get_logits()[0, 0], own.logits("a", []))
    reply = model.chat(asking(PICTURES[0]), max_new_tokens=4, adapter=(adapters, "both"), **NO_EOS)
    assert reply.tokens == own.greedy(f"<s>user:{own.tag}</s><s>", PICTURES[:1])


@pytest.mark.parametrize("target", ["patch_embedding", "position_embedding"])
def test_an_adapter_on_an_encoders_other_layers_is_refused_by_name(target, tmp_path):
    own = adapted("llava", [target], tmp_path)
    with pytest.raises(ValueError, match=f"adapts .*{target}, which kvext cannot adapt"):
        kvext.Adapters(own.load()).load(tmp_path, "tuned")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks its image encoder's tensor .*layers.2"),
        ({"intermediate_size": 8}, r"has shape \[24, 16\], but the config gives \[8, 16\]"),
        ({"num_attention_heads": 5}, "cannot build the image encoder"),
        ({"model_type": "pixtral"}, "model_type is 'pixtral'"),
    ],
)
def test_a_bad_encoder_is_named_and_text_still_works(change, message, tmp_path):
    folder = shutil.copytree(with_vision("llava").folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    model = kvext.Model(folder, device="cpu")
    with pytest.raises(ValueError, match=message):
        model.chat(asking(PICTURES[0]))
    assert len(model.chat("a", max_new_tokens=2, **NO_EOS).tokens) == 2


def test_a_config_cannot_make_transformers_fetch_a_kernel(tmp_path):
    own = copy.copy(with_vision("llava"))
    own.folder = shutil.copytree(own.folder, tmp_path / "model")
    config = json.loads((own.folder / "config.json").read_text())
    for section in config, config["vision_config"]:
        section["attn_implementation"] = section["_attn_implementation"] = "no such attention"
    (own.folder / "config.json").write_text(json.dumps(config))
    check(own, own.load())


def test_the_callers_torch_settings_do_not_change_an_image():
    own = with_vision("gemma4")
    model = own.load()
    generator = new_generator(model)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        processor = model.create_multimodal_processor()
        generator.set_inputs(processor(own.tag, images=images_of(PICTURES[0])))
    assert_close(generator.get_logits()[0, 0], own.logits(own.tag, PICTURES[:1]))
    check(own, model)
