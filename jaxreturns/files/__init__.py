"""Returns and advantages for stores of rollouts, in bounded memory. Needs the `files` extra."""

from jaxreturns._src.extras import require_extra

require_extra("files", "Reading rollout files", "pyarrow", "h5py", "dask")

from jaxreturns.files.annotation import annotate  # noqa: E402
from jaxreturns.files.inspection import Inspection, inspect  # noqa: E402
from jaxreturns.files.job import Summary  # noqa: E402

__all__ = ["Inspection", "Summary", "annotate", "inspect"]
