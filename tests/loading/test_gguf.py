import sys

import gguf
import numpy as np
import pytest
import torch

import kvext
from kvext.cli.main import main
from kvext.loading.gguf.blocks import KEPT
from kvext.model import core_of
from kvext.ops.quantized import FLOAT_VALUES
from tests.checkpoints import THRESHOLD, generate, mean_kl, new_generator, random_tokens
from tests.loading.gguf_files import blocks_of, characters, write_gguf
from tests.test_cache_types import assert_right_at_each_size_of_step, loud_gemma

Q4_K_M = {"": "Q4_K", "attn_v": "Q6_K", "0.ffn_down": "Q6_K", "token_embd": "Q6_K"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", ["mistral", "phimoe_plain", "gemma3"])
def test_settings_that_the_converter_never_writes_are_applied(name, path):
    """They are Mistral's window, a rope's own magnitude, and the period of Gemma's windows."""
    checkpoint = write_gguf(path, name)
    generator = new_generator(checkpoint.load(), random_tokens(THRESHOLD))
    checkpoint.assert_exact(generator)
    generate(generator, 2)
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        *(("llama_wide", kind) for kind in ["F16", "BF16", *KEPT, Q4_K_M]),
        ("qwen3_wide", {"": "Q5_K", "attn_k": "F16", "ffn_up": "Q8_0", "output": "Q6_K"}),
        ("phimoe_plain", "Q8_0"),
        ("gpt2", "Q5_1"),
        ("gpt_oss", {"": "F16", "exps": "MXFP4"}),
        ("mixtral", {"": "Q4_0", "up_exps": "Q8_0"}),
    ],
    ids=str,
)
def test_blocks_keep_their_values(name, kinds, path, each_device):
    checkpoint, tokens = write_gguf(path, name, kinds), random_tokens(20)
    generator = new_generator(checkpoint.load(each_device, "auto"), tokens[:-1])
    found = [generator.get_logits()[0, 0]]
    generator.append_tokens(tokens[-1:])
    found.append(generator.get_logits()[0, 0])
    assert mean_kl(checkpoint.all_logits(tokens)[-2:], found) < 1e-3


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "F16"])
def test_activations_beyond_float16s_range_give_the_right_logits(kind, path, each_device):
    checkpoint = write_gguf(path, loud_gemma(), kind)
    assert_right_at_each_size_of_step(checkpoint, checkpoint.load(each_device, "auto"))


@pytest.mark.parametrize("kind", KEPT)
def test_each_type_decodes_as_the_formats_own_package_does(kind):
    weight = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    weight[0], weight[1], weight[2] = 0, 0.3, 5 + weight[2] * 1e-5  # no scale, or next to none
    blocks = blocks_of(weight, kind)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    own, decode = KEPT[kind]
    codes, scales, offsets = decode(torch.from_numpy(blocks))
    offsets = 0 if offsets is None else offsets.half()[..., None]
    values = torch.tensor(FLOAT_VALUES)[codes.int()] if own.is_float else codes.float() - own.zero
    found = (values - offsets).float() * scales[..., None]
    is_exact = kind in ("Q8_0", "Q4_0", "Q5_0", "MXFP4")
    limits = np.abs(expected).max(1, keepdims=True) * (0 if is_exact else 2**-10)
    assert (np.abs(found.flatten(1).numpy() - expected) <= limits).all()


@pytest.mark.parametrize("kinds", [*KEPT, Q4_K_M], ids=str)
def test_blocks_stay_near_their_files_size(kinds, path):
    write_gguf(path, "llama_wide", kinds)
    assert core_of(kvext.Model(path, "cpu"))._backend.weight_bytes < 1.15 * path.stat().st_size


def test_other_types_are_widened_with_a_warning_of_the_size(path):
    checkpoint = write_gguf(path, "llama_wide", {"": "Q8_0", "ffn_up": "Q3_K"})
    with pytest.warns(UserWarning, match=r"Q3_K.* 0\.1 MB become 0\.5 MB"):
        generator = new_generator(checkpoint.load(), tokens := random_tokens(9))
    assert mean_kl([checkpoint.logits(tokens)], generator.get_logits()[0]) < 1e-4


def test_split_files_open_by_any_one_and_a_missing_one_is_named(path):
    checkpoint = write_gguf(path, "llama", split_max_tensors=8)
    first, second, third = sorted(path.parent.iterdir())
    for part in first, third:
        checkpoint.assert_exact(new_generator(kvext.Model(part, "cpu", "float32"), [5, 6]))
    with pytest.raises(ValueError, match=f"give one of the models in it:\n  {first}$"):
        kvext.Model(path.parent)
    third.rename(second)
    with pytest.raises(ValueError, match="is not file 2 of this model"):
        kvext.Model(first)
    second.unlink()
    with pytest.raises(ValueError, match=f"has no {second.name}"):
        kvext.Model(first)
    with pytest.raises(ValueError, match="it is one of 3 files"):
        kvext.Model(first.rename(path))


def test_a_state_is_saved_and_the_command_answers_from_a_file_without_a_suffix(path, capsys):
    write_gguf(path := path.with_suffix(""), "llama_wide", Q4_K_M, characters)
    generator = new_generator(kvext.Model(path, "cpu"), random_tokens(20))
    generator.save(state := path.parent / "state")
    assert generate(kvext.Generator.load(kvext.Model(path, "cpu"), state), 3) == generate(
        generator, 3
    )
    assert main(["generate", str(path), "ab", "--max-new-tokens=4", "--device=cpu"]) == 0
    assert capsys.readouterr().out.strip()


def without_biases(path, module, stored):
    """Write a biased Llama that lacks one module's biases. Its oracle has zeros there."""

    def drop(writer):
        for name in [name for name in writer.tensors[0] if name.endswith(f"{stored}.bias")]:
            del writer.tensors[0][name]

    checkpoint = write_gguf(path, "llama_biased", more=drop)
    for layer in checkpoint.reference.model.layers:
        bias = layer.get_submodule(module).bias.data
        assert bias.any()
        bias.zero_()
    return checkpoint


@pytest.mark.parametrize(
    ("module", "stored"), [("self_attn.o_proj", "attn_output"), ("mlp.down_proj", "ffn_down")]
)
def test_only_some_matrices_may_have_biases(module, stored, path):
    checkpoint = without_biases(path, module, stored)
    checkpoint.assert_exact(new_generator(checkpoint.load(), random_tokens(9)))


@pytest.mark.parametrize(
    ("part", "message"),
    [("q", "has the tensor blk.0.attn_k.bias"), ("k", "has no tensor blk.0.attn_k.bias")],
)
def test_biases_on_only_some_of_q_k_and_v_are_refused_by_name(part, message, path):
    without_biases(path, f"self_attn.{part}_proj", f"attn_{part}")
    with pytest.raises(ValueError, match=message):
        kvext.Model(path)


def with_tensor(name, dtype=np.float32):
    def change(writer):
        writer.tensors[0].pop(name, None)
        writer.add_tensor(name, np.ones(48, dtype))

    return change


def with_yarn(key):
    def change(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_float32(f"llama.rope.scaling.{key}", 0.5)

    return change


def test_sizes_may_be_listed_by_layer_and_keys_without_effect_may_be_set(path):
    def change(writer):
        writer.add_head_count([3, 3])
        writer.add_head_count_kv([1, 1])
        writer.add_feed_forward_length([72, 72])
        writer.add_max_alibi_bias(0.0)
        writer.add_logit_scale(1.0)

    checkpoint = write_gguf(path, "llama", more=change)
    checkpoint.assert_exact(new_generator(checkpoint.load(), random_tokens(9)))


@pytest.mark.filterwarnings("ignore:.*widens")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "is 'mamba', but kvext"),
        (lambda w: w.add_type("adapter"), "general.type is 'adapter'"),
        (lambda w: w.add_causal_attention(False), "embedding model"),
        (lambda w: w.add_string("llama.rope.scaling.type", "dynamic"), "type is 'dynamic'"),
        (lambda w: w.add_rope_dimension_count(8), "rope.dimension_count is 8"),
        (lambda w: w.add_head_count_kv([1, 3]), r"head_count_kv\[1\] is 3, but .* needs 1"),
        (lambda w: w.add_head_count_kv([1]), "head_count_kv has 1 entries, but must have 2"),
        (lambda w: w.add_head_count([3, 6]), r"head_count\[1\] is 6"),
        (lambda w: w.add_feed_forward_length([72, 0]), r"feed_forward_length\[1\] is 0"),
        (lambda w: w.add_max_alibi_bias(8.0), "attention.max_alibi_bias is 8"),
        (lambda w: w.add_clamp_kqv(8.0), "attention.clamp_kqv is 8"),
        (lambda w: w.add_attention_scale(0.5), "attention.scale is 0.5"),
        (lambda w: w.add_logit_scale(0.5), "logit_scale is 0.5"),
        (lambda w: w.add_attn_logit_softcapping(50.0), "attn_logit_softcapping is 50"),
        (lambda w: w.add_sliding_window_pattern([True, False]), "sliding_window_pattern is"),
        (lambda w: w.add_rope_scaling_attn_factors(1.5), "attn_factor is 1.5"),
        (with_yarn("yarn_ext_factor"), "rope.scaling.yarn_ext_factor is set"),
        (with_yarn("yarn_log_multiplier"), "rope.scaling.yarn_log_multiplier is 0.5"),
        (lambda w: w.add_int32("general.sampling.mirostat", 2), "mirostat is 2"),
        (lambda w: w.add_float32("general.sampling.xtc_probability", 0.5), "xtc_probability is"),
        (lambda w: w.add_value_length(32), "value_length is 32"),
        (lambda w: w.add_block_count(1), "has the tensor blk.1"),
        (with_tensor("blk.0.attn_sub_norm.weight"), "has the tensor blk.0.attn_sub_norm"),
        (with_tensor("blk.1.attn_output.bias"), "has the tensor blk.1.attn_output.bias"),
        (with_tensor("output_norm.weight", np.int32), "output_norm.weight is I32"),
    ],
)
def test_what_would_not_run_rightly_is_refused_by_name(change, message, path):
    write_gguf(path, "llama", more=change)
    with pytest.raises(ValueError, match=message):
        kvext.Model(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "cut short.*lies past its end"),
        (lambda data: data[:100], "cut short.*header runs past byte 100"),
        (lambda data: b"", "does not start as a GGUF file does"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "claims more than"),
        (lambda data: data[:4] + data[7:3:-1] + data[8:], "is big-endian"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(damage, message, path):
    write_gguf(path, "llama")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.gguf .*{message}"):
        kvext.Model(path)


def test_an_absent_file_or_extra_is_named(path, monkeypatch):
    with pytest.raises(ValueError, match="there is no GGUF file at 'absent"):
        kvext.Model("absent.gguf")
    write_gguf(path, "llama")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[gguf\]"'):
        kvext.Model(path)
