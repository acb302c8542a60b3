"""`annotate` and `inspect` from Python, against a row-by-row statement of what they should give."""

import gzip
import json
import os
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxreturns as jr

pa = pytest.importorskip("pyarrow")
h5py = pytest.importorskip("h5py")
pq, csv = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow.csv")
files = pytest.importorskip("jaxreturns.files")

CLEAN = "episode,reward,done,time\n7,1.5,false,0\n7,2,false,0.5\n7,4,true,2\n8,-8,false,0\n8,1,false,1\n"
HALVING = dict(half_life=0.5, reward_kind="amount", rule="left", time_column="time")
CLEAN_RETURNS = [1.5 + (2 + 4 / 8) / 2, 2 + 4 / 8, 4, -8 + 1 / 4, 1]


def annotated(inputs, folder, **options):
    files.annotate(inputs, folder / "_out.parquet", force=True, **options)
    return {name: column.to_numpy() for name, column in zip(*names_and_columns(folder / "_out.parquet"), strict=True)}


def names_and_columns(path):
    table = pq.read_table(path)
    return table.column_names, table.columns


def saved(folder, name, text):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


def random_log(seed, rows=60, ids=4):
    random = np.random.default_rng(seed)
    return {
        "episode": random.integers(ids, size=rows),
        "reward": random.normal(size=rows),
        "value": random.normal(size=rows),
        "terminated": random.random(rows) < 0.15,
        "truncated": random.random(rows) < 0.1,
        "time": random.random(rows).cumsum() + 1e9,
    }


def by_hand(log, rate, lam):
    """Split into episodes with plain Python, and solve each with the reference."""
    rows, episodes = len(log["reward"]), []
    flagged = log["terminated"] | log["truncated"]
    for key in np.unique(log.get("episode", 0)):
        own = np.flatnonzero(log["episode"] == key) if "episode" in log else np.arange(rows)
        ends = flagged[own] & (~np.append(flagged[own[1:]], False) if "episode" in log else True)
        episodes += filter(len, np.split(own, np.flatnonzero(ends) + 1))
    gaps = np.full(rows, np.nan)
    for own in episodes:
        gaps[own[:-1]] = np.diff(log["time"][own])
    known = np.flatnonzero(~np.isnan(gaps))

    expected = {name: np.zeros(rows) for name in ("episode", "step", "returns", "advantages", "targets", "complete")}
    for number, own in enumerate(episodes):
        dt = jr.intervals(log["time"][own]) if len(own) > 1 else gaps[known[max(np.searchsorted(known, own[0]) - 1, 0)]]
        over, values = log["terminated"][own[-1]], log["value"][own]
        last_value = 0 if over else log.get("next_value", log["value"])[own[-1]]
        next_values = np.append(log["next_value"][own[:-1]] if "next_value" in log else values[1:], last_value)
        common = dict(gamma=jr.continuous_discount(dt, rate=rate, reward_kind="rate"), next_values=next_values)
        expected["returns"][own] = jr.reference.discounted_returns(log["reward"][own], **common)
        expected["advantages"][own], expected["targets"][own] = jr.reference.gae(
            log["reward"][own], values, lam=lam, **common
        )
        expected["episode"][own] = log["episode"][own] if "episode" in log else number
        expected["step"][own], expected["complete"][own] = np.arange(len(own)), over or "next_value" in log
    return expected, episodes


def write_split(log, folder, cuts):
    table = pa.table(log)
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(table)], strict=True)):
        pq.write_table(table[start:stop], folder / f"part{number * 5}.parquet")


def assert_annotates_as_by_hand(log, folder, **options):
    got = annotated(folder, folder, rate=0.3, reward_kind="rate", time_column="time", lam=0.8, **options)
    for name, expected in by_hand(log, 0.3, 0.8)[0].items():
        np.testing.assert_allclose(got[name], expected, rtol=1e-12, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(("ids", "successors"), [(0, False), (1, True), (4, False), (25, True)])
@given(
    seed=st.integers(0, 999),
    chunk_rows=st.sampled_from([2, 7, 100]),
    cuts=st.lists(st.integers(0, 40), max_size=3).map(sorted),
    workers=st.integers(1, 3),
)
def test_results_do_not_depend_on_chunks_files_or_workers(
    tmp_path_factory, ids, successors, seed, chunk_rows, cuts, workers
):
    folder, log = tmp_path_factory.mktemp("log"), random_log(seed, 40, ids or 1)
    if not ids:
        del log["episode"]
    if successors:
        log["next_value"] = np.cos(log["value"])
    write_split(log, folder, cuts)
    assert_annotates_as_by_hand(log, folder, chunk_rows=chunk_rows, workers=workers, files="joined")


def test_inspect_counts_across_chunks(tmp_path):
    log = random_log(0)
    write_split(log, tmp_path, [20])
    found, episodes = (
        files.inspect(tmp_path, chunk_rows=7, files="joined", plot=tmp_path / "plot.png"),
        by_hand(log, 1, 1)[1],
    )
    assert (found.files, found.steps, found.episodes) == (2, 60, len(episodes))
    np.testing.assert_allclose(np.sort(found.totals.sample), sorted(log["reward"][own].sum() for own in episodes))
    assert (found.lengths.low, found.lengths.high) == (min(map(len, episodes)), max(map(len, episodes)))
    assert found.gaps.high == pytest.approx(max(np.diff(log["time"][own]).max(initial=0) for own in episodes))
    assert found.suspects["episodes that reuse an id"] == len(episodes) - 4
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.upper(),
        CLEAN.replace("\n8,-", "\n\n,,,\n  \n8,-") + ",,,\n\n",
        "Reward, by episode\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n7,2", "\n7.0,2").replace("true", "1").replace("false", "0.0"),
        "episode,reward,done,time\n7,1.5,0,2024-02-28T23:59:59Z\n7,2,0,2024-02-29 00:59:59.5+01:00\n"
        "7,4,1,2024/02/29 00:00:01Z\n8,-8,0,01.03.2024 00:00:00 UTC\n8,1,0,2024-03-01T00:00:01Z\n",
    ],
)
def test_csv_as_people_save_it(tmp_path, text):
    for path in (saved(tmp_path, "a.CSV", text), saved(tmp_path, "a.csv.gz", gzip.compress(text.encode()))):
        got = annotated(path, tmp_path, **HALVING)
        np.testing.assert_allclose(got["returns"], CLEAN_RETURNS)
        assert (got["episode"].tolist(), got["complete"].tolist()) == ([7, 7, 7, 8, 8], [1, 1, 1, 0, 0])


REWARDS = np.array([1.0, 2, 4, 8, 16])
ENDS = np.array([False, False, True, False, True])


def write_groups(path, parent, prefix, flag, runs):
    with h5py.File(path, "w") as file:
        file[f"{parent}{prefix}10/rewards"], file[f"{parent}{prefix}10/{flag}"] = REWARDS[3:], [runs, True]
        file[f"{parent}{prefix}9/rewards"], file[f"{parent}{prefix}9/{flag}"] = REWARDS[:3], [False, runs, True]


def write_d4rl(path):
    with h5py.File(path, "w") as file:
        file["rewards"], file["terminals"], file["timeouts"] = REWARDS[:, None], ENDS[:, None] * 1.0, np.zeros(5, bool)
        file["infos/qpos"] = np.ones((5, 2))


def write_minari_arrow(path):
    for number, rows in ((9, slice(3)), (10, slice(3, 5))):
        (path / "data" / str(number)).mkdir(parents=True)
        ends = np.append(ENDS[rows], False)
        table = pa.table({"rewards": np.append(REWARDS[rows], 0), "terminations": ends, "truncations": ends & False})
        with pa.ipc.new_file(path / "data" / str(number) / "part-0.arrow", table.schema) as writer:
            writer.write_table(table)
        (path / "data" / str(number) / "metadata.json").write_text("{}")


def write_lerobot(path):
    (path / "meta").mkdir(parents=True)
    (path / "meta" / "episodes.jsonl").write_text('{"episode_index": 9}')
    columns = {"episode_index": [9, 9, 9, 10, 10], "next.reward": REWARDS, "next.done": [False, True, True, True, True]}
    write_split(columns, path, [2])


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


LAYOUTS = {
    "minari.hdf5": lambda path: write_groups(path, "", "episode_", "terminations", False),
    "robomimic.h5": lambda path: write_groups(path, "data/", "demo_", "dones", True),
    "d4rl.hdf5": write_d4rl,
    "minari": write_minari_arrow,
    "lerobot": write_lerobot,
    "rllib.json": lambda path: write_lines(
        path,
        {"type": "SampleBatch", "eps_id": [9, 9], "rewards": [1, 2], "terminateds": [0, 0], "truncateds": [0, 0]},
        {"eps_id": [9, 10, 10], "rewards": [4, 8.0, 16], "terminateds": [True, False, True], "truncateds": [0, 0, 0]},
    ),
    "steps.jsonl": lambda path: write_lines(
        path, *({"reward": r, "done": bool(d)} for r, d in zip(REWARDS, ENDS, strict=True))
    ),
    "starts.npz": lambda path: np.savez_compressed(
        path, rewards=REWARDS, episode_starts=np.roll(ENDS, 1), totals=[7, 24]
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("chunk_rows", [1, 100])
def test_layouts(tmp_path, name, chunk_rows):
    LAYOUTS[name](tmp_path / name)
    got = annotated(tmp_path / name, tmp_path, gamma=0.5, chunk_rows=chunk_rows)
    assert got["returns"].tolist() == [3, 4, 4, 16, 16]
    assert got["step"].tolist() == [0, 1, 2, 0, 1]
    first_id = 0 if name in ("d4rl.hdf5", "steps.jsonl", "starts.npz") else 9  # These have no ids of their own.
    assert got["episode"].tolist() == [first_id] * 3 + [first_id + 1] * 2
    assert got["complete"].tolist() == [True] * 3 + [name != "starts.npz"] * 2


def test_groups_with_one_name_in_two_files_are_two_episodes(tmp_path):
    for name in ("a.h5", "b.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["episode_0/rewards"] = [1.0, 2]
    assert annotated(str(tmp_path / "*.h5"), tmp_path, gamma=1)["returns"].tolist() == [3, 2, 3, 2]


@pytest.mark.parametrize("header", ["env_id,reward,done,other", "env_id,reward,done,episode"])
def test_each_environment_has_its_own_episodes(tmp_path, header):
    path = saved(tmp_path, "a.csv", header + "\n0,1,0,0\n1,2,1,0\n0,4,1,0\n1,8,0,1\n")
    got = annotated(path, tmp_path, gamma=1)
    assert (got["returns"].tolist(), got["episode"].tolist()) == ([5, 2, 4, 8], [0, 0, 0, 1])


def test_nanosecond_stamps_and_a_dt_column(tmp_path):
    stamps = 1_700_000_000_000_000_001 + np.arange(3)
    columns = {"reward": [1, 1, 1], "ticks": stamps, "date": stamps.astype("datetime64[ns]"), "took": [1, 1, 1]}
    write_split(columns, tmp_path, [])
    for options in (dict(time_column="ticks"), dict(time_column="date", half_life=1e-9), dict(dt_column="took")):
        got = annotated(tmp_path, tmp_path, **(dict(half_life=1, reward_kind="amount") | options))
        np.testing.assert_allclose(got["returns"], [0.875, 0.75, 0.5], rtol=1e-6)


def test_every_output_format_keeps_values_and_text(tmp_path):
    path = saved(tmp_path, "a.csv", "episode,reward,x,code,=note\n=1+1,1,-2,007,@a\n=1+1,2,-2.5,8,-b\nb,4,,9,plain\n")
    for extension in ("parquet", "csv", "jsonl", "npz"):
        files.annotate(path, tmp_path / f"out.{extension}", gamma=0.5, keep=["x", "code", "=note"], chunk_rows=1)
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.to_pydict() == {
        **{"episode": ["=1+1", "=1+1", "b"], "step": [0, 1, 0], "reward": [1, 2, 4], "returns": [2, 2, 4]},
        **{"complete": [False] * 3, "x": [-2, -2.5, None], "code": ["007", "8", "9"], "=note": ["@a", "-b", "plain"]},
    }
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == table.to_pylist()
    with np.load(tmp_path / "out.npz") as arrays:
        for name in table.column_names:
            np.testing.assert_array_equal(arrays[name], table[name].to_numpy().astype(arrays[name].dtype))
    as_csv = csv.read_csv(tmp_path / "out.csv").to_pydict()
    assert (as_csv["episode"][0], as_csv["'=note"], as_csv["x"][1]) == ("'=1+1", ["'@a", "'-b", "plain"], -2.5)


def test_wide_columns_are_kept_and_pickles_are_never_loaded(tmp_path):
    observations = np.arange(30, dtype="f4").reshape(5, 3, 2)
    np.savez(tmp_path / "a.npz", rewards=REWARDS, obs=observations, infos=np.array([{}] * 5))
    files.annotate(tmp_path / "a.npz", tmp_path / "out.npz", gamma=1, keep="obs", chunk_rows=2)
    with np.load(tmp_path / "out.npz") as arrays:
        np.testing.assert_array_equal(arrays["obs"], observations)
    with pytest.raises(ValueError, match=r"'infos'.*pickled"):
        annotated(tmp_path / "a.npz", tmp_path, gamma=1, keep="infos")
    with pytest.raises(ValueError, match="CSV cannot hold"):
        files.annotate(tmp_path / "a.npz", tmp_path / "out.csv", gamma=1, keep="obs")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("7,2,", "7,,"), r"a.csv, row 2, column 'reward': .* empty"),
        (CLEAN.replace("7,4,", "7,n/a,"), r"a.csv, row 3, column 'reward': .* 'n/a'"),
        (CLEAN.replace("7,4,", "7,NaN,"), r"row 3, column 'reward'"),
        (CLEAN.replace("7,4,", '7,"1,234",'), r"row 3, column 'reward'"),
        (CLEAN.replace(",", ";").replace("-8", "-8,5"), r"row 1, column 'reward': .* decimal comma"),
        (CLEAN.replace("true", "0.5"), r"row 3, column 'done'"),
        (CLEAN.replace("\n8,1", "\n,1"), r"row 5, column 'episode'"),
        (CLEAN.replace("true,2", "true,0.25"), r"row 2, column 'time': time runs backwards"),
        (CLEAN[:-9], r"a.csv, row 5, column 'done': .* cut off"),
        (CLEAN.replace("time", "clock"), r"no column 'time' .* It has: episode, reward, done, clock"),
        (CLEAN.replace("reward", "score"), r"no reward column"),
        (CLEAN.replace("episode", "rewards"), r"'rewards' and 'reward' could each be reward"),
        ("reward,time\n1,01/02/2024 10:00\n", r"row 1, column 'time': .* ambiguous"),
        ("reward,time\n", "no steps"),
        ("", "empty"),
    ],
)
@pytest.mark.parametrize("chunk_rows", [2, 100])
def test_bad_data_is_refused_with_file_row_and_column(tmp_path, text, message, chunk_rows):
    with pytest.raises(ValueError, match=message):
        annotated(saved(tmp_path, "a.csv", text), tmp_path, **HALVING, chunk_rows=chunk_rows)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


@pytest.mark.parametrize("name", ["rllib.json", "starts.npz", "d4rl.hdf5", "a.parquet", "a.csv.gz"])
def test_a_cut_off_file_is_refused(tmp_path, name):
    others = {
        "a.parquet": lambda path: pq.write_table(pa.table({"reward": REWARDS}), path),
        "a.csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN.encode())),
    }
    (LAYOUTS | others)[name](tmp_path / name)
    saved(tmp_path, name, (tmp_path / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name}.*cut off"):
        annotated(tmp_path / name, tmp_path, gamma=1)


def test_a_bad_cell_in_a_group_is_located(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["episode_0/rewards"], file["episode_1/rewards"] = [1.0, 2], [1, 2, np.nan]
    with pytest.raises(ValueError, match="group /episode_1, row 3, column 'rewards'"):
        files.inspect(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no discount"),
        (dict(gamma=2), "gamma is 2"),
        (dict(gamma=1, time_column="time"), "ignores time"),
        (dict(rate=1, time_column="time"), "--reward-kind"),
        (dict(rate=1, reward_kind="rate"), "--time-column and --dt-column"),
        (dict(gamma=1, lam=1), "--lam needs values"),
        (dict(gamma=1, keep="reward"), "clash"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        annotated(saved(tmp_path, "a.csv", CLEAN), tmp_path, **options)


def test_nothing_is_replaced_by_accident(tmp_path):
    source, old = saved(tmp_path, "a.csv", CLEAN), saved(tmp_path, "old.csv", "old")
    (tmp_path / "link.csv").symlink_to(source)
    for output in (source, tmp_path / "link.csv"):
        with pytest.raises(ValueError, match="one of the inputs"):
            files.annotate(source, output, gamma=1, force=True)
    with pytest.raises(ValueError, match="--force"):
        files.annotate(source, old, gamma=1)
    assert (source.read_text(), old.read_text()) == (CLEAN, "old")


def test_a_cluster_that_loses_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    log = random_log(1, rows=600)
    write_split(log, tmp_path, list(range(10, 600, 10)))
    settings = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        victim, killed = next(iter(client.run(os.getpid).values())), []

        def kill_once_work_has_begun():
            deadline = time.monotonic() + 120
            while not any(tmp_path.glob(".jaxreturns-*/*.rows")) and time.monotonic() < deadline:
                time.sleep(0.002)
            os.kill(victim, signal.SIGKILL)
            killed.append(not (tmp_path / "_out.parquet").exists())

        killer = threading.Thread(target=kill_once_work_has_begun)
        killer.start()
        assert_annotates_as_by_hand(log, tmp_path, cluster=cluster.scheduler_address, files="joined", chunk_rows=50)
        killer.join()

        for rows in (np.arange(40), np.random.default_rng(0).permutation(40)):
            pq.write_table(pa.table({"episode": rows // 4, "step": rows % 4, "reward": [1] * 40}), tmp_path / "_a.pq")
            got = annotated(tmp_path / "_a.pq", tmp_path, gamma=1, chunk_rows=7, cluster=cluster.scheduler_address)
            assert got["returns"].tolist() == (4 - rows % 4).tolist()
    assert killed == [True]


@pytest.mark.parametrize("switch", ["force", "keep_all", "progress"])
def test_a_switch_is_not_read_for_its_truth(tmp_path, switch):
    (tmp_path / "in.csv").write_text("reward\n1\n")
    (tmp_path / "out.csv").write_text("mine")
    with pytest.raises(ValueError, match=f"{switch} is 'no'"):
        files.annotate(tmp_path / "in.csv", tmp_path / "out.csv", gamma=1, **{switch: "no"})
    assert (tmp_path / "out.csv").read_text() == "mine"
