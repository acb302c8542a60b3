"""Returns and advantages for stores of rollouts and for data frames. Needs the `files` extra."""

from jaxreturns._src.extras import require_extra

require_extra("files", "Reading rollout files", "pyarrow", "h5py", "narwhals")

from jaxreturns.files.annotation import Summary, annotate  # noqa: E402
from jaxreturns.files.inspection import Inspection, inspect  # noqa: E402

__all__ = ["Inspection", "Summary", "annotate", "inspect"]
