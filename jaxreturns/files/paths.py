"""From files, folders and globs to a list of files."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxreturns._src.call.arrays import Refusal

PathLike = str | os.PathLike[str]


def expand(inputs: PathLike | Sequence[PathLike], extensions: Iterable[str]) -> list[Path]:
    """Inputs keep their order. Within a folder or a glob, `part-2` comes before `part-10`."""
    paths, endings = [], tuple(extensions)
    for given in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        matches = [given] if os.path.exists(given) else glob.glob(os.fspath(given), recursive=True)
        if not matches:
            raise Refusal(f"{given}: there is no such file or folder.")
        found = {file for match in map(Path, matches) for file in _rollout_files(match, endings)}
        if not found:
            raise Refusal(f"{given}: it holds no file that ends in {', '.join(endings)}.")
        paths += sorted((file.absolute() for file in found), key=lambda file: natural_order(str(file)))
    if not paths:
        raise Refusal("no input was given.")
    seen = set()
    for path in paths:
        if path.resolve() in seen:
            raise Refusal(f"{path}: it is given twice, so its steps would be counted twice.")
        seen.add(path.resolve())
    return paths


def natural_order(name: str) -> tuple[list[int | str], str]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))], name


def _rollout_files(path: Path, endings: tuple[str, ...]) -> list[Path]:
    if not path.is_dir():
        return [path]
    entries = (entry for entry in path.iterdir() if not _describes_a_store(entry))
    wanted = (entry for entry in entries if entry.is_dir() or entry.name.lower().endswith(endings))
    return [file for entry in wanted for file in _rollout_files(entry, endings)]


def _describes_a_store(path: Path) -> bool:
    return path.name.startswith((".", "_")) or path.name in ("meta", "metadata.json", "namespace_metadata.json")
