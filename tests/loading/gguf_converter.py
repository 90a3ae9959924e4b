"""Runs llama.cpp's converter on several folders in one process, because its imports are slow.

Usage: python gguf_converter.py LLAMA_CPP_FOLDER JOBS. JOBS is a JSON list of command lines.
"""

import json
import sys
from pathlib import Path

_ATTENTION = "attention", "full_attention"


def main(root, jobs):
    sys.path[0] = root
    import convert_hf_to_gguf as converter  # It must come first: it picks its own gguf package.
    from conversion import TextModel
    from conversion.granite import GraniteHybridModel

    prepare_metadata = TextModel.prepare_metadata

    def prepare_with_any_vocabulary(model, vocab_only):
        # The converter knows a byte-level vocabulary by its hash, so it refuses every small one.
        if not (model.dir_model / "tokenizer_config.json").exists():
            model.set_vocab = model._set_vocab_none
        prepare_metadata(model, vocab_only)

    def granites_attention_layers(model):
        # The converter looks for "attention", as published, but newer transformers renames that.
        kinds = model.hparams["layer_types"]
        return [index for index, kind in enumerate(kinds) if kind in _ATTENTION]

    GraniteHybridModel.get_attn_layers = granites_attention_layers
    TextModel.prepare_metadata = prepare_with_any_vocabulary
    for folder, *options in json.loads(jobs):
        print("Converting", Path(folder).name, flush=True)
        sys.argv[1:] = [folder, *options]
        converter.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
