"""However the work is shared out, and whoever calls, the result is right."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.kernels import programs, test_gradients
from tests.kernels.cpu.workloads import CPU, MIXED
from tests.kernels.programs import Shape

THREAD_COUNTS = [1, 2, 3, 7]


@pytest.mark.parametrize("threads", THREAD_COUNTS)
@pytest.mark.parametrize(
    "queries, keys, batch", [(1, 3000, 1), (1, 700, 5), (20, 900, 1), (400, 400, 2), (30, 70, 17)]
)
def test_any_number_of_threads(set_threads, threads, queries, keys, batch):
    set_threads(threads)
    programs.causal(Shape(queries, keys, batch)).check(CPU)


@pytest.mark.parametrize("threads", THREAD_COUNTS)
def test_a_ragged_batch_splits_its_long_sequences(set_threads, threads):
    set_threads(threads)
    programs.ragged([*MIXED, (1, 5000), (200, 300), (2, 3000)]).check(CPU)


def test_an_invariant_site_ignores_the_thread_count(set_threads):
    case = programs.ragged([*MIXED, (1, 5000), (200, 300)], invariant=True)
    results = []
    for threads in THREAD_COUNTS:
        set_threads(threads)
        results.append(case.run(CPU))
    assert all(torch.equal(result, results[0]) for result in results)


def test_gradients_are_deterministic(set_threads):
    set_threads(3)
    case = programs.relative_table(Shape(200, 200, batch=3))
    test_gradients.check(case, CPU)
    d_out = Shape().randn(*case.site.out.sizes(case.ints))
    first, *others = (
        test_gradients.fused_gradients(case, CPU, list(case.tensors), d_out) for _ in range(5)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_calls_from_several_threads(restart):
    cases = [programs.causal(Shape(1 + n % 3 * 40, 100 + n % 16 * 30)) for n in range(64)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda case: case.check(CPU), cases))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_wait_for_its_parents_threads(set_threads):
    set_threads(2)
    case = programs.causal(Shape(200, 200))
    case.check(CPU)
    expected = case.run(CPU).numpy()

    def work():
        assert (case.run(CPU).numpy() == expected).all()

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(120)
    worker.kill()
    assert worker.exitcode == 0
