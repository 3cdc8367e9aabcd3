"""Real torch, jax, Arrow and polars: each usual fault is recognised, and its advice cures it."""

import pytest
import usual_faults as faults
from framework_environments import TORCH, python_with
from usual_faults import check_advice

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def torch():
    return python_with(TORCH, "numpy", "cachetools")


@pytest.mark.parametrize("fault", faults.OF_TORCH, ids=lambda each: each.name)
def test_torch(soak, tmp_path, torch, fault):
    leaking = check_advice(soak, tmp_path, fault, python=torch)
    is_scattered = fault.name in ("tracing", "compiling")
    assert len(leaking.findings) == 1 or is_scattered
    assert "methods_compiled" not in str(leaking.findings[0].holder)


@pytest.mark.parametrize("allocator", ["jemalloc", "mimalloc", "tcmalloc"])
@pytest.mark.parametrize("fault", [faults.KEPT_GRAPHS, faults.RUNNING_TOTAL], ids=["list", "total"])
def test_a_graph_is_followed_where_blocks_have_no_headers(soak, tmp_path, torch, fault, allocator):
    run = soak(fault.source(fault.leaky, tmp_path), fault.iterations, allocator, python=torch)
    (finding,) = run.findings
    assert fault.cause in finding.cause
    assert fault.holder in finding.holder[0]


def test_graphs_in_a_cache_that_is_filling_are_no_leak(soak, tmp_path, torch):
    preamble = f"{faults.TORCH}    import cachetools; BOUNDED = cachetools.LRUCache(5000)\n"
    fault = faults.KEPT_GRAPHS._replace(preamble=preamble)
    run = soak(fault.source("BOUNDED[i] = MODEL(BATCH).mean()", tmp_path), 1500, python=torch)
    assert run.verdict == "bounded", run.summary
    # Three activations of 16 by 96 floats are most of an entry.
    assert 1 < run.levelled[0].full_amount / (5000 * 3 * 16 * 96 * 4) < 2.5


def test_jax(soak, tmp_path):
    leaking = check_advice(soak, tmp_path, faults.JAX_SHAPES, python=python_with("jax==0.10.2"))
    held = [each for each in leaking.findings if each.kind == "python"]
    assert sum(each.per_iteration for each in held) < leaking.findings[0].per_iteration / 2


def test_arrow(soak, tmp_path):
    check_advice(
        soak, tmp_path, faults.ARROW_SLICES, python=python_with("pyarrow==27.0.0", "numpy")
    )


def test_polars(soak, tmp_path):
    check_advice(soak, tmp_path, faults.POLARS_FRAMES, python=python_with("polars==2.2.0"))


@pytest.mark.parametrize(
    ("packages", "preamble", "step"),
    [
        (
            (TORCH, "numpy", "cachetools"),
            faults.TORCH
            + "    MODEL.register_forward_hook(lambda *it, to=[]: to.append(it[2] + 0))\n",
            "with torch.no_grad(): MODEL(BATCH)",
        ),
        (
            (TORCH, "numpy", "cachetools"),
            faults.TORCH + "    STATES['scores'] = []\n",
            "STATES['scores'].append(BATCH + i)",
        ),
        (("jax==0.10.2",), "import jax, numpy", "KEPT.append(jax.device_put(numpy.ones(2000)))"),
    ],
    ids=["list-in-a-hook", "list-in-a-dict", "jax-arrays"],
)
def test_a_fault_that_only_looks_like_a_usual_one_gets_plain_advice(
    soak, tmp_path, packages, preamble, step
):
    source = faults.KEPT_GRAPHS._replace(preamble=preamble).source(step, tmp_path)
    run = soak(source, 1500, python=python_with(*packages))
    assert (run.findings[0].cause, run.advice[:16]) == (None, "They are kept by")
