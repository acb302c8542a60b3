import functools
import os
import types
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxreturns._src import backends
from jaxreturns._src.call import dispatch

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module", params=["scan", "blocked", "tree", "kernel"])
def backend(request):
    """Each back end's name. "tree" is "blocked" as accelerators run it, whatever the device here."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "tree":
            patch.setattr(backends, "in_place", backends.blocked)
        if request.param == "kernel":
            interpret_on_cpus(patch)
        dispatch._compiled.cache_clear()
        yield "blocked" if request.param == "tree" else request.param
    dispatch._compiled.cache_clear()


def interpret_on_cpus(patch):
    """Let the kernel run in interpret mode on a CPU. On a GPU it stays the real thing."""
    if obstacle := backends.kernel_obstacle("cuda"):
        pytest.skip(f"the kernel {obstacle}")
    from jaxreturns._src.backends.gpu import interpreter, launches

    on_a_card = backends.kernel

    def kernel(site):
        if site.platform != "cpu":
            return on_a_card(site)
        can_call_back = site.time_shards is None and not jax.enable_x64.value
        machine = interpreter.Interpreter() if can_call_back else interpreter.Unchecked()
        return types.SimpleNamespace(run=functools.partial(launches.run, machine=machine))

    patch.setattr(backends, "kernel", kernel)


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
