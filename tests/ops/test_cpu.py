import platform
import subprocess
import weakref

import pytest
import torch

from fmpt.ops import build, kernels, reference
from fmpt.ops.operands import Rule, Settings, Update
from fmpt.runtime.pool import Pool
from tests.ops.cases import CHECKS, check_softmax, coefficients
from tests.programs import python

CPU = torch.device("cpu")


@pytest.mark.parametrize("check", CHECKS)
def test_matches_reference(check):
    assert kernels(CPU).__name__ == "fmpt.ops.cpu"
    check(kernels(CPU), CPU)


def test_the_reference_softmax_is_autograds():
    check_softmax(reference, CPU)


def test_norm_of_32m_values_is_exact_and_independent_of_threads():
    values, threads = torch.full((2**25,), 0.1), torch.get_num_threads()
    results = []
    for count in (1, threads, 3):
        torch.set_num_threads(count)
        results.append(kernels(CPU).squares([values]).item())
    torch.set_num_threads(threads)
    assert len(set(results)) == 1
    assert results[0] == pytest.approx(values[0].double().item() ** 2 * 2**25, rel=1e-10)


def test_offsets_beyond_32_bits():
    """Pages that are only read cost nothing, so these buffers of 8 GiB are cheap."""
    size, pool = 2**31 + 128, Pool()
    master, grad = pool.empty(size, torch.float32, CPU), pool.empty(size, torch.float32, CPU)
    params = pool.empty(size, torch.bfloat16, CPU)
    master[-64:], grad[-64:] = 5, 2
    assert kernels(CPU).squares([grad]) == 64 * 4
    table = coefficients([0.5, 1.0, [True], [1]], [Settings()], CPU)
    kernels(CPU).update(Update(torch.tensor([[size - 64, 64, 0]]), grad, (master,), (master,), params), Rule.SGD, table)
    assert params[-65:].tolist() == [0] + [4] * 64


def test_each_processor_gets_its_own_build_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    build.library()
    (first,) = (tmp_path / "first/fmpt").iterdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    damaged = tmp_path / "second/fmpt" / first.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(first.read_bytes()[:8192])  # loading this would end in SIGBUS
    assert build.library().update and damaged.read_bytes() == first.read_bytes()
    monkeypatch.setattr(build, "vector_units", lambda: "")
    build.library()
    (portable,) = set(damaged.parent.iterdir()) - {damaged}
    if platform.machine() == "x86_64":
        code = subprocess.run(["objdump", "-d", portable], capture_output=True, text=True, check=True).stdout
        assert "xmm" in code and "ymm" not in code


def test_without_a_compiler_the_reference_runs_with_one_warning():
    program = """
import warnings; warnings.simplefilter("always")
from tests import models, oracle
oracle.obeys_law(models.mlp, models.mse, models.points(), amp="bf16", accum=2)
"""
    assert python("-c", program, env={"CC": "no-such-compiler"}).count("kernels did not load") == 1


def test_pool_recycles_a_buffer_only_after_its_last_view():
    pool = Pool()
    view = pool.empty(2**16, torch.float32, CPU)[:1]
    address = view.data_ptr()
    other = pool.empty(2**16, torch.float32, CPU)
    assert other.data_ptr() != address
    del view
    assert pool.empty(2**16, torch.float32, CPU).data_ptr() == address


def test_large_buffers_start_on_different_cache_lines_of_a_page():
    starts = {Pool().empty(2**16, torch.float32, CPU).data_ptr() % 4096 for _ in range(32)}
    assert len(starts) == 32 and all(start % 64 == 0 for start in starts)


def test_pool_gives_back_what_later_steps_do_not_use():
    pool = Pool()
    storages = [
        weakref.ref(each.untyped_storage()) for each in [pool.empty(2**16, torch.float32, CPU) for _ in range(3)]
    ]
    for _ in range(4):
        pool.end_step()
        pool.empty(2**16, torch.float32, CPU)
        pool.empty(2**16, torch.float32, CPU)
    assert sum(storage() is not None for storage in storages) == 1
