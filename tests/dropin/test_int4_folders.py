"""The oracle is onnxruntime on the same blocks, told to keep its inputs in float32."""

import gc
import shutil

import onnx
import pytest
import torch

import kvext
from benchmarks import peer
from tests.checkpoints import THRESHOLD, assert_close, new_generator, random_tokens
from tests.dropin.exports import exported

pytestmark = pytest.mark.hub


def edited(name, folder, change):
    shutil.copytree(exported(name, "int4").folder, folder, dirs_exist_ok=True)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            change(node, {attribute.name: attribute for attribute in node.attribute})
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize("name", ["llama_tied", "qwen2", "qwen3", "phi3_128k"])
def test_an_int4_export_gives_the_logits_of_its_own_blocks(name, each_device, tmp_path):
    exact = edited(name, tmp_path, lambda _, found: setattr(found["accuracy_level"], "i", 0))
    og, reference = peer.module(), peer.load(exact, 1)
    model = exported(name, "int4").load(each_device)
    for length in (THRESHOLD + 3, 9):
        theirs = og.Generator(reference, og.GeneratorParams(reference))
        theirs.append_tokens(tokens := random_tokens(length))
        assert_close(new_generator(model, tokens).get_logits(), theirs.get_logits())


def test_it_stays_int4_on_cuda(cuda):
    checkpoint = exported("qwen2", "int4")
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = checkpoint.load(cuda)
    held = torch.cuda.memory_allocated() - before
    assert model.device_type == "CUDA"
    assert held < 1.3 * (checkpoint.folder / "model.onnx.data").stat().st_size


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
        (lambda node, _: node.input.append(node.input[2]), "zero points.*export symmetric int4"),
        (lambda _, found: setattr(found["bits"], "i", 8), "its bits is 8"),
        (lambda _, found: setattr(found["block_size"], "i", 64), "do not fit its sizes"),
    ],
)
def test_other_blocks_are_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kvext.Model(edited("llama_tied", tmp_path, change))
