"""OpenVINO GenAI: exporting a model for it, and timing it."""

import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

_EXPORTER = Path(__file__).parents[2] / "build" / "openvino" / "bin" / "optimum-cli"
# Its default groups of 128 inputs do not divide SmolLM2's widths.
_OPTIONS = {"fp16": [], "int8": [], "int4": ["--group-size", "32", "--ratio", "1"]}
PRECISIONS = list(_OPTIONS)


def export(folder: Path, target: Path, precision: str) -> Path:
    """`make bench` installs the exporter in an environment of its own, without its telemetry."""
    if not (finished := target / "finished").exists():
        command = [_EXPORTER, "export", "openvino", "-m", folder, "--weight-format", precision]
        command += ["--task", "text-generation-with-past", *_OPTIONS[precision], target]
        subprocess.run(
            command, check=True, capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
        finished.touch()
    return target


class OpenVino:
    """Its pipeline has no single steps, so it times those itself. It gives no logits either, so
    those come from the same file on its runtime."""

    def __init__(self, path: Path, threads: int) -> None:
        import openvino
        import openvino_genai

        self._runtime, self._path = openvino, path
        self._settings = {"INFERENCE_NUM_THREADS": threads}
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = True, 1 << 20
        self._pipeline = openvino_genai.LLMPipeline(
            str(path), "CPU", scheduler_config=scheduler, **self._settings
        )
        self._first = 0

    def start(self, capacity: int) -> None:
        self._first += 1  # another first token, so that the next prompt is not found in its cache

    def append(self, tokens: Any) -> None:
        self.generate(tokens, 1)

    def generate(self, tokens: Any, count: int) -> Any:
        ids = self._runtime.Tensor(np.array([[self._first, *tokens[1:]]], np.int64))
        return self._pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False)

    def decode_speed(self, prompt: Any, n_steps: int) -> float:
        return 1e3 / self.generate(prompt, n_steps + 1).perf_metrics.get_tpot().mean

    def logits_along(self, text: Any, context: int) -> list[Any]:
        """After each token from `context` on."""
        model = self._runtime.compile_model(
            self._path / "openvino_model.xml", "CPU", self._settings
        )
        request, found = model.create_infer_request(), []
        for start, end in [(0, context), *((at, at + 1) for at in range(context, len(text)))]:
            inputs = {
                "input_ids": text[None, start:end].astype(np.int64),
                "beam_idx": np.zeros(1, np.int32),
            }
            inputs |= {
                "attention_mask": np.ones((1, end), np.int64),
                "position_ids": np.arange(start, end)[None],
            }
            found.append(request.infer(inputs)["logits"][0, -1].copy())
        return found[1:]
