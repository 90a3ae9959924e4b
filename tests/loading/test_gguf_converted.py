"""Tests on files from llama.cpp's own converter."""

import pytest
import transformers

import kvext
from kvext.loading.gguf.families import GGUF_FAMILIES
from kvext.loading.gguf.header import read_header
from kvext.loading.gguf.reader import read_gguf
from kvext.loading.source import Source
from kvext.ops.quantized import QuantizedWeight
from tests.checkpoints import (
    GRANITE_350M,
    NO_EOS,
    THRESHOLD,
    generate,
    hub_folder,
    mean_kl,
    new_generator,
    random_tokens,
)
from tests.editing.machine import edit_at_random
from tests.loading.converted import CASES, GENERATION, SAMPLING, converted, granites_vocabulary
from tests.text.vocabularies import hard_texts

pytestmark = pytest.mark.hub

EXACT = [name for name, case in CASES.items() if "--outtype" not in case.options]
MESSAGES = [{"role": "user", "content": "a"}]


def header_of(name):
    source = Source(converted(name).folder)
    return source, read_header(source, source.gguf)


@pytest.mark.parametrize("name", EXACT)
def test_each_family_matches_the_oracle_across_the_threshold(name):
    checkpoint = converted(name)
    generator = new_generator(checkpoint.load(), random_tokens(THRESHOLD), **NO_EOS)
    checkpoint.assert_exact(generator)
    generate(generator, 2)
    checkpoint.assert_exact(generator)


def test_the_cases_cover_each_architecture():
    found = {header_of(name)[1].metadata.text("general.architecture") for name in EXACT}
    assert found == GGUF_FAMILIES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma4"])
def test_random_edits_and_faults_leave_a_file_exact(name, each_device):
    edit_at_random(each_device, 3 if each_device == "cpu" else 1, converted(name))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3_5_q8", "blk.0.ssm_out.weight"),  # whose inputs are reordered
        ("qwen3_5_moe_q8", "blk.0.ffn_down_shexp.weight"),
        ("gemma4_q8", "per_layer_token_embd.weight"),
    ],
)
def test_a_quantised_file_stays_so_and_is_close_to_its_source(name, tensor, each_device):
    assert isinstance(read_gguf(*header_of(name)).tensors[tensor], QuantizedWeight)
    checkpoint = converted(name)
    tokens = random_tokens(20)
    generator = new_generator(checkpoint.load(each_device, "auto"), tokens)
    assert mean_kl(checkpoint.all_logits(tokens), generator.get_output("logits")[0]) < 1e-2


def test_granite_4_lists_its_kv_heads_by_layer():
    metadata = header_of("granite4")[1].metadata
    assert metadata.values["granite.attention.head_count_kv"] == [1, 1]


def test_gemma_3_stops_at_the_end_of_its_turn_which_no_key_names():
    metadata = header_of("gemma3")[1].metadata
    assert metadata.values["tokenizer.ggml.eos_token_id"] == 1
    assert "tokenizer.ggml.eot_token_id" not in metadata
    model = converted("gemma3").load()
    end_of_turn = kvext.Tokenizer(model).to_token_id("<end_of_turn>")
    [result] = model.generate_many([{"messages": MESSAGES}], logit_bias={end_of_turn: 99})
    assert result.stop_reason == "eos"
    assert result.text == ""


def test_a_chat_gets_the_bos_that_its_template_lacks():
    tokenizer = kvext.Tokenizer(converted("gemma3").folder)
    ids = tokenizer.encode("<bos><start_of_turn>a<end_of_turn><start_of_turn>").tolist()
    assert ids.count(tokenizer.bos_token_id) == 1
    assert tokenizer.encode_chat(MESSAGES).tolist() == ids


def test_sampling_defaults_and_suppressed_ids_survive_conversion():
    model = converted("gemma4_unified").load()
    assert SAMPLING.items() <= kvext.GeneratorParams(model).get_search_options().items()
    generator = new_generator(model, [5], **NO_EOS)
    assert not set(generate(generator, 20)) & set(GENERATION["suppress_tokens"])


def test_granite_4s_own_tokenizer_and_template_survive_conversion():
    tokenizer = kvext.Tokenizer(granites_vocabulary())
    source = transformers.AutoTokenizer.from_pretrained(hub_folder(GRANITE_350M))
    prompt = source.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert tokenizer.apply_chat_template(MESSAGES) == prompt
    for text in [prompt, *hard_texts()]:
        assert tokenizer.encode(text).tolist() == source.encode(text)
    assert tokenizer.eos_token_ids[0] == source.eos_token_id
