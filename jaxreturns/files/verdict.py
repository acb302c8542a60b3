"""Judging the evidence: a refusal where the episodes are in doubt, and a count of what only looks odd."""

import shlex
from collections.abc import Callable, Sequence

from jaxreturns._src.call.arrays import Refusal
from jaxreturns.files.columns import FLAGS, ROW_IDS, plain
from jaxreturns.files.evidence import Evidence
from jaxreturns.files.opening import Input
from jaxreturns.files.signs import Signs

INCOMPLETE = "episodes that stop unterminated, with no successor value"

SERIAL_DAYS = (25569, 73051)
"""1970 and 2100, as spreadsheets number their days."""

Locate = Callable[[int, int], tuple[Input, str]]
"""From a step's place in the input, and a number of rows further on, to its file and words for where that is."""


class Judge:
    def __init__(self, evidence: Evidence, signs: Signs, inputs: Sequence[Input], steps: int, locate: Locate) -> None:
        self.evidence, self.counts, self.signs = evidence, evidence.counts, signs
        self.inputs, self.steps, self.locate = inputs, steps, locate

    def require_known_episodes(self, step_is_named: bool) -> None:
        # A row with no reward is a final state only if it closes an episode, and every episode has one.
        if self.counts["closed early"]:
            raise self._missing_reward("closed early")
        self._require_no_unused_signs()
        self._require_flags_everywhere()
        if self.signs.has("step"):
            self._require_restarts_from_the_start()
            if not step_is_named:
                self._require_no_missing_steps()
        self._require_known_file_edges()
        if self.counts["closed"] not in (0, self.counts["episodes"]):
            raise self._missing_reward("closed")

    def suspects(self) -> dict[str, int]:
        counts = self.counts
        found = {
            INCOMPLETE: counts["incomplete"],
            "end flags before an episode's last row": counts["early flags"],
            "episodes that reuse an id": self._reused_ids(),
            "steps after which time runs backwards": counts["backwards"],
            "steps that take no time": counts["no time"],
        }
        if problem := self.signs.clock_problem or self._doubt_about_the_unit():
            found[problem] = 1
        return {problem: count for problem, count in found.items() if count}

    def require_usable_clock(self) -> None:
        counts, is_time = self.counts, self.signs.has("whole")
        if counts["backwards"]:
            where = self._cell(self.evidence.first_rows["backwards"], "time")
            raise Refusal(f"{where}: time runs backwards from this step to the next of its episode.")
        if not counts["gaps"]:
            raise Refusal("every episode has one step, so no step's duration is known. Give --dt-column instead.")
        where = self._cell(0, "time" if is_time else "dt")
        if is_time and 2 * counts["no time"] > counts["gaps"]:
            raise Refusal(
                f"{where}: most steps take no time by this clock, so it is too coarse, as epoch seconds in float32 "
                "are, and no --time-unit can mend that. Give a finer one, or --dt-column, or discount with --gamma."
            )
        if doubt := self._doubt_about_the_unit():
            raise Refusal(doubt)
        if not self.signs.unit_is_known and 2 * counts["long gaps"] > counts["gaps"]:
            raise Refusal(
                f"{where}: the median step would keep less than a thousandth of its value, so the clock seems to be "
                "in another unit than the rate. Give --time-unit ms, us or ns, or --time-unit s if they agree."
            )

    def _doubt_about_the_unit(self) -> str | None:
        earliest, latest = self.evidence.low("time"), self.evidence.high("time")
        if self.signs.unit_is_known or not SERIAL_DAYS[0] <= earliest <= latest <= SERIAL_DAYS[1]:
            return None
        return (
            f"{self._cell(0, 'time')}: the times look like a spreadsheet's serial dates. Give --time-unit days "
            "(rates are then per second), or --time-unit s if they are seconds."
        )

    def _require_no_unused_signs(self) -> None:
        for name, likeness in self.signs.lookalikes.items():
            names_rows = plain(name) in ROW_IDS and not self.counts[f"repeats {name}"]
            if names_rows or not self.counts[f"splits {name}"]:
                continue
            _, where = self.locate(self.evidence.first_rows[f"splits {name}"], 0)
            word = shlex.quote(name)
            if likeness != "id":
                doubt = "a flag, and is set inside an episode"
                ends = f"--done-column {word} if it ends episodes (--truncated-column for a time limit)"
                starts = f"--start-column {word} if it starts episodes"
                cure = {"end": ends, "start": starts, "either edge": f"{ends}, {starts}"}[likeness]
            else:
                doubt = "an id, and changes inside an episode"
                cure = f"--env-column {word} if each value is a run, an environment or an agent with its own episodes"
                if "episode" not in self.signs.ids:
                    cure = f"--episode-column {word} if it names episodes, {cure}"
            raise Refusal(f"{where}, column {name!r}: it looks like {doubt}. Add {cure}, or --ignore-column {word}.")

    def _require_flags_everywhere(self) -> None:
        """Where flags are the only sign, a file without them would pass for one long episode."""
        flagged = [one for one in self.inputs if one.has_any(FLAGS)]
        if not flagged or self.signs.ids or self.signs.has("step"):
            return
        for one in self.inputs:
            if not one.has_any(FLAGS) and not one.source.sparse:
                raise Refusal(
                    f"{one.source.where} has no flag for where episodes end, but {flagged[0].source.where} does. "
                    "Name it with --done-column, or give the files one at a time."
                )

    def _require_restarts_from_the_start(self) -> None:
        evidence = self.evidence
        if not self.counts["restarts"]:
            return
        lowest = evidence.low("step")
        # If no step need occur twice, the rows could as well be one episode out of order.
        could_be_one = evidence.at_lowest_step[lowest] == 1 and self.steps <= evidence.high("step") - lowest + 1
        never_counts = self.counts["unflagged restarts"] and not self.counts["rises"]
        if evidence.high("restart") > lowest or could_be_one or never_counts:
            step, row = evidence.highest["restart"]
            cure = "name the ids that part them with --episode-column, --env-column or --agent-column"
            if len(self.inputs) > 1 and self.signs.files != "separate":
                cure += ", or add --files separate if each file counts for itself"
            raise Refusal(
                f"{self._cell(row, 'step')}: the count goes to {step:g} here, which neither follows on nor clearly "
                f"starts again. If episodes are mixed or shuffled, {cure}. If the rows are in order, add "
                f"--ignore-column {self._word(row, 'step')}."
            )

    def _require_no_missing_steps(self) -> None:
        evidence, counts = self.evidence, self.counts
        if evidence.high("rise") <= evidence.low("rise") or counts["fractional steps"]:
            return
        # A count of the whole run skips the steps of other environments.
        counts_each_episode = evidence.at_lowest_step[evidence.low("step")] > 1 or counts["keys"] == 1
        if counts_each_episode and (2 * counts["rises of 1"] >= counts["rises"] or counts["restarts"]):
            rise, row = evidence.highest["rise"]
            raise Refusal(
                f"{self._cell(row, 'step')}: the count jumps by {rise:g} inside an episode, so steps seem to be "
                f"missing. To use the rows that are there, add --step-column {self._word(row, 'step')}."
            )

    def _require_known_file_edges(self) -> None:
        evidence, counts = self.evidence, self.counts
        if not counts["crossings"]:
            return
        usual_rise = max(1, evidence.high("rise within a file"))
        if self.signs.has("step") and evidence.high("rise across files") <= usual_rise:
            return
        if counts["start flags"] and all("start" in one.roles for one in self.inputs):
            return
        if self.signs.ids and counts["keys"] > 1 and not self._reused_ids():
            # An id that comes back after others is a new episode, unless episodes take turns and flags close them.
            take_turns = counts["interleaved"] and counts["end flags"]
            if take_turns or not counts["distant crossings"]:
                return
        _, where = self.locate(evidence.first_rows["crossings"], 0)
        raise Refusal(
            f"{where}: nothing shows whether this goes on with an episode that an earlier file left unfinished. "
            "Add --files joined if it does, or --files separate if each file stands alone."
        )

    def _missing_reward(self, observation: str) -> Refusal:
        one, where = self.locate(self.evidence.first_rows[observation], 1)
        return Refusal(f"{where}, column {one.roles['reward'][0]!r}: expected a finite number, but it is empty.")

    def _reused_ids(self) -> int:
        return self.counts["episodes"] - self.counts["keys"] if self.signs.ids else 0

    def _cell(self, row: int, role: str) -> str:
        one, where = self.locate(row, 0)
        return f"{where}, column {one.roles[role][0]!r}"

    def _word(self, row: int, role: str) -> str:
        return shlex.quote(self.locate(row, 0)[0].roles[role][0])
