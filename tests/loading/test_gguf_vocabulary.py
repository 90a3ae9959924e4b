import json

import gguf
import pytest
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

import kvext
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
        writer.add_token_list([*sorted(ids, key=ids.get), "[PAD]"])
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
    assert (tokenizer.bos_token_id, tokenizer.eos_token_ids.tolist()) == (1, [2, 0])


@pytest.mark.hub
@pytest.mark.parametrize("pre", ["gpt-2", "qwen2", "dbrx"])
def test_each_splitting_equals_that_of_transformers(pre, tmp_path):
    tokenizer = tokenizer_of(tmp_path, smol_vocabulary(pre))
    model = json.loads((hub_folder(SMOL_135M) / "tokenizer.json").read_bytes())["model"]
    kind = transformers.Qwen2Tokenizer if pre == "qwen2" else transformers.GPT2Tokenizer
    merges = [tuple(merge.split(" ")) for merge in model["merges"]]
    source = kind(vocab=model["vocab"], merges=merges).backend_tokenizer
    if pre == "dbrx":
        from tokenizers import Regex, pre_tokenizers

        split = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        source.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    for text in hard_texts():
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
        (lambda w: w.add_token_types([1]), "1 entries for 131 tokens"),
    ],
)
def test_a_tokenizer_is_never_guessed(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tokenizer_of(tmp_path, characters, change)
