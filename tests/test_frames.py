"""Data frames in and out, and their clocks."""

import datetime
import tempfile
import zoneinfo

import numpy as np
import pytest

import jaxreturns as jr

pa, pd, pl = map(pytest.importorskip, ["pyarrow", "pandas", "polars"])
files = pytest.importorskip("jaxreturns.files")

LIBRARIES = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
# The clocks go forward between the first two.
BERLIN = [datetime.datetime(2024, 3, 31, hour, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")) for hour in (1, 3, 4)]
HOURS = [datetime.timedelta(hours=hours) for hours in range(3)]


@pytest.fixture(autouse=True)
def no_disk(monkeypatch):
    monkeypatch.setattr(tempfile, "mkdtemp", None)


@LIBRARIES
@pytest.mark.parametrize("chunk_rows", [2, 100])
def test_a_frame_comes_back_with_its_rows_and_the_results(make, chunk_rows):
    columns = {"episode": ["b", "a", "b", "a"], "step": [2, 1, 1, 2], "reward": [1, 2, 4, 8], "value": [0.0, 0, 1, 1]}
    frame = make(columns)
    found = files.annotate(frame, gamma=0.5, lam=1, chunk_rows=chunk_rows)
    assert type(found) is type(frame)
    assert pa.table(frame).to_pydict() == columns
    results = {"returns": [1, 6.25, 4.5, 8.5], "complete": [False] * 4, "advantages": [1, 6.25, 3.5, 7.5]}
    assert list(pa.table(found).to_pydict().items()) == [
        *columns.items(),
        *results.items(),
        ("targets", results["returns"]),
    ]
    assert files.inspect(frame).totals.sample.tolist() == [1 + 4, 2 + 8]


def test_pandas_keeps_its_index_and_odd_columns():
    frame = pd.DataFrame({"reward": [1.0, 2, 4], 7: [object(), {}, 3], "done": [0, 1, 0]}, index=[5, 5, 1])
    found = files.annotate(frame, gamma=1)
    pd.testing.assert_frame_equal(found[frame.columns], frame, check_column_type=False)
    assert found[["episode", "step", "returns"]].to_numpy().tolist() == [[0, 0, 3], [0, 1, 2], [1, 0, 4]]


def test_a_clock_can_order_shuffled_rows():
    frame = pd.DataFrame({"episode": 0, "at": BERLIN[::-1], "reward": [1, 2, 4]})
    assert files.annotate(frame, gamma=1, step_column="at")["returns"].tolist() == [1, 3, 7]


def test_ids_in_a_pandas_index_count():
    frame = pd.DataFrame({"episode": pd.Categorical(["a", "b", "a"]), "step": [1, 0, 0], "reward": [1, 2, 4]})
    assert files.annotate(frame.set_index(["episode", "step"]), gamma=1)["returns"].tolist() == [1, 2, 5]


@LIBRARIES
def test_rows_that_are_no_steps_stay_and_have_no_results(make):
    found = files.annotate(make({"episode": [0, 0, 1, 1], "reward": [1, None, 2, None]}), gamma=1)
    assert pa.table(found)["returns"].to_pylist() == [1, None, 2, None]


@LIBRARIES
@pytest.mark.parametrize(("option", "clock"), [("time", BERLIN), ("time", HOURS), ("dt", HOURS[1:2] * 3)])
def test_time_zones_and_timedeltas(make, option, clock):
    options = dict(half_life=3600, reward_kind="amount", rule="left") | {f"{option}_column": "clock"}
    found = files.annotate(make({"reward": [4, 4, 4], "clock": clock}), **options)
    np.testing.assert_allclose(found["returns"].to_numpy(), [7, 6, 4])


@pytest.mark.parametrize("make", [list, pd.Series, pd.Index, pl.Series, pa.array])
@pytest.mark.parametrize("clock", [BERLIN, HOURS])
def test_intervals_takes_time_zones_and_timedeltas(make, clock):
    assert jr.intervals(make(clock)).tolist() == [3600] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jr.intervals([BERLIN[0], datetime.datetime(2025, 1, 1)]), "with a time zone and dates without"),
        (lambda: files.annotate(pl.LazyFrame({"reward": [1]}), gamma=1), "Collect"),
        (lambda: files.annotate(pa.table({"reward": [1], "returns": [1]}), gamma=1), "already has a column 'returns'"),
        (lambda: files.annotate(pd.DataFrame({"reward": [1, np.nan]}), gamma=1), "the frame, row 2, column 'reward'"),
        (lambda: files.annotate({"reward": [1]}, gamma=1), "got dict"),
        (lambda: files.annotate("a.csv", gamma=1), "need an output"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
