"""Each key of a config means what it does in transformers, or is refused by name."""

import dataclasses
import json

import numpy as np
import pytest
import transformers

from kvext.errors import InputError
from kvext.nn.families import FAMILIES, architecture_of, language_model
from kvext.settings import Settings
from kvext.text.token_ids import TokenIds
from tests.checkpoints import TOLERANCE, longrope, new_generator, random_tokens, scaled, tiny

IN_TRANSFORMERS = [name for name in FAMILIES if name not in ("phi3_v", "phi3small")]
ORIGINAL = "original_max_position_embeddings"
LOCAL, GLOBAL = "sliding_attention", "full_attention"
# Granite 4's defaults have Mamba layers and experts, which kvext refuses.
NEEDED = {"granitemoehybrid": {"layer_types": ["attention"] * 32, "num_local_experts": 0}}


def text_of(kind, text_config):
    return language_model(Settings({"model_type": kind, "text_config": text_config}, "a config"))


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_a_text_config_gets_the_defaults_that_it_leaves_out(family):
    given = NEEDED.get(family, {})
    whole = json.loads(transformers.AutoConfig.for_model(family, **given).to_json_string(False))
    expected = Settings(whole, "transformers' config")
    found = text_of("llava", given | {"model_type": family})
    with np.printoptions(floatmode="unique"):
        assert repr(architecture_of(found)) == repr(architecture_of(expected))
    assert TokenIds.read(found) == TokenIds.read(expected)


@pytest.mark.parametrize(
    "kind",
    [
        *("gemma3", "gemma4", "gemma4_unified", "idefics2", "idefics3", "internvl", "lfm2_vl"),
        *("llava", "llava_next", "llava_onevision", "mistral3", "qwen3_5", "qwen3_5_moe"),
        "smolvlm",
    ],
)
def test_a_multimodal_config_implies_its_family_and_whether_the_head_is_tied(kind):
    expected = transformers.AutoConfig.for_model(kind, text_config={})
    found = text_of(kind, {})
    assert found.text("model_type") == expected.text_config.model_type
    assert architecture_of(found).tied_head == expected.tie_word_embeddings


def test_paligemma_is_refused_although_its_language_model_is_gemma_2():
    with pytest.raises(InputError, match="'paligemma', whose prompts attend both ways"):
        text_of("paligemma", {"model_type": "gemma2"})


# The fields of transformers' config classes that cannot change a logit of a model that opens.
WITHOUT_EFFECT = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),  # These are read with the tokenizer's.
    *("initializer_range", "use_cache", "output_router_logits", "pretraining_tp"),
    *("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "router_aux_loss_coef"),
    *("input_jitter_noise", "reorder_and_upcast_attn", "add_cross_attention", "summary_"),
)
WITHOUT_EFFECT_IN = {
    "mixtral": ("router_jitter_noise",),  # Only training adds it.
    # These belong to layers that are refused.
    "granitemoehybrid": ("mamba_", "time_step_limit", "intermediate_size", "num_experts_per_tok"),
    "gemma4_text": ("num_experts", "top_k_experts", "moe_intermediate_size"),
}
# These make a family read the keys that it otherwise has no use for.
SWITCHES = {"use_sliding_window": True, "sliding_window": 9, "position_embedding_type": "rope"}


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_every_field_of_transformers_config_is_read_or_known_to_have_no_effect(family, monkeypatch):
    asked = set()
    read, contains = Settings.read, Settings.__contains__
    monkeypatch.setattr(Settings, "read", lambda s, key, *a: asked.add(key) or read(s, key, *a))
    monkeypatch.setattr(Settings, "__contains__", lambda s, key: asked.add(key) or contains(s, key))
    given = NEEDED.get(family, {}) | SWITCHES | {"model_type": family}
    if family == "phi3":
        given["rope_parameters"] = longrope(48)
    architecture_of(text_of("llava", given))

    fields = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])}
    fields -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    assert "vocab_size" in fields
    harmless = WITHOUT_EFFECT + WITHOUT_EFFECT_IN.get(family, ())
    assert {name for name in fields - asked if not name.startswith(harmless)} == set()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama3", {ORIGINAL: 16}),
        ("llama3", scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0) | {ORIGINAL: 16}),
        ("llama", scaled("proportional", factor=1.0) | {"partial_rotary_factor": 0.5}),
        ("qwen3_5", scaled("proportional", factor=1.0)),
        ("qwen3_yarn", scaled("yarn", truncate=None, **{ORIGINAL: 2048})),
        ("ministral3", {"rope_parameters": None}),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default"}}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"layer_types": [GLOBAL, LOCAL]}),
        ("gemma2", scaled("linear")),
        ("granite4", {"attention_multiplier": None}),
        ("smollm3", {"layer_types": [LOCAL] * 4, "sliding_window": 5}),
        ("gpt2", {"num_attention_heads": 4}),
        (
            "phimoe_plain",
            {
                ORIGINAL: 20,
                "rope_parameters": longrope(8, short_mscale=1.4, long_mscale=1.1, **{ORIGINAL: 40}),
            },
        ),
    ],
)
def test_a_key_that_moves_the_logits_is_applied(name, changes, tmp_path):
    checkpoint, tokens = tiny(name).edited(tmp_path, **changes), random_tokens(30)
    checkpoint.reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert np.abs(checkpoint.logits(tokens) - tiny(name).logits(tokens)).max() > 2 * TOLERANCE
    checkpoint.assert_exact(new_generator(checkpoint.load(), tokens))


@pytest.mark.parametrize(
    ("name", "drop", "changes"),
    [
        ("gpt_oss", [], {"rope_parameters": None}),
        ("gemma4", [], {"rope_parameters": None}),
        ("mixtral", ["num_local_experts"], {"num_experts": 5}),
        ("gpt_oss", ["num_local_experts"], {"num_experts": 5}),
        ("gemma2", ["layer_types", "rope_parameters"], {"rope_theta": 1e4}),
    ],
)
def test_another_spelling_of_a_config_means_the_same(name, drop, changes, tmp_path):
    checkpoint = tiny(name).edited(tmp_path, drop, **changes)
    checkpoint.reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    checkpoint.assert_exact(new_generator(checkpoint.load(), random_tokens(30)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("gemma3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("qwen2", scaled("linear", partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        ("qwen3", {"rope_parameters": {GLOBAL: {"rope_theta": 50}}}, "full_attention has settings"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 0.5}}}, "per_layer_config is set"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention is set"),
        ("llama", {"transformers_weights": "b.safetensors"}, "transformers_weights is 'b.safe"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files is set"),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(name, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tiny(name).edited(tmp_path, **changes).load()


def test_a_quantization_inside_a_text_config_is_refused_by_name(tmp_path):
    text = tiny("llama").reference.config.to_dict()
    text["quantization_config"] = {"quant_method": "awq"}
    with pytest.raises(InputError, match="text_config: the weights are quantised with awq"):
        tiny("llama").edited(tmp_path, model_type="llava", text_config=text).load()


@pytest.mark.parametrize("name", ["qwen3_yarn", "gemma3"])
def test_a_ropes_key_that_transformers_ignores_too_gets_a_warning(name, tmp_path):
    rope = tiny(name).reference.config.rope_parameters | {"attn_factor": 0.5}
    checkpoint = tiny(name).edited(tmp_path, rope_parameters=rope)
    checkpoint.reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="rope_parameters: attn_factor has no effect"):
        model = checkpoint.load()
    checkpoint.assert_exact(new_generator(model, random_tokens(30)))


def test_yarn_reaches_its_factor_times_a_top_level_original_length(tmp_path):
    checkpoint = tiny("qwen3_yarn").edited(tmp_path, **{ORIGINAL: 4096})
    assert checkpoint.load().context_length == 4 * 4096
