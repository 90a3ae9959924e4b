"""Phi-3-vision, against onnxruntime-genai's processor, transformers' CLIP and a float64 pass."""

import functools
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

import kvext
from kvext.scheduling.prompts import chat_prompt
from kvext.settings import Settings
from kvext.vision.encoder import Encoder
from kvext.vision.phi import Phi3Vision
from tests import peer
from tests.checkpoints import (
    BOS,
    NO_EOS,
    assert_close,
    generate,
    new_folder,
    new_generator,
    randomise,
    tiny,
)
from tests.server.serving import ids
from tests.vision.models import asking, file_of, images_of, picture, write_vocabulary

WIDTH = 8
PREFIX = "model.vision_embed_tokens."
LAYER = {"embedding_cls": "image", "hd_transform_order": "sub_glb", "projection_cls": "mlp"}
LAYER |= {"use_hd_transform": True, "with_learnable_separator": True}
# As Microsoft's, this template takes only strings.
TEMPLATE = "{% for m in messages %}{{ m.role + ':' + m.content }}</s>{% endfor %}>"


@functools.cache
def parts():
    """Return CLIP, with all its layers, and the weights that follow it."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 1}
    config = transformers.CLIPVisionConfig(
        image_size=336, patch_size=14, num_hidden_layers=24, **sizes
    )
    clip = transformers.CLIPVisionModel(config).eval()
    randomise(clip)
    shapes = {"sub_GN": (1, 1, 1, 4 * WIDTH), "glb_GN": (1, 1, 4 * WIDTH)}
    shapes |= {"img_projection.0.weight": (48, 4 * WIDTH), "img_projection.0.bias": (48,)}
    shapes |= {"img_projection.2.weight": (48, 48), "img_projection.2.bias": (48,)}
    random = torch.Generator().manual_seed(0)
    return clip, {name: torch.randn(shape, generator=random) / 10 for name, shape in shapes.items()}


@functools.cache
def phi(n_crops):
    checkpoint = tiny("phi3_narrow").edited(
        new_folder(),
        model_type="phi3_v",
        architectures=["Phi3VForCausalLM"],
        embd_layer=LAYER,
        img_processor={"name": "clip_vision_model", "image_dim_out": WIDTH, "num_img_tokens": 144},
    )
    clip, rest = parts()
    tensors = safetensors.torch.load_file(tiny("phi3_narrow").folder / "model.safetensors")
    tensors |= {PREFIX + name: tensor for name, tensor in rest.items()}
    for name, tensor in clip.state_dict().items():
        tensors[f"{PREFIX}img_processor.vision_model.{name.removeprefix('vision_model.')}"] = tensor
    folder = checkpoint.folder
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text(json.dumps({"num_crops": n_crops}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_vocabulary(folder, [], adds_bos=True)
    return checkpoint


@torch.no_grad()
def expected_vectors(crops, height, width):
    """Build the image's vectors one at a time, in float64."""
    clip, rest = parts()
    rest = {name: tensor.double() for name, tensor in rest.items()}
    n_rows, n_columns = height // 336, width // 336
    crops = torch.tensor(crops[: 1 + n_rows * n_columns])
    features = clip(crops, output_hidden_states=True).hidden_states[-2][:, 1:].double().numpy()

    def view(first_crop, n_rows, n_columns):
        for y in range(12 * n_rows):
            for x in range(12 * n_columns):
                patches = features[first_crop + y // 12 * n_columns + x // 12]
                corner = y % 12 * 2 * 24 + x % 12 * 2
                yield patches[[corner, corner + 1, corner + 24, corner + 25]].ravel()
            yield rest["sub_GN"].numpy().ravel()

    rows = [*view(1, n_rows, n_columns), rest["glb_GN"].numpy().ravel(), *view(0, 1, 1)]
    hidden = torch.tensor(np.array(rows)) @ rest["img_projection.0.weight"].T
    hidden = torch.nn.functional.gelu(hidden + rest["img_projection.0.bias"])
    return (hidden @ rest["img_projection.2.weight"].T + rest["img_projection.2.bias"]).float()


@torch.no_grad()
def expected_logits(tokens, vectors):
    reference = tiny("phi3_narrow").reference
    tokens = torch.tensor(tokens)
    embeddings = reference.get_input_embeddings()(tokens.clamp(min=0))
    for number, own in enumerate(vectors, 1):
        if -number in tokens:
            embeddings[tokens == -number] = own[: (tokens == -number).sum()]
    return reference(inputs_embeds=embeddings[None], use_cache=False).logits[0, -1].numpy()


@pytest.fixture(scope="module")
def peers_processor(tmp_path_factory):
    """onnxruntime-genai's processor, from a model whose graphs do nothing."""
    from onnx import TensorProto, helper, save

    folder = tmp_path_factory.mktemp("phi3v")
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n"])
        for name in ("pixel_values", "image_features")
    )
    graph = helper.make_graph([helper.make_node("Identity", [x.name], [y.name])], "none", [x], [y])
    opsets = [helper.make_opsetid("", 14)]
    save(helper.make_model(graph, ir_version=8, opset_imports=opsets), folder / "none.onnx")
    file = {"filename": "none.onnx"}
    sizes = ("head_size", "hidden_size", "num_attention_heads", "num_key_value_heads")
    decoder = file | dict.fromkeys([*sizes, "num_hidden_layers"], 1)
    model = {"type": "phi3v", "context_length": 8192, "vocab_size": 131, "eos_token_id": 2}
    model |= {"decoder": decoder, "embedding": file, "vision": file}
    tiling = {"num_crops": 16, "num_img_tokens": 144}
    steps = [
        {"operation": {"name": "a", "type": "DecodeImage", "attrs": {"color_space": "RGB"}}},
        {"operation": {"name": "b", "type": "Phi3ImageTransform", "attrs": tiling}},
    ]
    write_vocabulary(folder, [], adds_bos=True)
    tokenizer = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "bos_token": "<s>"}
    for name, content in {
        "genai_config.json": {"model": model},
        "processor_config.json": {"processor": {"name": "phi", "transforms": steps}},
        "tokenizer_config.json": tokenizer | {"eos_token": "</s>", "unk_token": "?"},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return peer.module().Model(str(folder)).create_multimodal_processor()


@pytest.mark.parametrize(
    "sizes", [[(500, 300), (90, 700)], [(336, 336), (2000, 1333)], [(901, 20), (7, 9)]]
)
def test_ids_sizes_and_pixels_are_onnxruntime_genais(sizes, peers_processor):
    files = [file_of(picture(*size)) for size in sizes]
    prompt = "a<|image_2|>b<|image_1|>c"
    theirs = peers_processor(prompt, images=peer.module().Images.open_bytes(*files))
    processor = phi(16).load().create_multimodal_processor()
    ours = processor(prompt, images=kvext.Images.open_bytes(*files))
    assert sorted(ours.keys()) == sorted(theirs.keys())
    for name in "input_ids", "image_sizes", "num_image_tokens":
        np.testing.assert_array_equal(ours[name].as_numpy(), theirs[name].as_numpy(), strict=True)
    difference = abs(ours["pixel_values"].as_numpy() - theirs["pixel_values"].as_numpy())
    assert difference[:, 1:].max() < 0.016  # which is one level in 255
    # Its view of the whole image is scaled by another filter than Microsoft's, which we follow.
    assert difference[:, 0].mean() < 0.02
    assert processor.decode(ours["input_ids"]) == "abc"


def test_logits_are_exact_as_images_cross_the_rope_threshold_both_ways(each_device, monkeypatch):
    model = phi(4).load(each_device)
    assert model.type == "phi3v"
    processor = model.create_multimodal_processor()
    inputs = processor(
        "a<|image_2|>b<|image_1|>c", images=images_of(picture(40, 30), picture(9, 40, 1))
    )
    sizes = inputs["image_sizes"].as_numpy().tolist()
    assert sizes == [[672, 672], [1344, 336]]
    crops = inputs["pixel_values"].as_numpy()
    vectors = [expected_vectors(own, *size) for own, size in zip(crops, sizes, strict=True)]
    generator = new_generator(model, ids("start"), **NO_EOS)
    generator.set_inputs(inputs)
    monkeypatch.delattr(Encoder, "vectors")
    for edit in (
        lambda: generate(generator, 2),
        lambda: generator.rewind_to(20),
        lambda: generator.append_tokens(ids("x" * 30)),
    ):
        edit()
        assert_close(
            generator.get_logits()[0, 0], expected_logits(generator.get_sequence(0), vectors)
        )


def test_a_chat_numbers_its_images_and_a_users_tag_stays_text():
    model = phi(1).load()
    messages = asking(picture(), "<|image_1|>", picture(seed=1), "b")
    prompt, _ = chat_prompt(model.core, model.core.defaults, messages)
    size = 2 * 12 * 13 + 1
    first = [BOS, *ids("user:"), *[-1] * size, BOS, *ids("\n<|image_1|>")]
    assert prompt.tokens == [*first, *[-2] * size, BOS, *ids("\nb"), 2, *ids(">")]
    vectors = [image.vectors for _, image in prompt.images]
    best = expected_logits(prompt.tokens, vectors).argmax()
    assert model.chat(messages, max_new_tokens=1).tokens == [best]


def test_a_script_for_onnxruntime_genai_runs(tmp_path):
    """These are the calls of its multimodal example, which tags images by the model's type."""
    og = kvext
    picture().save(path := str(tmp_path / "a.png"))
    config = og.Config(str(phi(1).folder))
    config.clear_providers()
    model = og.Model(config)
    processor = model.create_multimodal_processor()
    stream = processor.create_stream()
    tag = {"phi3v": "<|image_1|>\n"}[model.type]
    messages = json.dumps([{"role": "user", "content": f"{tag}What?"}])
    prompt = og.Tokenizer(model).apply_chat_template(messages=messages, tools="")
    inputs = processor(prompt, images=og.Images.open(path), audios=None)
    n_prompt = inputs["input_ids"].shape()[1]
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=n_prompt + 5, min_length=n_prompt + 5)
    generator = og.Generator(model, params)
    generator.set_inputs(inputs)
    text = ""
    while not generator.is_done():
        generator.generate_next_token()
        text += stream.decode(generator.get_next_tokens()[0])
    assert text
    assert processor.decode(generator.get_sequence(0)) == f"user:\nWhat?>{text}"


@pytest.mark.parametrize("prompt", ["a", "<|image_2|>", "<|image_0|>", "<|image_1|><|image_2|>"])
def test_tags_must_match_the_images(prompt):
    processor = phi(1).load().create_multimodal_processor()
    with pytest.raises(RuntimeError, match="the number of images is 1, but the prompt's"):
        processor(prompt, images=images_of(Image.new("RGB", (4, 4))))


def test_the_published_config_gives_clip_large_without_its_last_layer():
    config = {"hidden_size": 3072, "embd_layer": LAYER, "img_processor": {"image_dim_out": 1024}}
    with torch.device("meta"):
        module = Phi3Vision(Settings(config, "config"), Settings({}, "settings")).module
    clip = module.vision_embed_tokens.img_processor.config
    assert (clip.num_attention_heads, clip.intermediate_size, clip.num_hidden_layers) == (
        16,
        4096,
        23,
    )
    assert clip.hidden_act == "quick_gelu"
