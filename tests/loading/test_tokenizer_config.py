"""The files beside tokenizer.json. The oracle is transformers' AutoTokenizer on the same folder."""

import functools
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import kvext
from kvext.nn.families import FAMILIES
from tests.checkpoints import GRANITE_350M, SMOL_135M, new_folder
from tests.text.vocabularies import hard_texts

CONFIG = "tokenizer_config.json"
MAP = "special_tokens_map.json"
ADDED = "added_tokens.json"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<pad>", "<bos>", "<eos>", "<mask>"]
TEXTS = ["the name", " the name", "a </s> the</s>name", "the <new> name<new>s , The é 日本 ."]
KEYS = "bos_token", "eos_token", "unk_token", "pad_token", "image_token"
TEMPLATE = "|".join("{{ " + key + " }}" for key in KEYS)
MESSAGES = [{"role": "user", "content": "a"}]


@functools.cache
def definition(kind):
    """Train a small tokenizer, with the steps of Llama 2's, GPT-2's or BERT's tokenizer.json."""
    if kind == "wordpiece":
        tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        special = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]
        trainer = trainers.WordPieceTrainer(special_tokens=special, initial_alphabet=["日", "本"])
    elif kind == "bytes":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet)
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=list("".join(TEXTS)))
    trainer.show_progress = False
    tokenizer.train_from_iterator([*topics["assert"].splitlines(), "the name"], trainer)
    if kind == "pieces":
        tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
        tokenizer.decoder = decoders.Sequence(steps)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return tokenizer.to_str()


def folder_of(kind, files, model_type="llama"):
    folder = new_folder()
    (folder / "tokenizer.json").write_text(definition(kind), "utf-8")
    for name, values in ({"config.json": {"model_type": model_type}} | files).items():
        (folder / name).write_text(json.dumps(values))
    return folder


def ours(source, texts=TEXTS):
    """Return the texts' ids, those of the ids that are special, and a template's variables."""
    tokenizer = kvext.Tokenizer(source)
    tokenizer.update_options(add_special_tokens="true")
    ids = [tokenizer.encode(text).tolist() for text in texts]
    tokenizer.update_options(skip_special_tokens="true")
    skipped = {token for row in ids for token in row if not tokenizer.decode([token, token])}
    template = TEMPLATE + "{{ messages[0].content }}"
    return ids, skipped, tokenizer.apply_chat_template(MESSAGES, template_str=template)


def oracle(source, texts=TEXTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = [tokenizer.encode(text) for text in texts]
    used = {token for row in ids for token in row}
    skipped = {token for token in used if not tokenizer.decode([token, token], True)}
    template = TEMPLATE + "{{ messages[0].content }}"
    return (
        ids,
        skipped,
        tokenizer.apply_chat_template(MESSAGES, None, None, template, tokenize=False),
    )


def listed(content, index=2, **flags):
    return {"added_tokens_decoder": {index: {"content": content, "normalized": False} | flags}}


_LLAMA = {"tokenizer_class": "LlamaTokenizer"}
# For each case: the kind of vocabulary, the config that it starts from, a file, and its new keys.
CASES = {
    "class": ("pieces", {}, CONFIG, {"tokenizer_class": "LlamaTokenizerFast"}),
    "class in config.json": ("pieces", {}, "config.json", _LLAMA | {"model_type": "llama"}),
    "legacy": ("pieces", _LLAMA, CONFIG, {"legacy": True}),
    "no first space": ("pieces", _LLAMA, CONFIG, {"add_prefix_space": False, "legacy": True}),
    "first space": (
        "bytes",
        {"tokenizer_class": "GPT2Tokenizer"},
        CONFIG,
        {"add_prefix_space": True},
    ),
    "no default token": ("pieces", _LLAMA, CONFIG, {"bos_token": None}),
    "rstrip": ("bytes", {}, CONFIG, listed("</s>", special=True, rstrip=True)),
    "lstrip": ("bytes", {}, CONFIG, listed("</s>", special=True, lstrip=True)),
    "single_word": ("bytes", {}, CONFIG, listed("</s>", special=True, single_word=True)),
    "listed token": ("bytes", {}, CONFIG, listed("<new>", 9999)),
    "listed and named": ("bytes", listed("<new>", 9999), CONFIG, {"eos_token": "<new>"}),
    "named token": ("bytes", {}, CONFIG, {"pad_token": "<new>"}),
    "named object": (
        "bytes",
        {},
        CONFIG,
        {"eos_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}},
    ),
    "model's own name": ("bytes", {}, CONFIG, {"image_token": "<new>"}),
    "extra names": ("bytes", {}, CONFIG, {"extra_special_tokens": {"image_token": "<new>"}}),
    "extra list": ("bytes", {}, CONFIG, {"extra_special_tokens": ["<new>"]}),
    "additional list": ("bytes", {}, CONFIG, {"additional_special_tokens": ["<new>", "name"]}),
    "map wins": ("bytes", {"eos_token": "</s>"}, MAP, {"eos_token": "<new>"}),
    "map's object": ("bytes", {}, MAP, {"bos_token": {"content": "<new>", "rstrip": True}}),
    "map's list": ("bytes", {}, MAP, {"additional_special_tokens": ["<new>"]}),
    "added_tokens.json": ("bytes", {}, ADDED, {"<new>": 9999, "name<": 9998}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_key_has_the_effect_that_it_has_in_transformers(case):
    kind, config, file, keys = CASES[case]
    before = {CONFIG: config}
    folder = folder_of(kind, before | {file: before.get(file, {}) | keys})
    assert ours(folder) == oracle(folder) != oracle(folder_of(kind, before))


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("pieces", {CONFIG: {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"}}),
        ("bytes", {CONFIG: {"add_bos_token": True, "bos_token": "<s>"}}),
        ("pieces", {CONFIG: {"add_prefix_space": False, "legacy": False, "do_lower_case": True}}),
        ("bytes", {CONFIG: _LLAMA | {"legacy": True}}),  # as DeepSeek's files have
        ("bytes", {CONFIG: {"clean_up_tokenization_spaces": True, "model_max_length": 2}}),
        ("bytes", {CONFIG: {"split_special_tokens": False, "pad_token": None}}),
        ("bytes", {CONFIG: listed("</s>", special=True), MAP: {"eos_token": "<new>"}}),
        ("bytes", {CONFIG: listed("</s>", special=True), ADDED: {"<new>": 9999}}),
    ],
    ids=str,
)
def test_a_key_that_transformers_ignores_is_ignored(kind, files):
    folder = folder_of(kind, files)
    assert ours(folder) == oracle(folder)
    assert ours(folder)[0] == ours(folder_of(kind, {}))[0]


@pytest.mark.parametrize(
    "model_type", sorted({*FAMILIES, "gemma3", "llava", "mistral3", "qwen3_5"})
)
def test_the_model_type_picks_the_class_as_in_transformers(model_type):
    # Only some classes read add_prefix_space, and each has its own default tokens.
    for keys in {}, {"tokenizer_class": "GPT2Tokenizer"}:
        folder = folder_of("bytes", {CONFIG: keys | {"add_prefix_space": True}}, model_type)
        assert ours(folder, ["the"]) == oracle(folder, ["the"])


@pytest.mark.parametrize(
    "keys", [{"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}]
)
def test_berts_keys_set_its_normalizer(keys):
    def encoded(read, keys):
        folder = folder_of("wordpiece", {CONFIG: {"tokenizer_class": "BertTokenizer"} | keys})
        return read(folder, ["The é 日本"])[0][0]

    # tokenizer.json does not put [CLS] and [SEP] around a text, as that class does.
    assert encoded(ours, keys) == encoded(oracle, keys)[1:-1] != encoded(ours, {})


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("bytes", {"split_special_tokens": True}, "is True, which kvext does not implement"),
        ("bytes", {"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "is .*does not implement"),
        (
            "bytes",
            {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True},
            "is True",
        ),
        ("wordpiece", {"clean_up_tokenization_spaces": True}, "is True"),
        ("pieces", {"legacy": "false"} | _LLAMA, "is 'false', but must be true or false"),
        ("bytes", {"added_tokens_decoder": {"x": {}}}, ": the key 'x' is no token id"),
        ("bytes", {"added_tokens_decoder": {"5": {}}}, ", 5: content is missing"),
        ("bytes", {"added_tokens_decoder": {"5": None}}, ": '5' is null"),
        ("bytes", {"additional_special_tokens": [5]}, r"\[0\] is 5, but must be a string"),
        ("bytes", {"additional_special_tokens": "<new>"}, "is '<new>', but must be a list"),
        ("bytes", {"eos_token": ["</s>"]}, "is .*, but must be a string"),
    ],
    ids=str,
)
def test_a_key_that_is_malformed_or_not_implemented_is_named(kind, keys, message):
    with pytest.raises(ValueError, match=f"{CONFIG} in .*{next(iter(keys))} ?{message}"):
        kvext.Tokenizer(folder_of(kind, {CONFIG: keys}))


def test_an_added_token_without_an_id_is_named():
    with pytest.raises(ValueError, match=f"{ADDED} in .*'<new>' is null"):
        kvext.Tokenizer(folder_of("bytes", {ADDED: {"<new>": None, "<other>": 9999}}))


def test_an_eos_that_only_special_tokens_map_names_is_a_stop_id():
    config = {"model_type": "llama", "vocab_size": 999, "eos_token_id": 2}
    folder = folder_of("bytes", {"config.json": config, MAP: {"eos_token": "<eos>"}})
    expected = transformers.AutoTokenizer.from_pretrained(folder).eos_token_id
    assert kvext.Tokenizer(folder).eos_token_ids.tolist() == [2, expected]


def test_the_template_comes_from_the_first_file_that_has_one():
    names = CONFIG, "processor_config.json", "chat_template.json"
    content = "{{ messages[0].content }}"
    folder = folder_of("bytes", {name: {"chat_template": name + content} for name in names})
    (folder / "chat_template.jinja").write_text("chat_template.jinja" + content)
    for name in "chat_template.jinja", *names:
        assert kvext.Tokenizer(folder).apply_chat_template(MESSAGES) == name + "a"
        (folder / name).unlink()


def copied(repository, names, **config):
    """Return a folder with those published files, and a config.json with those keys."""
    folder = new_folder()
    for name in names:
        (folder / name).write_bytes(Path(hf_hub_download(repository, name)).read_bytes())
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("repository", [SMOL_135M, SMOL_VLM, GRANITE_350M, "openai-community/gpt2"])
def test_published_files_give_transformers_ids(repository):
    texts = [*hard_texts(50), "a <|endoftext|> b<|im_end|>\n<image> <|end_of_text|> <tool_call>"]
    if repository in (SMOL_135M, SMOL_VLM):  # The next test has the texts that are left out here.
        texts = [text for text in texts if not re.search(r"\s\s\d|\s²", text)]
    found = ours(repository, texts)
    assert found == oracle(Path(hf_hub_download(repository, "config.json")).parent, texts)


@pytest.mark.hub
def test_a_byte_level_class_does_not_replace_how_tokenizer_json_splits_words():
    """transformers' GPT2Tokenizer drops the step that splits off SmolLM2's digits."""
    published = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL_135M, "tokenizer.json"))
    texts = ["a\n\n2. b", *hard_texts(50)]
    assert ours(SMOL_135M, texts)[0] == [published.encode(text).ids for text in texts]


@pytest.mark.hub
def test_a_published_chat_template_json_is_read():
    folder = copied(SMOL_VLM, ["tokenizer.json", "chat_template.json"], model_type="idefics3")
    template = json.loads((folder / "chat_template.json").read_bytes())["chat_template"]
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello."}]}]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    assert "Hello." in expected
    assert kvext.Tokenizer(folder).apply_chat_template(messages) == expected


@pytest.mark.hub
@pytest.mark.slow
def test_fix_mistral_regex_splits_words_as_in_transformers():
    # transformers applies the key only to a vocabulary of over 100,000 tokens, as Granite's is.
    folder = copied(GRANITE_350M, ["tokenizer.json"], model_type="mistral")
    texts = hard_texts(50)
    before = ours(folder, texts)
    (folder / CONFIG).write_text('{"fix_mistral_regex": true}')
    assert ours(folder, texts) == oracle(folder, texts) != before
