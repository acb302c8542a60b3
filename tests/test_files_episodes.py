"""The right episodes or a refusal, whatever signs a store has and however its rows lie."""

import json
import re

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow")
h5py = pytest.importorskip("h5py")
pq = pytest.importorskip("pyarrow.parquet")
files = pytest.importorskip("jaxreturns.files")


def write(folder, *texts, extension="csv"):
    """A file for each text, in which a space ends a row."""
    for number, text in enumerate(texts):
        (folder / f"part{number}.{extension}").write_text(text.replace(" ", "\n") + "\n")
    return folder


def column(inputs, folder, name="returns", **options):
    files.annotate(inputs, folder / ".out.parquet", force=True, **({"gamma": 1} | options))
    return pq.read_table(folder / ".out.parquet")[name].to_pylist()


def known_store(random, folder):
    """Writes known episodes. Returns the true returns, the number of episodes, and whether the store is clean."""
    signs = {sign for sign in ("episode", "step", "done", "is_first") if random.random() < 0.5} or {"done"}
    arrangement = random.choice(["in order", "interleaved", "shuffled"])
    # Only what leaves a trace can be asked for.
    if arrangement == "shuffled":
        signs |= {"step"}
    if arrangement == "interleaved" and not signs & {"episode", "step"}:
        signs |= {"env_id"}
    count, first_step, rows = random.integers(3, 8), random.integers(2), []
    ids = random.permutation(100)[:count] if random.random() < 0.5 else np.arange(count)
    clocks = [0, 0]
    for number in range(count):
        rewards, env = random.integers(-9, 10, random.integers(3, 7)), number % 2
        for step, reward in enumerate(rewards):
            rows.append(
                {
                    **dict(episode=f"e{ids[number]}" if first_step else ids[number], step=step + first_step),
                    **dict(done=step == len(rewards) - 1, is_first=step == 0, env_id=env, reward=reward),
                    **dict(true=rewards[step:] @ 0.5 ** np.arange(len(rewards) - step), tick=clocks[env]),
                }
            )
            clocks[env] += 1
    if arrangement == "interleaved":
        rows.sort(key=lambda row: row["tick"])
    if arrangement == "shuffled":
        random.shuffle(rows)

    table = pa.Table.from_pylist(rows)
    cuts = np.sort(random.choice(np.arange(1, len(rows)), random.integers(3), replace=False))
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(rows)], strict=True)):
        pq.write_table(table.select(["reward", *sorted(signs)])[start:stop], folder / f"part{number}.parquet")

    edges_show = not len(cuts) or signs & {"step", "is_first"}
    clean = {
        "in order": edges_show or "episode" in signs,
        "interleaved": edges_show and signs & {"episode", "env_id"},
        "shuffled": "episode" in signs,
    }
    return table["true"].to_pylist(), count, bool(clean[arrangement])


@pytest.mark.parametrize("seed", range(300))
def test_known_episodes_give_their_returns_or_a_refusal(tmp_path, seed):
    random = np.random.default_rng(seed)
    true, episodes, clean = known_store(random, tmp_path)
    options = dict(chunk_rows=int(random.choice([3, 8, 100])))
    try:
        got = column(tmp_path, tmp_path, gamma=0.5, **options)
    except ValueError as refusal:
        assert not clean, refusal
        with pytest.raises(ValueError, match=re.escape(str(refusal).removeprefix("annotate"))):
            files.inspect(tmp_path, **options)
        if "--files joined" not in str(refusal):
            assert "--episode-column" in str(refusal)
            return
        options["files"] = "joined"
        got = column(tmp_path, tmp_path, gamma=0.5, **options)
    assert got == true
    assert files.inspect(tmp_path, **options).episodes == episodes


@pytest.mark.parametrize(
    ("texts", "message", "cure", "returns"),
    [
        (["episode,reward 0,1 1,2", "episode,reward 0,4 1,8"], "--files", dict(files="separate"), [1, 2, 4, 8]),
        (["episode,reward 0,1 0,2", "episode,reward 0,4"], "--files", dict(files="joined"), [7, 6, 4]),
        (["reward 1 2", "reward 4"], "--files", dict(files="separate"), [3, 2, 4]),
        (
            ["episode,reward,done 0,1,1 1,2,0", "episode,reward,done 0,4,0 0,8,1 1,16,1"],
            "--files",
            dict(files="separate"),
            [1, 2, 12, 8, 16],
        ),
        (
            ["episode,step,reward 0,2,1 0,1,2 0,0,4", "episode,step,reward 0,0,8 0,1,16"],
            "--files separate",
            dict(files="separate"),
            [1, 3, 7, 24, 16],
        ),
        (["RolloutID,reward 4,1 4,2 9,4"], "--episode-column RolloutID", dict(episode_column="RolloutID"), [3, 2, 4]),
        (
            ["patient_id,reward a,1 b,2 a,4"],
            "--episode-column patient_id",
            dict(episode_column="patient_id"),
            [5, 2, 4],
        ),
        (["seed,episode,reward 1,0,1 1,0,2 2,0,4"], "--env-column seed", dict(env_column="seed"), [3, 2, 4]),
        (["player,episode,reward x,0,1 o,0,2 x,0,4"], "'player'", dict(agent_column="player"), [5, 2, 4]),
        (["player,episode,reward x,0,1 o,0,2 x,0,4"], "--ignore-column", dict(ignore_column="player"), [7, 6, 4]),
        (["reward,game_over 1,0 2,1 4,0"], "--done-column game_over", dict(done_column="game_over"), [3, 2, 4]),
        (["reward,first 1,1 2,0 4,1"], "--start-column first", dict(start_column="first"), [3, 2, 4]),
        (["reward,stop 1,1 2,1", "reward,done 4,1"], "--done-column", dict(done_column="stop"), [1, 2, 4]),
        (["episode,step,reward 0,0,1 0,1,2 0,3,4"], "--step-column step", dict(step_column="step"), [7, 6, 4]),
        (["step,reward,w 0,1,a 0,2,b 1,4,a 1,8,b"], "--env-column", dict(env_column="w"), [5, 10, 4, 8]),
        (["step,reward,done 9,1,0 9,2,1 9,4,0"], "--ignore-column step", dict(ignore_column="step"), [3, 2, 4]),
        (["rollout,reward 7,1 8,2"], "--episode-column rollout", dict(episode_column="rollout"), [1, 2]),
        (["agent,reward 0.5,1 0.75,2"], "--ignore-column agent", dict(ignore_column="agent"), [3, 2]),
        (["episode,steps,reward 0,2,1 0,2,2 1,1,4"], "--ignore-column steps", dict(ignore_column="steps"), [3, 2, 4]),
    ],
)
@pytest.mark.parametrize("chunk_rows", [2, 100])
def test_a_refusal_names_the_option_that_settles_it(tmp_path, texts, message, cure, returns, chunk_rows):
    write(tmp_path, *texts)
    with pytest.raises(ValueError, match=message):
        column(tmp_path, tmp_path, chunk_rows=chunk_rows)
    with pytest.raises(ValueError, match=message):
        files.inspect(tmp_path, chunk_rows=chunk_rows)
    assert column(tmp_path, tmp_path, chunk_rows=chunk_rows, **cure) == returns


@pytest.mark.parametrize(
    ("text", "returns"),
    [
        ("reward,action_id,success 1,3,0 2,3,1 4,5,0", [7, 6, 4]),
        ("id,reward 10,1 11,2 12,4", [7, 6, 4]),
        ("reward,done,run_id,finished,end 1,0,a,0,0.5 2,1,a,1,1 4,0,b,0,3", [3, 2, 4]),
        ("reward,done,is_last 1,1,0 2,0,1 4,0,0", [1, 2, 4]),
        ("reward,not_done 1,1 2,0 4,1", [3, 2, 4]),
        ("step,reward 0,1 1,2 0,4", [3, 2, 4]),
        ("episode,step,reward 0,0,1 1,1,2 1,2,4 0,3,8", [9, 6, 4, 8]),
        ("eps_id,agent_id,reward 0,,1 0,,2 1,,4", [3, 2, 4]),
    ],
)
@pytest.mark.parametrize("chunk_rows", [1, 100])
def test_stores_that_need_no_option(tmp_path, text, returns, chunk_rows):
    assert column(write(tmp_path, text), tmp_path, chunk_rows=chunk_rows) == returns


@pytest.mark.parametrize("chunk_rows", [1, 2, 100])
def test_rows_that_close_every_episode_are_counted_and_others_refused(tmp_path, chunk_rows):
    text = "episode_id,transition_number,reward 0,0,1 0,1,2 0,, 1,0,4 1,,"
    summary = files.annotate(write(tmp_path, text), tmp_path / ".a.csv", gamma=1, chunk_rows=chunk_rows)
    assert (summary.steps, summary.skipped_rows) == (3, {"a final state with no reward": 2})
    assert column(tmp_path, tmp_path, chunk_rows=chunk_rows) == [3, 2, 4]
    for bad, row in ((text.replace("1,,", "1,1,8"), 3), (text.replace("1,0,4", "1,0,4 1,1, 1,2,8"), 5)):
        with pytest.raises(ValueError, match=f"row {row}, column 'reward'"):
            column(write(tmp_path, bad), tmp_path, chunk_rows=chunk_rows)


def test_annotate_reports_what_inspect_does(tmp_path):
    write(tmp_path, "episode,reward,done,timestamp 0,1,0,5 0,2,1,4 0,4,0,6")
    summary = files.annotate(tmp_path, tmp_path / ".a.csv", gamma=1)
    assert summary.suspects == files.inspect(tmp_path).suspects
    assert summary.suspects["steps after which time runs backwards"] == 1


def test_hdf5_groups_count_whatever_their_names_and_flags_split_them(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a1/rewards"], file["bf/rewards"], file["metadata/seed"] = [1.0, 2], [4.0], 3
        file["env_0/rewards"], file["env_0/terminals"] = [8.0, 16, 32, 64], [0, 1, 0, 1]
    assert column(tmp_path, tmp_path) == [3, 2, 4, 24, 16, 96, 64]
    assert column(tmp_path, tmp_path, "episode") == ["a1", "a1", "bf", *["env_0"] * 4]
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["c/terminals"] = [1]
    with pytest.raises(ValueError, match=r"group /c.* no rewards"):
        column(tmp_path, tmp_path)


@pytest.mark.parametrize(
    "splits", [dict(indices=[2]), dict(episode_ends=[2, 3]), dict(ep_lens=[2, 1]), dict(episode_start_idxs=[0, 2])]
)
def test_offsets_split_flat_arrays(tmp_path, splits):
    np.savez(tmp_path / "a.npz", rewards=[1, 2, 4], **splits)
    assert column(tmp_path, tmp_path) == [3, 2, 4]


def test_arrays_that_leave_the_episodes_in_doubt(tmp_path):
    np.savez(tmp_path / "a.npz", rewards=[1, 2, 4], episode_ends=[1, 2])
    with pytest.raises(ValueError, match="--ignore-column episode_ends"):
        column(tmp_path / "a.npz", tmp_path)
    assert column(tmp_path / "a.npz", tmp_path, ignore_column="episode_ends") == [7, 6, 4]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["rewards"], file["one/rewards"] = [7.0], [1.0, 2, 4]
    with pytest.raises(ValueError, match="/one/rewards could each be"):
        column(tmp_path / "a.h5", tmp_path)


def test_an_extra_value_bootstraps_only_the_last_row(tmp_path):
    np.savez(tmp_path / "a.npz", rewards=[1, 2], values=[10, 20, 40], truncated=[True, False])
    assert column(tmp_path, tmp_path) == [1 + 10, 2 + 40]


@pytest.mark.parametrize("form", ["lines", "batch", "parquet", "frame"])
def test_flags_inside_structs_count(tmp_path, form):
    infos = [{}, {"TimeLimit.truncated": True}, {"game_over": True}, {}]
    columns = {"reward": [1, 2, 4, 8], "info": infos}
    inputs, table = tmp_path, pa.table(columns)
    if form == "lines":
        lines = (json.dumps({"reward": r, "info": info}) for r, info in zip(*columns.values(), strict=True))
        (tmp_path / "a.jsonl").write_text("\n".join(lines))
    elif form == "batch":
        (tmp_path / "a.json").write_text(json.dumps(columns))
    elif form == "parquet":
        pq.write_table(table, tmp_path / "a.parquet")
    else:
        inputs = table
    with pytest.raises(ValueError, match=r"--done-column info\.game_over"):
        column(inputs, tmp_path)
    assert column(inputs, tmp_path, done_column="info.game_over") == [3, 2, 4, 8]


def test_an_empty_cell_in_a_file_of_one_column_is_no_empty_row(tmp_path):
    with pytest.raises(ValueError, match="row 2, column 'reward'"):
        column(write(tmp_path, 'reward 1  "" 2'), tmp_path)


def test_a_file_that_its_folder_passes_over_is_read_if_named(tmp_path):
    write(tmp_path, "reward,done 1,1")
    (tmp_path / "_more.csv").write_text("reward,done\n2,1\n")
    assert list(files.inspect(tmp_path).passed_over) == [str(tmp_path / "_more.csv")]
    found = files.inspect([tmp_path, tmp_path / "_more.csv"])
    assert (found.steps, found.passed_over) == (2, {})


def test_a_numbered_folder_is_not_minari(tmp_path):
    folder = tmp_path / "runs" / "42"
    folder.mkdir(parents=True)
    (folder / "metadata.json").write_text('{"lr": 0.1}')
    table = {"rewards": [1, 2, 4, 8], "terminations": [0, 1, 0, 0], "truncations": [0] * 4, "mine": [0, 0, 0, 1]}
    pq.write_table(pa.table(table), folder / "part-0.parquet")
    assert column(folder, tmp_path) == [3, 2, 12, 8]
    assert column(folder, tmp_path, episode_column="mine") == [3, 2, 4, 8]


@pytest.mark.parametrize("extension", ["parquet", "csv", "jsonl", "npz", "hdf5"])
def test_a_second_run_passes_over_the_first_output(tmp_path, extension):
    output = write(tmp_path, "reward,done,action 1,0,a 2,1,b") / f"out.{extension}"
    for _ in range(2):
        summary = files.annotate(tmp_path, output, gamma=1, keep_all=True, force=True)
    assert (summary.steps, summary.passed_over) == (2, {str(output): "an output of annotate"})
    assert column(output, tmp_path, gamma=0.5) == [2, 2]


def test_rllib_policies_and_packed_episodes(tmp_path):
    batch = {"eps_id": [5, 5], "rewards": [1, 2], "obs": "x" * 300}
    (tmp_path / "a.json").write_text(json.dumps({"policy_batches": {"cat": batch, "mouse": batch}}))
    assert column(tmp_path / "a.json", tmp_path) == [3, 2, 3, 2]
    with pytest.raises(ValueError, match=r"'obs'.*compressed"):
        column(tmp_path / "a.json", tmp_path, keep="obs")
    pq.write_table(pa.table({"item": [b"\x81\xa3"]}), tmp_path / "b.parquet")
    with pytest.raises(ValueError, match="output_write_episodes=False"):
        files.inspect(tmp_path / "b.parquet")


@pytest.mark.parametrize("ids", [[1 << 62, -(1 << 62)], ["b", "a"], [b"\xff", b"\xfe"], [0.5, 0.25], [2**64 - 1, 7]])
def test_any_kind_of_id_is_sorted(tmp_path, ids):
    ids = pa.array(ids * 2, pa.uint64() if ids[1] == 7 else None)
    pq.write_table(pa.table({"episode": ids, "reward": [1, 2, 4, 8]}), tmp_path / "a.parquet")
    assert column(tmp_path, tmp_path, chunk_rows=3) == [5, 10, 4, 8]


@pytest.mark.parametrize("edge", [0, 1 << 15, 1 << 31, 1 << 62])
def test_ids_and_steps_may_outgrow_a_narrow_integer(edge):
    ids, steps = [edge - 2, edge - 1, edge, edge + 1] * 2, [edge - 1] * 4 + [edge] * 4
    table = pa.table({"episode": ids, "step": steps, "reward": [1, 2, 4, 8, 16, 32, 64, 128]})
    found = files.annotate(table.rename_columns(["traj_id", "t", "reward"]), gamma=1, chunk_rows=2)
    assert found["returns"].to_pylist() == [17, 34, 68, 136, 16, 32, 64, 128]
    assert found["episode"].equals(table["episode"]) and found["step"].type == pa.int64()


@pytest.mark.parametrize("spread", ["even", "uneven"])
def test_many_small_shares_are_regrouped_in_order(tmp_path, spread):
    from jaxreturns.files import engine, exchange, scratch

    sizes = np.random.default_rng(0).integers(8, size=(196, 190))
    if spread == "uneven":
        np.fill_diagonal(sizes, 3000)
    tasks = [np.repeat(np.arange(len(row)), row) for row in sizes]
    task_of_row, shelf = np.concatenate(tasks), scratch.Scratch(tmp_path)
    rows = np.split(np.arange(sizes.sum()), np.cumsum(sizes.sum(axis=1))[:-1])
    tables = [shelf.shelve(pa.table({"row": part})) for part in rows]
    with engine.start(None, 2, False) as run:
        dealt = list(exchange.deal(tables, sizes, shelf, run))
    assert len(dealt) == 190
    for task, shares in enumerate(dealt):
        assert len(shares) <= 14
        assert max(len(share.shelved.load()) for share in shares) <= 2 * max(map(len, rows))
        np.testing.assert_array_equal(exchange.gather(shares)["row"], np.flatnonzero(task_of_row == task))
        exchange.release(shares)
    assert not any(tmp_path.iterdir())


def test_a_shuffled_store_of_many_chunks_is_regrouped_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxreturns.files.exchange.MOST_SHARES_A_TASK", 2)
    episode, step = np.divmod(np.random.default_rng(0).permutation(2000), 50)
    pq.write_table(pa.table({"episode": episode, "step": step, "reward": episode}), tmp_path / "a.parquet")
    assert column(tmp_path, tmp_path, chunk_rows=100) == (episode * (50 - step)).tolist()


def test_keys_too_wide_for_one_integer_are_sorted_stably():
    from jaxreturns.files.sorting import stable_order

    keys = np.random.default_rng(0).integers(2, size=(4, 200)) << 23
    for count in (1, 4):
        table = pa.table({str(place): key for place, key in enumerate(keys[:count])})
        np.testing.assert_array_equal(stable_order(table), np.lexsort(keys[:count][::-1]))
