"""What differs between operating systems. Each test holds on all of them."""

import json
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch

import kvext
from kvext.cli import batch_file
from kvext.errors import InputError
from kvext.ops import _cpu, native
from kvext.system import allowance, memory, openmp
from tests.checkpoints import new_generator, random_tokens, tiny

IS_WINDOWS = sys.platform == "win32"
MB = 1 << 20


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_a_model_starts_no_threads_beside_torchs(three_threads):
    assert native.SHARES_THREADS
    model = tiny("llama").load()
    torch.ones(1 << 22).exp()
    before = {thread.id for thread in psutil.Process().threads()}
    new_generator(model, random_tokens(100))
    assert {thread.id for thread in psutil.Process().threads()} <= before


def test_the_module_links_no_openmp():
    with open(_cpu.__file__, "rb") as file:
        contents = file.read()
    assert not [name for name in (b"libgomp", b"libomp", b"libiomp", b"vcomp") if name in contents]


def test_a_torch_without_openmp_gives_the_same_logits(three_threads):
    model = tiny("llama").load(prefix_cache=False)
    expected = new_generator(model, random_tokens(100)).get_logits()
    try:
        assert not _cpu.use_openmp(lambda _: 0)
        found = new_generator(model, random_tokens(100)).get_logits()
    finally:
        _cpu.use_openmp(openmp.address_of)
    np.testing.assert_array_equal(found, expected)


def test_the_instruction_sets_are_those_that_numpy_finds():
    module = np._core if np.__version__ >= "2" else np.core
    has = module._multiarray_umath.__cpu_features__
    names = {"neon": "ASIMD", "avx2": "AVX2", "avx512": "AVX512_SKX", "avx512vnni": "AVX512VNNI"}
    expected = {"portable", *(ours for ours, theirs in names.items() if has[theirs])}
    assert set(native.INSTRUCTION_SETS) - {"avx2vnni"} == expected


def test_the_machines_memory_is_what_psutil_finds():
    assert allowance._machine_bytes() == pytest.approx(psutil.virtual_memory().total, rel=0.01)


def test_a_reservation_keeps_its_place_and_its_start_as_it_grows_and_shrinks():
    reservation = memory.Reservation(1 << 38)
    first = reservation.usable(MB)[:MB].fill_(7)
    for _ in range(2):
        grown = reservation.usable(200 * MB)
        assert grown.data_ptr() == first.data_ptr()
        grown[200 * MB - 1] = 9
        reservation.release_after(MB - 5)
    del reservation, grown
    assert bool((first == 7).all())


def test_a_pool_that_is_committed_by_steps_stays_exact(monkeypatch):
    """As on Windows, where a step that the system refuses is a full cache."""
    usable, checkpoint = memory.Reservation.usable, tiny("llama")
    generator = new_generator(model := checkpoint.load(), [5])
    model.release_cache()

    def in_steps(self, n_bytes):
        if n_bytes > 20 * model.core.runtime.storage.page_bytes:
            raise OSError(0, "the paging file is too small")
        return usable(self, n_bytes)[:n_bytes]

    monkeypatch.setattr(memory.Reservation, "usable", in_steps)
    for seed in range(8):
        generator.append_tokens(random_tokens(20, seed))
        checkpoint.assert_exact(generator)
    with pytest.raises(kvext.CacheFullError, match=r"cannot grow .* paging file"):
        generator.append_tokens(random_tokens(400))
    generator.append_tokens([6])
    checkpoint.assert_exact(generator)


def test_a_locked_output_cannot_be_locked_again_until_it_is_closed(tmp_path):
    with (path := tmp_path / "results").open("a+b") as first, path.open("a+b") as second:
        batch_file.lock(first)
        first.write(b"line\n")
        first.flush()
        if not IS_WINDOWS:  # where a lock also keeps readers out of the first byte
            assert path.read_bytes() == b"line\n"
        with pytest.raises(InputError, match="another run is writing"):
            batch_file.lock(second)
        first.close()
        batch_file.lock(second)


def test_a_save_outlasts_a_brief_reader_and_never_spoils_a_lasting_ones_file(tmp_path):
    generator = new_generator(model := tiny("llama").load(), [5])
    generator.save(path := tmp_path / "état de 日本.kv")
    generator.append_tokens([6])
    with path.open("rb") as reader:
        (closer := threading.Timer(0.2, reader.close)).start()
        generator.save(path)
        closer.join()
    assert kvext.Generator.load(model, path).token_count() == 2
    generator.append_tokens([7])
    before = path.read_bytes()
    with path.open("rb") as reader:
        if IS_WINDOWS:
            with pytest.raises(OSError, match="another program has it open"):
                generator.save(path)
        else:
            generator.save(path)
        assert reader.read() == before
    assert kvext.Generator.load(model, path).token_count() == (2 if IS_WINDOWS else 3)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["../x", "..\\x", "a\\..\\..\\x", "C:x", "C:\\x", "\\x", "/x"])
def test_a_shard_outside_the_folder_is_refused_in_either_systems_spelling(name, tmp_path):
    folder = tiny("llama").edited(tmp_path / "model").folder
    (folder / "model.safetensors").unlink()
    index = json.dumps({"weight_map": {"lm_head.weight": name}})
    (folder / "model.safetensors.index.json").write_text(index)
    with pytest.raises(ValueError, match="outside the model's folder"):
        kvext.Model(folder)


def test_pipes_carry_utf8_and_a_closed_one_is_told_from_other_errors():
    script = """
import sys
from kvext.system.console import *
prepare_streams()
print(input(), flush=True)
input()
try:
    print("more", flush=True)
except OSError as error:
    discard_output()
    print(has_lost_reader(error), file=sys.stderr)
try:
    open("?/absent")
except OSError as error:
    print(has_lost_reader(error), file=sys.stderr)
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdin.write("日本 ü\n".encode())
        process.stdin.flush()
        assert process.stdout.readline().decode().strip() == "日本 ü"
        process.stdout.close()
        process.stdin.write(b"\n")
        process.stdin.close()
        assert process.stderr.read().split() == [b"True", b"False"]
