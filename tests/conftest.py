import os
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxreturns._src import backends
from jaxreturns._src.backends import gpu
from jaxreturns._src.backends.site import Site

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
hypothesis.settings.load_profile("seeded")


def interpret(routine, operands, site):
    from jaxreturns._src.backends.gpu import interpreter, launches

    can_call_back = site.time_shards is None and not jax.enable_x64.value
    return launches.run(
        routine, operands, site, interpreter.Interpreter() if can_call_back else interpreter.Unchecked()
    )


# Further names, for what a CPU would not otherwise run: the accelerators' forms, and the kernel always through XLA.
on_a_card = backends.TABLE["kernel"]["any"]
backends.TABLE |= {
    "tree": {"any": backends.TABLE["blocked"]["any"]},
    "ffi": backends.TABLE["kernel"],
    "mosaic": {"cpu": backends.fused(interpret, on_a_card.longest_window), "any": on_a_card},
}


@pytest.fixture(scope="session", params=["scan", "blocked", "tree", "kernel", "ffi", "mosaic"])
def backend(request):
    """Each back end's name. "mosaic" is the GPU's kernel: on a CPU in interpret mode, and on a card the real thing."""
    if request.param == "mosaic" and (obstacle := gpu.obstacle(Site(0, "cuda"))):
        pytest.skip(f"the GPU kernel {obstacle}")
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def real_data():
    folder = Path(os.environ.get("JAXRETURNS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("other people's rollout files are not here; set JAXRETURNS_DATA to their folder")
    return folder
