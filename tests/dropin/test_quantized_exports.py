"""The oracle is onnxruntime on the same blocks, told to keep its inputs in float32."""

import gc
import json
import shutil

import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

import kvext
from kvext.model import core_of
from tests import peer
from tests.checkpoints import (
    SMOL_135M,
    THRESHOLD,
    assert_close,
    hub_folder,
    new_generator,
    random_tokens,
    tiny,
)
from tests.dropin.exports import exported

pytestmark = pytest.mark.hub

GATHER = "op_types_to_quantize=MatMul/Gather"
WIDE_KINDS = [
    ("llama_wide", "int4", "algo_config=k_quant"),
    ("llama_wide", "int4", "algo_config=k_quant_mixed"),
    ("llama_wide", "int4", "algo_config=rtn_last block_size=256"),
    ("llama_wide", "int4", "algo_config=rtn is_symmetric=false block_size=128"),
    ("qwen3_wide", "int4", f"{GATHER} is_symmetric=false block_size=16"),
    ("qwen3_wide", "int4", "use_qdq=true"),
    ("qwen3_wide", "int4", "use_qdq=true is_symmetric=false block_size=64"),
    ("qwen3_wide", "int8", "is_symmetric=false"),
]
KINDS = [
    *((name, "int4", "") for name in ["llama_tied", "qwen2", "qwen3", "phi3_128k"]),
    *WIDE_KINDS,
    ("llama_tied", "int4", "block_size=128 prune_lm_head=true fuse_mlp_gate_up=true"),
    ("qwen3", "int4", f"{GATHER} include_hidden_states=true"),
    ("qwen2", "int8", "fuse_qkv=false nodes_to_exclude=/model/layers.0/attn/k_proj/MatMul"),
]


def edited(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            change(node, {attribute.name: attribute for attribute in node.attribute})
    onnx.save(model, folder / "model.onnx")
    return folder


def assert_as_onnxruntime(folder, device, scratch):
    exact = edited(folder, scratch, lambda _, found: setattr(found["accuracy_level"], "i", 0))
    # For the QDQ form, which onnxruntime turns into MatMulNBits nodes of its own.
    settings = json.loads((exact / "genai_config.json").read_bytes())
    session = settings["model"]["decoder"]["session_options"]
    session["session.qdq_matmulnbits_accuracy_level"] = "0"
    (exact / "genai_config.json").write_text(json.dumps(settings))
    og, reference = peer.module(), peer.load(exact, 1)
    model = kvext.Model(folder, device, "float32")
    for length in (THRESHOLD + 3, 2):
        theirs = og.Generator(reference, og.GeneratorParams(reference))
        theirs.append_tokens(tokens := random_tokens(length))
        assert_close(new_generator(model, tokens).get_logits(), theirs.get_logits())


@pytest.mark.parametrize(("name", "precision", "options"), KINDS)
def test_an_export_gives_the_logits_of_its_own_blocks(
    name, precision, options, each_device, tmp_path
):
    assert_as_onnxruntime(exported(name, precision, "cpu", options).folder, each_device, tmp_path)


def test_an_export_of_an_awq_checkpoint_does_too(tmp_path):
    method = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    source = tiny("qwen3_wide").edited(tmp_path / "awq", quantization_config=method).folder
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        (n_outputs, n_inputs), module = tensors.pop(name).shape, name.removesuffix(".weight")
        for part, n_rows in ("qweight", n_inputs), ("qzeros", n_inputs // 128):
            words = torch.randint(-(2**31), 2**31, (n_rows, n_outputs // 8), dtype=torch.int32)
            tensors[f"{module}.{part}"] = words
        tensors[f"{module}.scales"] = (torch.rand(n_inputs // 128, n_outputs) / 50).half()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub_folder(SMOL_135M) / file, source)
    folder = peer.export(source, tmp_path / "export", "int4")
    assert_as_onnxruntime(folder, "cpu", tmp_path / "exact")


def test_the_qdq_form_may_hold_its_outputs_first(tmp_path):
    """As older exporters write it for a checkpoint that is already quantised."""
    source = exported("qwen3_wide", "int4", "cpu", "use_qdq=true is_symmetric=false block_size=64")
    model = onnx.load(shutil.copytree(source.folder, tmp_path / "model") / "model.onnx")
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "DequantizeLinear"]:
        for name in node.input:
            turned = onnx.numpy_helper.to_array(stored[name]).T.copy()
            stored[name].CopyFrom(onnx.numpy_helper.from_array(turned, name))
        next(attribute for attribute in node.attribute if attribute.name == "axis").i = -1
        weight, node.output[0] = node.output[0], f"{node.output[0]}/turned"
        model.graph.node.append(
            onnx.helper.make_node("Transpose", node.output, [weight], perm=[1, 0])
        )
    onnx.save(model, tmp_path / "model/model.onnx")
    first, second = (
        new_generator(kvext.Model(folder, "cpu"), [5, 6]).get_logits()
        for folder in (source.folder, tmp_path / "model")
    )
    assert (first == second).all()


@pytest.mark.parametrize(("name", "precision", "options"), WIDE_KINDS)
def test_it_stays_near_its_files_size(name, precision, options):
    checkpoint = exported(name, precision, "cpu", options)
    stored = onnx.load(checkpoint.folder / "model.onnx").graph.initializer
    n_stored = sum(len(tensor.raw_data) for tensor in stored if "_cache" not in tensor.name)
    assert core_of(checkpoint.load())._backend.weight_bytes < 1.15 * n_stored


def test_it_stays_int4_on_cuda(cuda):
    checkpoint = exported("qwen2", "int4")
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = checkpoint.load(cuda)
    held = torch.cuda.memory_allocated() - before
    assert model.device_type == "CUDA"
    assert held < 1.15 * (checkpoint.folder / "model.onnx.data").stat().st_size


def test_it_is_never_quantised_a_second_time():
    folder = exported("llama_tied", "int4").folder
    first, *others = (
        new_generator(kvext.Model(folder, quantize=kind), random_tokens(9)).get_logits()
        for kind in (None, "int8", "int4")
    )
    assert all((other == first).all() for other in others)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda node, _: node.input.append(node.input[1]), "zero points do not fit"),
        (lambda node, _: node.input.extend(["", node.input[2]]), "g_idx reorders the inputs"),
        (lambda _, found: setattr(found["bits"], "i", 2), "its bits is 2"),
        (lambda _, found: setattr(found["block_size"], "i", 64), "do not fit its sizes"),
    ],
)
def test_other_blocks_are_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kvext.Model(edited(exported("llama_tied", "int4").folder, tmp_path, change))
