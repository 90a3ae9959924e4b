import json
import re

import gguf
import pytest
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

import kvext
from kvext.loading.gguf.stops import stop_ids
from tests import llama_cpp_source
from tests.checkpoints import SMOL_135M, hub_folder
from tests.gguf_form import finish
from tests.loading.gguf_files import characters
from tests.text.vocabularies import hard_texts, trained

MESSAGES = [{"role": "user", "content": "Hi"}]


def tokenizer_of(tmp_path, *changes, family="llama"):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", family)
    for change in changes:
        change(writer)
    finish(writer)
    return kvext.Tokenizer(tmp_path / "vocabulary.gguf")


def smol_vocabulary(pre):
    def write(writer):
        definition = json.loads((hub_folder(SMOL_135M) / "tokenizer.json").read_bytes())
        ids, n_special = definition["model"]["vocab"], len(definition["added_tokens"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list([*sorted(ids, key=ids.get), "[PAD49152]"])
        writer.add_token_types([3] * n_special + [1] * (len(ids) - n_special) + [5])
        gguf.SpecialVocab(hub_folder(SMOL_135M), load_merges=True).add_to_gguf(writer, quiet=True)

    return write


def sentencepiece_vocabulary(*control):
    def write(writer):
        source = trained()
        ids = range(source.vocab_size())
        kinds = {2: source.is_unknown, 3: source.is_control, 6: source.is_byte}
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*map(source.id_to_piece, ids), *control])
        writer.add_token_scores([*map(source.get_score, ids), *[0.0] * len(control)])
        found = [next((kind for kind, test in kinds.items() if test(i)), 1) for i in ids]
        writer.add_token_types(found + [3] * len(control))
        writer.add_bos_token_id(source.bos_id())
        writer.add_eos_token_id(source.eos_id())

    return write


@pytest.mark.hub
def test_a_byte_level_vocabulary_and_its_template_equal_their_source(tmp_path):
    tokenizer = tokenizer_of(tmp_path, smol_vocabulary("smollm"))
    source = transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL_135M))
    prompt = source.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert tokenizer.apply_chat_template(MESSAGES) == prompt
    own = kvext.Tokenizer(hub_folder(SMOL_135M))
    for text in [prompt, *hard_texts()]:
        ids = tokenizer.encode(text).tolist()
        assert ids == own.encode(text).tolist()
        assert tokenizer.decode(ids) == source.decode(ids, skip_special_tokens=True)
    assert tokenizer.bos_token_id == 1
    ends = source.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>", "<reponame>"])
    assert tokenizer.eos_token_ids.tolist() == ends


@pytest.mark.hub
@pytest.mark.parametrize("pre", ["gpt-2", "qwen2", "qwen35", "dbrx"])
def test_each_splitting_equals_that_of_transformers(pre, tmp_path):
    tokenizer = tokenizer_of(tmp_path, smol_vocabulary(pre))
    model = json.loads((hub_folder(SMOL_135M) / "tokenizer.json").read_bytes())["model"]
    kinds = {"qwen2": transformers.Qwen2Tokenizer, "qwen35": transformers.Qwen3_5Tokenizer}
    kind = kinds.get(pre, transformers.GPT2Tokenizer)
    merges = [tuple(merge.split(" ")) for merge in model["merges"]]
    source = kind(vocab=model["vocab"], merges=merges).backend_tokenizer
    if pre == "dbrx":
        from tokenizers import Regex, pre_tokenizers

        split = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        source.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    for text in [*hard_texts(), "e\N{COMBINING ACUTE ACCENT} q\N{COMBINING TILDE}s हिन्दी"]:
        assert tokenizer.encode(text).tolist() == source.encode(text).ids


def test_a_sentencepiece_vocabulary_equals_its_source(tmp_path):
    tokenizer = tokenizer_of(tmp_path, sentencepiece_vocabulary())
    tokenizer.update_options(add_special_tokens=True)
    for text in hard_texts():
        ids = tokenizer.encode(text).tolist()
        assert ids == trained().encode(text, add_bos=True)
        assert tokenizer.decode(ids) == text


def test_phi3s_turns_end_at_their_own_token_which_takes_the_line_break(tmp_path):
    vocabulary = sentencepiece_vocabulary("<|assistant|>", "<|end|>")
    tokenizer = tokenizer_of(tmp_path, vocabulary, family="phi3")
    assert tokenizer.eos_token_ids.tolist() == [2, 801]
    assert tokenizer.encode("<|end|>\n<|assistant|>\n").tolist() == [801, 800]


def test_gpt_oss_goes_on_after_its_reasoning(tmp_path):
    vocabulary = sentencepiece_vocabulary("<|end|>", "<|return|>", "<|call|>", "<|endoftext|>")
    assert tokenizer_of(tmp_path, vocabulary).eos_token_ids.tolist() == [2, 801, 802, 803]


@pytest.mark.parametrize(
    ("control", "keys", "expected"),
    [
        (["<a>", "<b>"], {"eot": 801, "eom": 800}, [2, 801, 800]),
        (["<a>", "<|im_end|>"], {"eot": 800}, [2, 800, 801]),
        (["<|fim_pad|>", "<|file_sep|>"], {}, [2, 800, 801]),
        (["<|fim_pad|>", "<a>"], {"fim_pad": 801}, [2, 801]),
        (["<|end|>", "<|calls|>", "<|flush|>"], {}, [2, 801, 802]),
        (["<|end|>", "<|call|>"], {}, [2, 800, 801]),
        (["<a>"], {"eot": 2**32 - 1}, [2]),
    ],
)
def test_keys_and_spellings_combine_into_stop_ids(control, keys, expected, tmp_path):
    def name_ids(writer):
        for name, index in keys.items():
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", index)

    tokenizer = tokenizer_of(tmp_path, sentencepiece_vocabulary(*control), name_ids)
    assert tokenizer.eos_token_ids.tolist() == expected


@pytest.mark.hub
def test_each_spelling_that_ends_a_reply_in_llama_cpps_source_does_here():
    source = (llama_cpp_source.root() / "src" / "llama-vocab.cpp").read_text("utf-8")
    ends, others = set(), set()
    # Each list of spellings is a condition, and the statement that it guards says what they are.
    for condition, statement in re.findall(r"if \(false\n(.+?)\) \{\s+(\w+)", source, re.DOTALL):
        is_end = re.fullmatch("special_(eog|eot|eom|fim_pad|fim_rep|fim_sep)_ids?", statement)
        (ends if is_end else others).update(re.findall(r't\.first == "(.+?)"', condition))
    assert "<end_of_turn>" in ends
    assert "<|fim_prefix|>" in others
    assert {token for token in ends | others if stop_ids([token], lambda name: [])} == ends


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("llama-spm", "</s>"),
        ("phi-3", "<|endoftext|> </s> <|end|>"),
        ("gpt-2", "<|endoftext|>"),
        ("refact", "<|endoftext|> <fim_pad> <reponame>"),
        ("starcoder", "<|endoftext|> <fim_pad>"),
        pytest.param("llama-bpe", "<|end_of_text|> <|eot_id|>", marks=pytest.mark.slow),
        pytest.param("qwen2", "<|endoftext|> </s> <|im_end|>", marks=pytest.mark.slow),
        pytest.param("gemma-4", "<eos> <|tool_response> <turn|>", marks=pytest.mark.slow),
    ],
)
def test_a_published_vocabulary_gives_the_ids_that_llama_cpp_is_tested_on(name, ends):
    path = llama_cpp_source.root() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = kvext.Tokenizer(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        assert tokenizer.encode(text).tolist() == list(map(int, line.split())), text
    tokenizer.update_options(skip_special_tokens=False)
    assert {tokenizer.decode([index]) for index in tokenizer.eos_token_ids} == set(ends.split())


@pytest.mark.parametrize(
    ("adds_bos", "start", "expected"),
    [
        (True, "", "<s>Hi"),
        (True, "{{ bos_token }}", "<s>Hi"),
        (False, "", "Hi"),
        (False, "{{ bos_token }}", "<s>Hi"),
    ],
)
def test_a_chat_has_one_bos_if_the_file_or_its_template_asks(adds_bos, start, expected, tmp_path):
    def write(writer):
        writer.add_add_bos_token(adds_bos)
        writer.add_chat_template(start + "{{ messages[0].content }}")

    assert tokenizer_of(tmp_path, characters, write).apply_chat_template(MESSAGES) == expected


def test_a_template_for_tools_is_used(tmp_path):
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    tokenizer = tokenizer_of(tmp_path, characters, lambda w: w.add_chat_template(templates))
    assert [tokenizer.apply_chat_template(MESSAGES, tools=x) for x in (None, [{}])] == ["a", "b"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.add_tokenizer_pre("falcon"), "pre is 'falcon', but kvext implements only"),
        (lambda w: w.kv_data[0].pop("tokenizer.ggml.pre"), "pre is missing"),
        (lambda w: w.add_tokenizer_model("bert"), "model is 'bert'"),
        (lambda w: w.add_tokenizer_model("none"), "holds no tokenizer"),
        (lambda w: w.add_token_merges(["a z"]), "merges 'a' and 'z'"),
        (lambda w: w.add_remove_extra_whitespaces(True), "remove_extra_whitespaces is set"),
        (lambda w: w.add_precompiled_charsmap(b"map"), "precompiled_charsmap is set"),
        (lambda w: w.add_bool("tokenizer.ggml.normalizer.lowercase", True), "lowercase is set"),
        (lambda w: w.add_token_types([1]), "1 entries for 131 tokens"),
    ],
)
def test_a_tokenizer_is_never_guessed(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tokenizer_of(tmp_path, characters, change)
