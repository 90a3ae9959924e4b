import base64
import json
import sys

import numpy as np
import pytest

import kvext
from tests.checkpoints import THRESHOLD, generate, longrope, new_generator, random_tokens
from tests.nn import phi3small

NARROW = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1}
VARIANTS = {
    "128k": {},
    "8k": NARROW | {"rope_scaling": None, "rope_position_scale": 0.5, "mup_use_scaling": False},
    "mscales": NARROW
    | {
        "rope_scaling": longrope(
            8, "su", original_max_position_embeddings=THRESHOLD, short_mscale=1.2, long_mscale=0.9
        ),
        "blocksparse_vert_stride": 8,
    },
    "one_pattern": NARROW | {"rope_scaling": None, "blocksparse_homo_head_pattern": True},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_matches_the_reference_across_the_threshold(variant, each_device, monkeypatch):
    monkeypatch.setattr("kvext.ops.prefill._LARGEST_MASK", 1000)  # so that a prefill takes pieces
    checkpoint = phi3small.checkpoint(**VARIANTS[variant])
    generator = new_generator(
        checkpoint.load(each_device), random_tokens(THRESHOLD - 1), min_length=99
    )
    for _ in range(4):
        checkpoint.assert_exact(generator)
        generate(generator, 1)
    generator.rewind_to(30)
    checkpoint.assert_exact(generator)


def test_the_reference_depends_on_sparsity_and_on_the_limit():
    def logits(**changes):
        return phi3small.checkpoint(**VARIANTS["8k"] | changes).logits(random_tokens(30))

    for change in [{"dense_attention_every_n_layers": 1}, {"gegelu_limit": 20}]:
        assert np.abs(logits(**change) - logits()).max() > 0.02


@pytest.mark.slow
def test_it_switches_at_8192_with_the_released_block_pattern():
    checkpoint = phi3small.checkpoint(
        hidden_size=32,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=1,
        rope_scaling=longrope(8, "su", original_max_position_embeddings=8192),
        blocksparse_block_size=64,
        blocksparse_num_local_blocks=16,
        blocksparse_vert_stride=8,
    )
    generator = new_generator(checkpoint.load(), random_tokens(8192), min_length=9999)
    checkpoint.assert_exact(generator)
    generate(generator, 1)
    checkpoint.assert_exact(generator)


@pytest.fixture(scope="module")
def full_vocabulary():
    checkpoint = phi3small.checkpoint(**VARIANTS["8k"], vocab_size=100352, eos_token_id=100257)
    tokens = [bytes([byte]) for byte in range(256)] + [b"he", b"12", b"123", b"34", b" he"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(tokens)]
    (checkpoint.folder / "cl100k_base.tiktoken").write_text("".join(lines))
    template = (
        "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>{% endfor %}"
    )
    settings = {"bos_token": "<|endoftext|>", "chat_template": template}
    (checkpoint.folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return checkpoint


def test_its_dummy_tokens_get_the_lowest_logit(full_vocabulary):
    logits = new_generator(full_vocabulary.load(), [5, 6]).get_logits()[0, 0]
    real = [100257, 100261, 100262, 100263, 100266]
    assert np.flatnonzero(logits > np.finfo(np.float32).min).tolist() == [*range(100256), *real]


def test_its_tokenizer_goes_through_tiktoken(full_vocabulary):
    tokenizer = kvext.Tokenizer(full_vocabulary.folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "he he1234"}])
    assert tokenizer.encode(prompt).tolist() == [100257, 100262, 10, 256, 260, 258, 52, 100266]
    assert tokenizer.eos_token_ids.tolist() == [100257, 100266]
    stream, ids = tokenizer.create_stream(), [*tokenizer.encode("日本 🙂<|end|>"), 100351]
    assert "".join(map(stream.decode, ids)) == tokenizer.decode(ids) == "日本 🙂"


def test_without_tiktoken_the_extra_is_named(full_vocabulary, monkeypatch):
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tiktoken\]"'):
        kvext.Tokenizer(full_vocabulary.folder)
