"""Two questions about one image, each sent as a whole new chat, beside transformers."""

import argparse
import contextlib
import io
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

import kvext
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from tests import peer

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# For each task: its question, and how many new tokens are waited for.
TASKS = {
    "the first answer": ("Describe this image in detail.", 32),
    "a second question's first token": ("What colour is the circle?", 1),
}


def drawing() -> bytes:
    """Return a JPEG in a photograph's shape, which the model cuts into 12 tiles."""
    image = Image.new("RGB", (1024, 768), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 560, 1024, 768), fill="green")
    draw.ellipse((640, 80, 880, 320), fill="red")
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def messages(image: Any, question: str) -> list[dict[str, Any]]:
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


class Kvext:
    def __init__(self, folder: Path) -> None:
        self.model = kvext.Model(folder, "cpu")
        # The processor's first image loads the encoder, and encodes nothing.
        images = kvext.Images.open_bytes(drawing())
        self.model.create_multimodal_processor()("<image>", images=images)

    def answer(self, file: bytes, question: str, n_new: int) -> list[int]:
        chat = messages(file, question)
        return self.model.chat(chat, max_new_tokens=n_new, min_length=8192).tokens

    def longest_gaps(self, file: bytes) -> tuple[float, float]:
        """Return a stream's longest waits, as another chat's image is encoded and prefilled."""
        self.model.release_cache()
        chat = messages(file, "What is this?")
        stream = self.model.stream_chat("Count from 1 to 5000.", min_length=8192)
        with ThreadPoolExecutor(1) as pool, contextlib.closing(stream):
            text = iter(stream)
            next(text)
            # `stream_chat` encodes the image, and reading its stream then prefills it.
            encoding = pool.submit(self.model.stream_chat, chat, max_new_tokens=1)
            while_encoding = _longest_gap(text, encoding)
            return while_encoding, _longest_gap(text, pool.submit(list, encoding.result()))


def _longest_gap(stream: Iterator[str], other: Future[Any]) -> float:
    longest = 0.0
    while not other.done():
        longest = max(longest, seconds(lambda: next(stream)))
    return longest


class Transformers:
    def __init__(self, folder: Path) -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        kind = transformers.AutoModelForImageTextToText
        self._model = kind.from_pretrained(folder, dtype=torch.float32)

    def answer(self, file: bytes, question: str, n_new: int) -> list[int]:
        inputs = self._processor.apply_chat_template(
            messages(Image.open(io.BytesIO(file)), question),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        limits = {"min_new_tokens": n_new, "max_new_tokens": n_new}
        return list(self._model.generate(**inputs, **limits, do_sample=False)[0, -n_new:].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    print(hardware())
    for name in "chat_template.json", "preprocessor_config.json", "processor_config.json":
        hf_hub_download(SMOL_VLM, name)
    folder = peer.hub_folder(SMOL_VLM)
    engines = {"kvext": Kvext(folder), "transformers": Transformers(folder)}
    file = drawing()
    outputs = {}

    def taken(name: str, task: str) -> float:
        engine = engines[name]
        if isinstance(engine, Kvext) and task == next(iter(TASKS)):
            engine.model.release_cache()  # which also forgets the encoded image
        return seconds(lambda: outputs.update({(name, task): engine.answer(file, *TASKS[task])}))

    contenders = {(name, task): partial(taken, name, task) for name in engines for task in TASKS}
    times = medians(contenders, options.rounds)
    rows = []
    for task in TASKS:
        ours, theirs = (times[name, task] for name in engines)
        is_equal = outputs["kvext", task] == outputs["transformers", task]
        rows.append(
            [task, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.2f}", str(is_equal)]
        )
    print_table(["task", *engines, "ratio of speeds", "equal tokens"], rows)
    encoding, prefill = engines["kvext"].longest_gaps(file)
    print(f"Another stream waited at most {encoding:.2f} s as the image was encoded,", end=" ")
    print(f"and {prefill:.2f} s as it was prefilled.")


if __name__ == "__main__":
    main()
