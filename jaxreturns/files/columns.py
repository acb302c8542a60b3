"""Which column plays which role."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from jaxreturns._src.call.arrays import Refusal

USUAL_NAMES = {
    "reward": "reward rewards rew next_reward",
    "value": "value values vf_preds value_preds",
    "next_value": "next_value next_values next_vf_preds",
    "episode": "episode episodes episode_id episode_index episode_number eps_id ep_id traj_id trajectory_id",
    "env": "env env_id env_idx env_index",
    "terminated": "terminated terminateds terminal terminals termination terminations is_terminal next_terminated",
    "truncated": "truncated truncateds truncation truncations timeout timeouts next_truncated",
    "done": "done dones next_done",
    "start": "episode_start episode_starts is_first",
    "time": "time timestamp timestamps tstamp",
    "dt": "",
}
_HAVE_NO_OPTION = ("env", "start")


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The columns that the user asked for."""

    named: dict[str, str]
    keep: tuple[str, ...] = ()
    guess_time: bool = False

    def candidates(self, role: str, names: Sequence[str]) -> list[str]:
        if role in self.named:
            return _matching(self.named[role], names)
        if role == "time" and not self.guess_time:
            return []
        taken = {_plain(name) for name in self.named.values()}
        return [name for name in names if _plain(name) in set(USUAL_NAMES[role].split()) - taken]


def named_columns(arguments: dict[str, Any]) -> dict[str, str]:
    """The roles given by keywords such as `reward_column`."""
    return {role: name for role in USUAL_NAMES if (name := arguments.get(f"{role}_column")) is not None}


def recognise(names: Sequence[str], wanted: Wanted, path: str) -> tuple[dict[str, str], dict[str, str]]:
    """The file's column for each role that it has, and for each name to keep."""
    listing = f"It has: {', '.join(filter(None, names)) or 'none'}."
    roles = {}
    for role in USUAL_NAMES:
        if role == "start" and roles.keys() & {"terminated", "truncated", "done"}:
            continue
        found = wanted.candidates(role, names)
        option = f"--{role.replace('done', 'terminated').replace('_', '-')}-column"
        if len(found) > 1 and not (role == "done" and "terminated" in wanted.named):
            cure = "Rename one" if role in _HAVE_NO_OPTION or len(set(found)) == 1 else f"Choose with {option}"
            raise Refusal(f"{path}: the columns {' and '.join(map(repr, found))} could each be {role}. {cure}.")
        if not found and role in wanted.named:
            raise Refusal(f"{path}: there is no column {wanted.named[role]!r} for {option}. {listing}")
        if not found and role == "reward":
            raise Refusal(f"{path}: there is no reward column. Name it with {option}. {listing}")
        if len(found) == 1:
            roles[role] = found[0]

    kept = {}
    for name in wanted.keep:
        found = _matching(name, names)
        if len(found) != 1:
            raise Refusal(f"{path}: {len(found)} columns are called {name!r}, so it cannot be kept. {listing}")
        kept[name] = found[0]
    return roles, kept


def _matching(wanted: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if name == wanted] or [name for name in names if _plain(name) == _plain(wanted)]


def _plain(name: str) -> str:
    return re.sub(r"[\s./-]+", "_", name.strip().lower())
