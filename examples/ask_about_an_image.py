"""Ask two questions about one image, which is encoded and prefilled only once.

The image's embeddings come from transformers' encoder. This needs transformers and pillow.
"""

import torch
import transformers
from PIL import Image, ImageDraw

import kvext as og

SOURCE, N_NEW = "HuggingFaceTB/SmolVLM-256M-Instruct", 12
QUESTIONS = "What shape is this?", "What colour is the shape?"

image = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(image).ellipse((100, 100, 400, 400), fill="red")

processor = transformers.AutoProcessor.from_pretrained(SOURCE, do_image_splitting=False)
reference = transformers.AutoModelForImageTextToText.from_pretrained(SOURCE, dtype=torch.float32)
prompts = []
for question in QUESTIONS:
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    prompts.append(processor(text=text, images=[image], return_tensors="pt"))
with torch.no_grad():
    [embeddings] = reference.model.get_image_features(prompts[0].pixel_values).pooler_output

# The prompt holds one placeholder token for each of the image's embeddings.
ids = prompts[0].input_ids[0].tolist()
start = ids.index(reference.config.image_token_id)
end = start + len(embeddings)

model = og.Model(SOURCE, dtype="float32")
generator = og.Generator(model, og.GeneratorParams(model))
generator.append_tokens(ids[:start])
generator.append_embeddings(embeddings)

answers = []
for question, prompt in zip(QUESTIONS, prompts, strict=True):
    before = model.cache_stats().computed_tokens
    generator.rewind_to(end)
    generator.append_tokens(prompt.input_ids[0, end:])
    answer = "".join(generator.stream(N_NEW))
    answers.append(generator.get_sequence(0)[prompt.input_ids.shape[1] :].tolist())
    print(f"{question}{answer} ({model.cache_stats().computed_tokens - before} tokens computed)")

expected = []
for prompt in prompts:
    tokens = reference.generate(**prompt, max_new_tokens=N_NEW, do_sample=False)[0].tolist()
    stop = reference.generation_config.eos_token_id
    expected.append([token for token in tokens[prompt.input_ids.shape[1] :] if token != stop])
print("equal tokens:", answers == expected)
