"""Small random models with image encoders. Their oracle is transformers' processor and model."""

import base64
import functools
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import kvext
from tests.checkpoints import BOS, VOCAB, new_folder, randomise, tiny

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_FIRST_ADDED = 3 + 14  # Added tokens take the places of control characters.
_SPELLINGS = {
    "smolvlm": _SMOL_TOKENS,
    "llava": ["<image>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "gemma4": ["<|image|>", "<|image>", "<image|>", "<|video|>", "<|audio|>"],
    "qwen3_5": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
_SPELLINGS |= {"idefics3": _SMOL_TOKENS, "gemma4_unified": _SPELLINGS["gemma4"]}
_SPELLINGS |= {"qwen3_5_moe": _SPELLINGS["qwen3_5"]}
TAGS = {kind: spellings[0] for kind, spellings in _SPELLINGS.items()}
TAGS["gemma3"] = "<start_of_image>"
TAGS["qwen3_5"] = TAGS["qwen3_5_moe"] = "<|vision_start|><|image_pad|><|vision_end|>"
# As published templates do, this takes a string or parts, and writes a tag for an image part.
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ 'TAG' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}<s>"
)


def picture(width=50, height=30, seed=0):
    """Return smooth random colours, which survive scaling and differ from place to place."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_of(image)).decode()


def images_of(*pictures):
    return kvext.Images.open_bytes(*map(file_of, pictures))


def asking(*content):
    """Return a chat of one message from the user. Each argument is a text or an image."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in content
    ]
    return [{"role": "user", "content": parts}]


def write_vocabulary(folder, added, adds_bos=False):
    """Write a token for each ASCII character. The added tokens are not flagged as special."""
    spellings = ["<pad>", "<s>", "</s>", *map(chr, range(VOCAB - 3))]
    spellings[_FIRST_ADDED : _FIRST_ADDED + len(added)] = added
    spellings[3 + 1] = "\n\n"
    vocabulary = {text: index for index, text in enumerate(spellings)}
    model = tokenizers.models.BPE(vocabulary, [("\n", "\n")], unk_token="?")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(spellings[:3])
    tokenizer.add_tokens([tokenizers.AddedToken(each, normalized=False) for each in added])
    if adds_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", BOS)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


@dataclass
class VisionModel:
    folder: Path
    reference: torch.nn.Module
    processor: object
    tag: str

    def load(self, device="cpu", dtype="float32", **more):
        return kvext.Model(self.folder, device=device, dtype=dtype, **more)

    def inputs(self, text, pictures):
        return self.processor(
            text=[text], images=[pictures] if pictures else None, return_tensors="pt"
        )

    @torch.no_grad()
    def logits(self, text, pictures):
        with torch._C.DisableTorchFunction():  # The pretend device cannot follow Gemma's vmap.
            outputs = self.reference(**self.inputs(text, pictures), use_cache=False)
        return outputs.logits[0, -1].numpy()

    @torch.no_grad()
    def greedy(self, text, pictures, count=4):
        """Return the tokens that follow the text, with the end of a sequence ruled out."""
        inputs = self.inputs(text, pictures)
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        return self.reference.generate(**inputs, **options)[0, -count:].tolist()


def _recipe(kind):
    """Return the language model's recipe, the rest of the config, and the image processor."""
    first = _FIRST_ADDED
    if kind in ("idefics3", "smolvlm"):
        name = "Idefics3" if kind == "idefics3" else "SmolVLM"
        processor = getattr(transformers, f"{name}ImageProcessorPil")(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        return "llama", {"vision_config": _TOWER, "scale_factor": 4, "pad_token_id": 0}, processor
    if kind == "llava":
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        return "llama", {"vision_config": _TOWER | {"patch_size": 8}}, processor
    if kind == "gemma3":
        processor = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        return "gemma3", {"vision_config": _TOWER, "mm_tokens_per_image": 16}, processor
    if kind.startswith("gemma4"):
        tower = {"patch_size": 4, "pooling_kernel_size": 2}
        processor = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70, **tower)
        if kind == "gemma4":
            tower |= {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
            tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
            tower |= {"position_embedding_size": 64, "standardize": True}
        else:
            tower |= {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 64}
        ids = {"video_token_id": first + 3, "audio_token_id": first + 4}
        return kind, {"vision_config": tower, "audio_config": None} | ids, processor
    hidden_size = tiny(kind).reference.config.hidden_size
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": hidden_size, "num_position_embeddings": 16}
    size = {"shortest_edge": 64, "longest_edge": 1600}
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    ids = {"vision_start_token_id": first + 1, "vision_end_token_id": first + 2}
    return kind, {"vision_config": tower, "video_token_id": first + 3} | ids, processor


def _whole_processor(kind, folder, image_processor):
    """Return transformers' own processor, but without its parts for video and audio."""
    names = {"image_token": _SPELLINGS[kind][0]}
    if kind.startswith("gemma"):
        names |= {"boi_token": _SPELLINGS[kind][1], "eoi_token": _SPELLINGS[kind][2]}
    if kind.startswith("gemma4"):
        names |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|audio|>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), pad_token="<pad>", extra_special_tokens=names
    )
    if kind in ("idefics3", "smolvlm"):  # SmolVLM's own differs only in its videos.
        return transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=4)
    if kind == "llava":
        return transformers.LlavaProcessor(
            image_processor, tokenizer, 8, "default", num_additional_image_tokens=1
        )
    if kind == "gemma3":
        return transformers.Gemma3Processor(image_processor, tokenizer, image_seq_length=16)

    class ForImages(
        transformers.Gemma4Processor if "gemma" in kind else transformers.Qwen3VLProcessor
    ):
        def check_argument_for_proper_class(self, name, argument):
            """Let the parts that need torchvision be None."""

    unused = {"feature_extractor": None} if "gemma" in kind else {}
    return ForImages(
        image_processor=image_processor, tokenizer=tokenizer, video_processor=None, **unused
    )


def as_in_generation(reference):
    """Give Gemma 4 without a tower the pixels and the masks that it gets in `generate`.

    Its own processor, which needs torchvision, puts each square of 2 by 2 patches into one. In
    transformers 5.27, a bare forward pass lets an image see itself in the global layers too.
    """
    forward = reference.forward

    @functools.wraps(forward)
    def merged(pixel_values, image_position_ids, **more):
        values = torch.zeros(len(pixel_values), 70, 2, 4, 2, 4, 3)
        positions = torch.full((len(pixel_values), 70, 2), -1)
        for image, places in enumerate(image_position_ids.tolist()):
            n_columns = (max(x for x, _ in places) + 1) // 2
            for (x, y), patch in zip(places, pixel_values[image], strict=True):
                if x >= 0:
                    index = y // 2 * n_columns + x // 2
                    values[image, index, y % 2, :, x % 2] = patch.reshape(4, 4, 3)
                    positions[image, index] = torch.tensor([x // 2, y // 2])
        more["attention_mask"] = reference.create_masks_for_generate(
            config=reference.config,
            inputs_embeds=reference.get_input_embeddings()(more["input_ids"]),
            attention_mask=None,
            cache=None,
            position_ids=None,
            mm_token_type_ids=more["mm_token_type_ids"],
        )
        return forward(pixel_values=values.flatten(2), image_position_ids=positions, **more)

    return merged


@functools.cache
def with_vision(kind):
    if kind in ("idefics3", "smolvlm", "gemma4", "gemma4_unified"):
        # In releases older than the extra `vision` allows, these processors need torchvision.
        pytest.importorskip("transformers", minversion="5.27")
    name, more, image_processor = _recipe(kind)
    text = tiny(name).reference.config.to_dict()
    if kind == "gemma3":  # whose multimodal class ignores the cap
        text["final_logit_softcapping"] = None
    if kind.startswith("gemma4"):
        text["use_bidirectional_attention"] = "vision"
    if kind.startswith("qwen"):
        text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [2, 1, 1]}
    more["image_token_index" if kind in ("llava", "gemma3") else "image_token_id"] = _FIRST_ADDED
    config = transformers.AutoConfig.for_model(kind, text_config=text, **more)
    reference = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomise(reference)
    folder = new_folder()
    reference.save_pretrained(folder)
    if kind == "gemma4_unified":
        reference.forward = as_in_generation(reference)
    write_vocabulary(folder, _SPELLINGS[kind])
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("TAG", TAGS[kind]))
    if kind.startswith("gemma4"):  # Newer folders have this form.
        settings = {"image_processor": image_processor.to_dict()}
        (folder / "processor_config.json").write_text(json.dumps(settings))
    else:
        image_processor.save_pretrained(folder)
    return VisionModel(
        folder, reference, _whole_processor(kind, folder, image_processor), TAGS[kind]
    )
