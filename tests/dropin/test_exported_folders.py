import json
import shutil
import sys

import numpy as np
import pytest

import kvext
from tests import peer
from tests.checkpoints import THRESHOLD, generate, mean_kl, new_generator, random_tokens, tiny
from tests.dropin.exports import exported

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    "name",
    [
        "llama_tied",
        "llama_biased",
        "llama3",
        "mistral",
        "qwen2",
        "qwen2_windowed",
        "qwen3",
        "phi3_4k",
        "phi3_128k",
        "phi4_mini",
    ],
)
def test_an_fp32_export_matches_the_oracle_across_the_threshold(name, each_device):
    checkpoint = exported(name)
    generator = new_generator(checkpoint.load(each_device), random_tokens(THRESHOLD), min_length=99)
    checkpoint.assert_exact(generator)
    generate(generator, 2)
    checkpoint.assert_exact(generator)
    generator.rewind_to(30)
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["llama_tied", "mistral", "qwen2", "qwen3", "phi3_128k"])
def test_an_fp16_export_is_off_only_by_its_rounded_rope_tables(name, provider):
    checkpoint, tokens = exported(name, "fp16", provider), random_tokens(THRESHOLD + 5)
    generator = new_generator(checkpoint.load(), tokens)
    for length in len(tokens), THRESHOLD:
        generator.rewind_to(length)
        assert mean_kl([checkpoint.logits(tokens[:length])], generator.get_logits()[0]) < 1e-4


@pytest.mark.parametrize(
    ("name", "provider", "options"),
    [("phi3_4k", "dml", ""), ("mistral", "cpu", "windowed_kv_cache=false")],
)
def test_a_window_that_only_the_config_beside_an_export_has_is_applied(
    name, provider, options, tmp_path
):
    checkpoint, tokens = exported(name, "fp16", provider, options), random_tokens(THRESHOLD + 5)
    shutil.copytree(checkpoint.folder, tmp_path, dirs_exist_ok=True)

    def divergence():
        generator = new_generator(kvext.Model(tmp_path, device="cpu", dtype="float32"), tokens)
        return mean_kl([checkpoint.logits(tokens)], generator.get_logits()[0])

    assert divergence() > 1e-2
    shutil.copy(tiny(name).folder / "config.json", tmp_path)
    assert divergence() < 1e-4


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("phi3_4k", {"sliding_window": 5}),  # Its genai_config.json notes the window, and wins.
        ("llama_tied", {"sliding_window": 5}),
        ("phi3_128k", {"sliding_window": 262144}),
        ("phi3_128k", {"sliding_window": None}),
        ("phi3_128k", {}),
    ],
)
def test_any_other_config_beside_an_export_changes_nothing(name, config, tmp_path):
    shutil.copytree(exported(name).folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = kvext.Model(tmp_path, device="cpu", dtype="float32")
    assert model.core.fingerprint == exported(name).load().core.fingerprint


@pytest.mark.parametrize(
    ("provider", "options"), [("dml", ""), ("webgpu", "enable_webgpu_graph=true")]
)
def test_two_regimes_in_one_table_are_told_apart(provider, options):
    checkpoint, tokens = (
        exported("phi3_128k", "fp16", provider, options),
        random_tokens(THRESHOLD + 1),
    )
    generator = new_generator(checkpoint.load(), tokens)
    for length in len(tokens), THRESHOLD:
        generator.rewind_to(length)
        assert mean_kl([checkpoint.logits(tokens[:length])], generator.get_logits()[0]) < 1e-4


@pytest.mark.parametrize(
    ("precision", "provider", "option"),
    [
        ("fp32", "cpu", "exclude_embeds=true"),
        ("fp32", "cpu", "exclude_lm_head=true"),
        ("fp16", "cuda", "use_paged_attention=true"),
        ("int4", "cuda", "matmulnbits_weights_prepacked=1"),
    ],
)
def test_an_option_that_we_cannot_run_is_named(precision, provider, option):
    with pytest.raises(ValueError, match=f"export it without {option.partition('=')[0]}"):
        exported("qwen3_wide", precision, provider, option).load()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(exported("llama_biased").folder, tmp_path / "model")


def edit_graph(folder, change):
    import onnx

    model = onnx.load(folder / "model.onnx", load_external_data=False)
    change(model.graph, onnx.helper)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def node(graph, name):
    return next(node for node in graph.node if node.name == f"/model/layers.1/{name}")


def other_activation(graph, helper):
    node(graph, "mlp/act_fn/Sigmoid").op_type = "Tanh"


def capped_scores(graph, helper):
    node(graph, "attn/GroupQueryAttention").attribute.append(
        helper.make_attribute("smooth_softmax", 1)
    )


def scaled_embedding(graph, helper):
    gather = next(node for node in graph.node if node.name == "/model/embed_tokens/Gather")
    graph.node.append(helper.make_node("Mul", ["plain", "plain"], list(gather.output), "scaling"))
    gather.output[0] = "plain"


def parallel_residual(graph, helper):
    node(graph, "post_attention_layernorm/SkipLayerNorm").input[0] = (
        "/model/embed_tokens/Gather/output_0"
    )


def missing_input(graph, helper):
    del node(graph, "mlp/Mul").input[1]


def window_of_nan(graph, helper):
    attention = node(graph, "attn/GroupQueryAttention")
    attention.attribute.insert(0, helper.make_attribute("local_window_size", float("nan")))


def negative_size(graph, helper):
    for tensor in graph.initializer:
        tensor.dims[0] *= -1 if "down_proj" in tensor.name else 1


def offset_of_text(graph, helper):
    for tensor in graph.initializer:
        if "down_proj" in tensor.name:
            tensor.external_data.add(key="offset", value="x")


def rewired(name, index, value):
    def change(graph, helper):
        next(node for node in graph.node if node.name.endswith(name)).input[index] = value

    return change


def constant(name, index, *values):
    def change(graph, helper):
        rewired(name, index, "changed")(graph, helper)
        graph.initializer.append(helper.make_tensor("changed", 7, [len(values)], values))

    return change


def other_domain(graph, helper):
    node(graph, "mlp/act_fn/Sigmoid").domain = "theirs"


def windowed_mask(graph, helper):
    """It hides all but the last 100 keys, so it does nothing to a short row."""
    for name, values in ("start", [-100]), ("end", [2**62]), ("axis", [1]):
        graph.initializer.append(helper.make_tensor(name, 7, [1], values))
    graph.node.append(
        helper.make_node("Slice", ["attention_mask", "start", "end", "axis"], ["last"])
    )
    rewired("attn_mask_subgraph/ReduceSum", 0, "last")(graph, helper)


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        (["llama_biased"], windowed_mask, "is not the row's length less one"),
        (["llama_biased"], constant("attn_mask_subgraph/Gather", 1, 0), "is not the row's length"),
        (
            ["llama_biased"],
            rewired("GroupQueryAttention", 3, "past_key_values.1.key"),
            "not layer 0's",
        ),
        (["llama_biased"], other_domain, "its domain is 'theirs'"),
        (["phi3_128k"], rewired("Greater", 0, "input_ids"), "is not whether the row is longer"),
        (
            ["phi3_128k", "fp16", "dml"],
            constant("pos_ids_reformat/Mul", 1, 3),
            "not the tokens' positions",
        ),
        (
            ["qwen3", "fp16"],
            rewired("k_rotary/RotaryEmbedding", 1, "input_ids"),
            "not the tokens' positions",
        ),
        (["qwen3", "fp16"], constant("input_ids_subgraph/Add_2", 1, 2), "not plainly causal"),
        (["qwen3", "fp16"], constant("reformat/Tile", 1, 1, 4, 2**20, 2**20), "too large"),
        (["qwen3", "fp16"], constant("repeat_kv/Unsqueeze_5", 1, 1), "Expand"),
        (["qwen3", "fp16"], constant("q_norm/Reshape_1", 1, 0, -1, 64), "rows of 128"),
    ],
)
def test_no_mask_position_or_shape_is_taken_on_trust(recipe, change, message, tmp_path):
    edit_graph(shutil.copytree(exported(*recipe).folder, tmp_path / "model"), change)
    with pytest.raises(ValueError, match=message):
        kvext.Model(tmp_path / "model", "cpu")


def moved(location):
    def change(graph, helper):
        for tensor in graph.initializer:
            tensor.external_data[0].value = location

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (other_activation, "Tanh node /model/layers.1/mlp/act_fn/Sigmoid"),
        (capped_scores, "node /model/layers.1/attn/GroupQueryAttention: its smooth_softmax is 1"),
        (scaled_embedding, "Mul node scaling"),
        (parallel_residual, "layers.1/post_attention_layernorm.* residual stream"),
        (missing_input, "the graph is malformed"),
        (window_of_nan, "its local_window_size is nan"),
        (negative_size, r"down_proj.* has shape \[-"),
        (offset_of_text, "the graph is malformed"),
        (moved("a" * 5000), "has no aaa"),
        (moved("../other.data"), "outside the model's folder"),
        (moved("absent.data"), "has no absent.data"),
    ],
)
def test_a_graph_that_we_do_not_recognise_is_refused_by_node(folder, change, message):
    shutil.copy(folder / "model.onnx.data", folder.parent / "other.data")
    edit_graph(folder, change)
    with pytest.raises(ValueError, match=message):
        kvext.Model(folder)


def test_an_absolute_path_to_the_data_is_refused(folder):
    edit_graph(folder, moved(str(folder / "model.onnx.data")))
    with pytest.raises(ValueError, match="outside the model's folder"):
        kvext.Model(folder)


def test_a_link_may_lead_out_only_to_where_the_graph_is(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for name in ("model.onnx.data", "model.onnx"):
        (folder / name).symlink_to((folder / name).rename(tmp_path / "blobs" / name))
        if name == "model.onnx.data":
            with pytest.raises(ValueError, match="link that leads outside"):
                kvext.Model(folder)
    assert kvext.Model(folder).type == "llama"


SHARED, OWN = f"blobs/ab/ab{'0' * 62}", "models--org--repo/blobs/1"


@pytest.mark.parametrize(
    ("graph", "data", "opens"),
    [
        (OWN, SHARED, True),
        (SHARED, OWN, True),
        (SHARED, SHARED.replace("ab", "cd"), True),
        (OWN, OWN.replace("repo", "other"), False),
        (OWN, f"elsewhere/{SHARED}", False),
        (OWN, "blobs/ab/secret", False),
    ],
)
def test_links_may_lead_into_the_hubs_shared_store(folder, tmp_path, graph, data, opens):
    snapshot = shutil.copytree(folder, tmp_path / "models--org--repo/snapshots/0/cpu")
    for name, place in ("model.onnx", graph), ("model.onnx.data", data):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to((snapshot / name).rename(tmp_path / place))
    if opens:
        assert kvext.Model(snapshot).type == "llama"
    else:
        with pytest.raises(ValueError, match="link that leads outside"):
            kvext.Model(snapshot)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_file_cut_short_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-1001])
    with pytest.raises(ValueError, match=f"{name} in .* is damaged or cut short"):
        kvext.Model(folder)


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ({"decoder": {"num_hidden_layers": 1}}, "the config has only 1 layers"),
        ({"decoder": {"num_attention_heads": 6}}, "its num_heads is 3"),
        ({"context_length": 9000}, "must cover 9000 positions"),
    ],
)
def test_a_config_at_odds_with_its_graph_is_refused(folder, overlay, message):
    config = kvext.Config(folder)
    config.overlay(json.dumps({"model": overlay}))
    with pytest.raises(ValueError, match=message):
        kvext.Model(config)


def test_it_needs_onnx_and_not_onnxruntime(monkeypatch):
    folder = exported("llama_tied").folder
    theirs = peer.module().Generator(
        model := peer.load(folder, 1), peer.module().GeneratorParams(model)
    )
    theirs.append_tokens([5, 6, 7])
    for name in ("onnxruntime", "onnxruntime_genai"):
        monkeypatch.setitem(sys.modules, name, None)
    ours = new_generator(kvext.Model(folder, dtype="float32"), [5, 6, 7])
    np.testing.assert_allclose(ours.get_logits(), theirs.get_logits(), atol=1e-4, equal_nan=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[onnx\]"'):
        kvext.Model(folder)
