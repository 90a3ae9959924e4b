"""Writes the small checkpoints as GGUF, with the gguf package. The oracle is transformers, with the
weights that the package decodes from the same blocks."""

import copy
from dataclasses import replace

import gguf
import numpy as np
import torch

from tests import gguf_form
from tests.checkpoints import BOS, EOS, VOCAB, tiny
from tests.gguf_form import finish

# The package cannot make these, so their blocks are random. By type: where its float16 factors lie,
# and what they are in units of the weights' deviation.
_RANDOM = {
    "Q4_K": (0, [1 / 250, 7.5 / 250]),
    "Q5_K": (0, [1 / 500, 15.5 / 500]),
    "Q6_K": (208, [1 / 1400]),
    "Q3_K": (108, [1 / 45]),
}
_TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}{% endfor %}"


def characters(writer):
    """A byte-level vocabulary for the small checkpoints."""
    letters = [chr(code) for code in range(33, 33 + VOCAB - 4)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_merges(["a b"])
    _tokens(writer, ["ab", *letters])


def pieces(writer):
    """A SentencePiece one."""
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([0.0] * VOCAB)
    _tokens(writer, ["▁", "▁a", *(chr(code) for code in range(33, 33 + VOCAB - 5))])


def _tokens(writer, ordinary):
    writer.add_token_list(["<unk>", "<s>", "</s>", *ordinary])
    writer.add_token_types([2, 3, 3] + [1] * len(ordinary))
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(_TEMPLATE)


def blocks_of(weight, kind):
    if kind not in _RANDOM:
        return gguf.quantize(weight, gguf.GGMLQuantizationType[kind])
    (at, factors), n_bytes = (
        _RANDOM[kind],
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1],
    )
    random = np.random.default_rng(abs(int(weight.sum() * 1e3)))
    blocks = random.integers(256, size=(weight.size // 256, n_bytes), dtype=np.uint8)
    blocks[:, at : at + 2 * len(factors)] = np.float16(weight.std() * np.array(factors)).view(
        np.uint8
    )
    return blocks.reshape(*weight.shape[:-1], -1)


def write_gguf(path, name, kinds="F32", more=None, **options):
    """`name` is a recipe's, or a checkpoint. `kinds` is a type, or a dict of them by the end of a
    tensor's name. `more` changes the writer. Returns the checkpoint that the file holds."""
    source = tiny(name) if isinstance(name, str) else name
    reference = copy.deepcopy(source.reference)
    config, kinds = reference.config, {"": kinds} if isinstance(kinds, str) else kinds
    writer = gguf.GGUFWriter(path, gguf_form.family_of(config), **options)
    gguf_form.write_settings(writer, config)
    for stored, weight, order in gguf_form.tensors(reference):
        is_matrix = gguf_form.is_matrix(stored, weight)
        endings = [end for end in kinds if stored.removesuffix(".weight").endswith(end)]
        kind = kinds[max(endings, key=len)] if is_matrix else "F32"
        number = gguf.GGMLQuantizationType[kind]
        blocks = blocks_of(weight[order].contiguous().numpy(), kind)
        writer.add_tensor(stored, blocks, raw_dtype=number)
        weight[order] = torch.from_numpy(gguf.dequantize(blocks, number))
    if more:
        more(writer)
    finish(writer)
    long = copy.deepcopy(source.long_reference)
    if long:
        long.load_state_dict(reference.state_dict())
    return replace(source, folder=path, reference=reference, long_reference=long)
