"""Ask two questions about one image, which is encoded and prefilled only once.

This needs the extra `vision`.
"""

from PIL import Image, ImageDraw

import kvext

image = Image.new("RGB", (512, 128), "white")
ImageDraw.Draw(image).ellipse((200, 8, 312, 120), fill="red")

model = kvext.Model("HuggingFaceTB/SmolVLM-256M-Instruct")
for question in "What shape is this?", "What colour is the shape?":
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    reply = model.chat([{"role": "user", "content": content}], max_new_tokens=12)
    print(f"{question} {reply.text.strip()} ({reply.cached_tokens} tokens were cached)")
