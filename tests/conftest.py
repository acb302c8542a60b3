import os
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxreturns import backends, dispatch

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module", params=["scan", "blocked", "tree"])
def backend(request):
    """Each back end's name. "tree" is "blocked" as accelerators run it, whatever the device here."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "tree":
            patch.setattr(backends, "in_place", backends.tree)
        dispatch._compiled.cache_clear()
        yield "blocked" if request.param == "tree" else request.param
    dispatch._compiled.cache_clear()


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
