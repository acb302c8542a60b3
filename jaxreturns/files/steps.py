"""One chunk's steps, with episode ends and durations worked out from the rows around them."""

import functools
from typing import Any

import numpy as np

from jaxreturns.files.chunks import FLAGGED, START, TERMINATED, Chunk


class ChunkSteps:
    """Arrays here are in the order of the pieces. `in_input_order` undoes that."""

    def __init__(self, chunk: Chunk, only_linked: bool = False) -> None:
        """With `only_linked`, it leaves out pieces whose id is in no other chunk, except the first."""
        self.chunk, self.table, self.roles = chunk, chunk.load("rows"), chunk.file.roles
        stored = chunk.open_pieces()
        self.stored_at = np.argsort(stored["place"])
        if only_linked:
            lengths = stored["length"][self.stored_at]
            linked = (stored["before"]["present"] | stored["after"]["present"])[self.stored_at]
            linked[0] = True
            self.stored_at, self.table = self.stored_at[linked], self.table.filter(np.repeat(linked, lengths))
        self.pieces: Any = np.asarray(stored).take(self.stored_at)
        self.lasts = np.cumsum(self.pieces["length"]) - 1
        self.firsts = self.lasts + 1 - self.pieces["length"]

        flags = self["flags"]
        next_flags = self.following("flags")
        self.ends = self._ends_between(flags, next_flags)
        self.ends[self.lasts] |= ~self.pieces["after"]["present"]
        self.end_rows = np.flatnonzero(self.ends)
        self.terminated = self.ends & ((flags & TERMINATED) | (next_flags & START) != 0)
        before = self.pieces["before"]
        self.continued = before["present"] & ~self._ends_between(before["flags"], flags[self.firsts])
        """For each piece, whether its first row carries on an episode from an earlier chunk."""

        # A stretch is the rows of one episode within one piece.
        self.stops = self.ends.copy()
        self.stops[self.lasts] = True
        self.stretch_lasts = np.flatnonzero(self.stops)
        self.stretch_firsts = np.append(0, self.stretch_lasts[:-1] + 1)
        self.stretch_lengths = self.stretch_lasts + 1 - self.stretch_firsts
        self.first_stretches = np.searchsorted(self.stretch_lasts, self.firsts)
        self.last_stretches = np.searchsorted(self.stretch_lasts, self.lasts)
        self.ends_in_piece = np.diff(np.searchsorted(self.end_rows, self.lasts, "right"), prepend=0)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    def following(self, name: str) -> np.ndarray:
        """A column at the next row with the same id, in whichever chunk that is."""
        values = np.roll(self[name], -1).astype(self.pieces["after"][name].dtype, copy=False)
        values[self.lasts] = self.pieces["after"][name]
        return values

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        return self.table["reward"].cast("float64").to_numpy()  # Arrow aligns it, so JAX need not copy it.

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """The time to the episode's next row, and NaN on its last."""
        gaps = (self.following("whole") - self["whole"]) + (self.following("fraction") - self["fraction"])
        gaps[self.end_rows] = np.nan
        return gaps

    def durations(self, earlier_gap: float) -> np.ndarray:
        """As `intervals` gives them. An episode of one step takes the nearest gap before it in the input."""
        if "dt" in self.roles:
            return self["dt"].astype(np.float64, copy=False)
        previous = np.roll(self.gaps, 1)
        first, before = self.pieces["first"], self.pieces["before"]
        across = (first["whole"] - before["whole"]) + (first["fraction"] - before["fraction"])
        # A negative gap is refused by the earlier chunk, which knows its row.
        previous[self.firsts] = np.where(self.continued, across.clip(0), np.nan)
        durations = np.where(self.ends, previous, self.gaps)
        unknown = np.flatnonzero(np.isnan(durations))
        if len(unknown):
            gaps = self.in_input_order(self.gaps)
            known = np.flatnonzero(~np.isnan(gaps))
            durations[unknown] = np.append(earlier_gap, gaps[known])[np.searchsorted(known, self.input_rows(unknown))]
        return durations

    @functools.cached_property
    def has_successor_value(self) -> np.ndarray:
        return ~np.isnan(self["next_value"]) if "next_value" in self.roles else np.zeros_like(self.ends)

    def next_values(self) -> np.ndarray:
        """The file's successor values, or else the next row's value. At an end its own stands in."""
        values = np.zeros(self.table.num_rows)
        if "value" in self.roles:
            values = self.following("value")
            values[self.end_rows] = self["value"][self.end_rows]
        return np.where(self.has_successor_value, self["next_value"], values) if "next_value" in self.roles else values

    def complete(self) -> np.ndarray:
        """For each stretch, whether its episode terminates or has a value to bootstrap from."""
        rows = self.stretch_lasts
        complete = self.terminated[rows] | self.has_successor_value[rows]
        later = self.pieces["complete"]["incoming"] != 0
        complete[self.last_stretches] = np.where(self.ends[self.lasts], complete[self.last_stretches], later)
        return complete

    def so_far(self, name: str) -> np.ndarray:
        """For each stretch, how much of a quantity its episode had gathered in earlier chunks."""
        amounts = np.zeros(len(self.stretch_lasts))
        amounts[self.first_stretches] = self.pieces[name]["incoming"]
        return amounts

    def totals(self) -> np.ndarray:
        """Each stretch's sum of rewards."""
        return np.add.reduceat(self.rewards, self.stretch_firsts)

    def summarize(self) -> None:
        """Give each piece its spans for counting steps, rewards and episodes, and for `complete`."""
        cut, still_open = self.ends_in_piece > 0, ~self.ends[self.lasts]
        self.set_span("step", self.stretch_lengths[self.last_stretches] * still_open, 1, cut)
        self.set_span("total", self.totals()[self.last_stretches] * still_open, 1, cut)
        self.set_span("episode", self.ends_in_piece, 1, False)
        self.set_span("complete", self.complete()[self.first_stretches] & cut, 1, cut)

    def set_span(self, name: str, offset: Any, gain: Any, cut: Any) -> None:
        span = self.pieces[name]
        span["offset"], span["gain"], span["cut"] = offset, gain, cut

    def save_pieces(self) -> None:
        stored = self.chunk.open_pieces()
        stored[self.stored_at] = self.pieces
        stored.flush()

    def in_input_order(self, values: np.ndarray) -> np.ndarray:
        return values[self._places] if "order" in self.table.column_names else values

    def input_rows(self, rows: Any) -> Any:
        return self["order"][rows] if "order" in self.table.column_names else rows

    def locate(self, row: int) -> str:
        return self.chunk.file.source.locate(self.chunk.first_row + int(self.input_rows(row)))

    @functools.cached_property
    def _places(self) -> np.ndarray:
        places = np.empty(self.chunk.rows, np.intp)
        places[self["order"]] = np.arange(self.chunk.rows)
        return places

    def _ends_between(self, flags: np.ndarray, next_flags: np.ndarray) -> np.ndarray:
        """Whether an episode ends between two rows with one id."""
        episodes_by = self.chunk.file.episodes_by
        if episodes_by == "group":
            return np.zeros(len(flags), bool)
        # Under an id, a run of flags ends the episode at its last row.
        ending = flags & ~next_flags if episodes_by == "id" else flags
        return (ending & FLAGGED) | (next_flags & START) != 0
