"""Putting an output in place whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxreturns._src.call.arrays import Refusal, static_bool
from jaxreturns.files.scratch import working_folder


@contextlib.contextmanager
def drafting(output: Path, inputs: Sequence[Path], force: bool) -> Iterator[Path]:
    """A path to write to, in a scratch folder beside `output`, which it replaces only if all goes well."""

    def require_free() -> None:
        if not output.parent.is_dir():
            raise Refusal(f"{output}: there is no folder {output.parent}.")
        if output.is_dir():
            raise Refusal(f"{output}: it is a folder. Give the name of a file.")
        if output.exists() and any(output.samefile(path) for path in inputs):
            raise Refusal(f"{output}: it is one of the inputs, which are never replaced. Choose another name.")
        if not static_bool("force", force) and os.path.lexists(output):
            raise Refusal(f"{output}: it already exists. Use --force to replace it.")

    require_free()
    with working_folder(output.parent.absolute()) as folder:
        draft = folder / f"draft{output.suffix}"
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file)
        require_free()
        if output.exists():
            with contextlib.suppress(OSError, AttributeError):  # Only for a member of that group, and not on Windows.
                os.chown(draft, -1, output.stat().st_gid)
            shutil.copymode(output, draft)
        draft.replace(output)
