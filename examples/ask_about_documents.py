"""Ask a question about each document in a folder. From the second run on, none is computed again.

python examples/ask_about_documents.py docs "What is this page about?"
"""

import argparse
import time
from pathlib import Path

import kvext

LONGEST_DOCUMENT = 12_000  # characters. The rest is cut off, to fit the model's context.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="with .md or .txt files")
parser.add_argument("question")
parser.add_argument("--cache-dir", default="~/.cache/kvext-example")
flags = parser.parse_args()
paths = sorted([*flags.folder.glob("*.md"), *flags.folder.glob("*.txt")])
if not paths:
    parser.error(f"there is no .md or .txt file in {flags.folder}")

model = kvext.Model("HuggingFaceTB/SmolLM2-135M-Instruct", cache_dir=flags.cache_dir)
for path in paths:
    # The document comes first, so that its pages also serve any other question.
    document = path.read_text(encoding="utf-8", errors="replace")[:LONGEST_DOCUMENT]
    start = time.perf_counter()
    reply = model.chat(f"{document}\n\n{flags.question}", max_new_tokens=24)
    seconds = time.perf_counter() - start
    print(f"{path.name} ({seconds:.1f} s, {reply.cached_tokens} tokens cached): {reply.text}")
