"""The commands, as a user runs them."""

import gzip
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from stores import STORES

from jaxreturns import cli

COMMAND = [sys.executable, "-m", "jaxreturns"]


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command here. Returns what it printed, or its refusal."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["jaxreturns", *map(str, words)])
        with pytest.raises(SystemExit) as leaving:
            cli.main()
        return leaving.value.code or capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--rate 0.1 --epsilon 0.1 --dt 0.05", {"horizon": 23.0259, "gamma": 0.995012, "half-life": 6.93147}),
        ("--gamma 0.5", {"half-life": 1, "rate": np.log(2)}),
        ("--gamma 0.25 --half-life 3", {"dt": 6}),
        ("--horizon 20 --half-life 10", {"epsilon": 0.25}),
        ("--horizon 10 --epsilon 0.01 --dt 5", {"gamma": 0.1}),
        ("--gamma 0.99 --lam 0.95", {"horizon": 99.4992, "trace": 16.3016}),
        ("--gamma 1 --lam 0.5 --epsilon 0.25", {"trace": 2}),
        ("--half-life 2 --dt 2 --lam 0.5 --epsilon 0.25", {"horizon": 4, "trace": 2}),
        ("--gamma 0.5 --lam 0", {"trace": 0}),
    ],
)
def test_horizon(run, options, expected):
    printed = dict(line.replace(",", "").split()[:2] for line in run("horizon", *options.split()).splitlines())
    assert {key: float(printed[key]) for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_refusal_is_one_message_and_no_traceback():
    result = subprocess.run([*COMMAND, "horizon", "--rate", "1", "--half-life", "1"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "disagree" in result.stderr


def test_a_missing_extra_says_what_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[bench]"' in run("bench", "--plot", "plot.png")


@pytest.fixture
def annotate(run, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")

    def annotate(*words):
        assert run("annotate", *words, "-o", tmp_path / "out.parquet", "--force").startswith("Wrote")
        table = parquet.read_table(tmp_path / "out.parquet")
        return {name: table[name].to_numpy() for name in table.column_names}

    return annotate


@pytest.mark.parametrize("name", STORES)
def test_worked_stores(run, tmp_path, name):
    parquet, store, output = pytest.importorskip("pyarrow.parquet"), STORES[name], tmp_path / "out.parquet"
    for file, text in store.files.items():
        (tmp_path / file).write_text(text)
    printed = run("annotate", tmp_path, "-o", output, *store.options.split())
    if output.exists():
        assert parquet.read_table(output)["returns"].to_pylist() == pytest.approx(store.returns)
    else:
        assert store.or_refusal_naming in printed.replace(str(tmp_path), "")


def test_annotate_says_what_it_left_out(run, tmp_path):
    pytest.importorskip("jaxreturns.files", exc_type=ImportError)
    (tmp_path / "a.csv").write_text("episode,seed,reward\n0,1,1\n0,2,1\n0,2,\n")
    (tmp_path / "b.csv.bz2").touch()
    printed = run("annotate", tmp_path, "-o", tmp_path / "out.csv", "--gamma", 1, "--ignore-column", "seed")
    assert "a final state with no reward: 1" in printed
    assert "b.csv.bz2 (not a rollout format)" in printed


def test_real_lerobot(annotate, real_data):
    got = annotate(real_data / "lerobot_pusht.arrow", "--gamma", 0.99)
    assert got["step"].tolist() == list(range(161))
    assert (got["reward"].sum(), got["returns"][0]) == pytest.approx((22.739466, 7.721919), abs=2e-6)


def test_real_imitation(annotate, real_data):
    got = annotate(real_data / "imitation_pendulum.npz", "--gamma", 1, "--keep-all")
    with np.load(real_data / "imitation_pendulum.npz") as arrays:
        np.testing.assert_allclose(got["returns"][got["step"] == 0], arrays["rews"].reshape(56, 200).sum(axis=1))
        np.testing.assert_array_equal(np.stack(got["obs"]), arrays["obs"].reshape(56, 201, 3)[:, :-1].reshape(-1, 3))


def test_real_coach(annotate, real_data):
    got = annotate(real_data / "coach_acrobot.csv.gz", "--gamma", 1)
    steps = pytest.importorskip("pandas").read_csv(real_data / "coach_acrobot.csv.gz").dropna(subset="reward")
    assert got["step"].tolist() == steps["transition_number"].tolist()
    assert got["returns"][got["step"] == 0].tolist() == steps.groupby("episode_id")["reward"].sum().tolist()


def test_real_rllib(annotate, run, real_data):
    path = real_data / "cartpole.json.gz"
    with gzip.open(path) as file:
        targets = np.concatenate([json.loads(line)["value_targets"] for line in file])
    np.testing.assert_allclose(annotate(path, "--gamma", 0.99)["returns"], targets, rtol=1e-7)
    assert "steps      4137\nepisodes   21" in run("inspect", path)


def test_real_stable_baselines(annotate, real_data):
    got = annotate(real_data / "expert_pendulum.npz", "--gamma", 1)
    with np.load(real_data / "expert_pendulum.npz") as arrays:
        np.testing.assert_allclose(got["returns"][got["step"] == 0], arrays["episode_returns"], rtol=1e-6)


def test_real_minari(annotate, real_data):
    got = annotate(real_data / "door_human.hdf5", "--gamma", 1)
    with pytest.importorskip("h5py").File(real_data / "door_human.hdf5") as file:
        totals = [file[f"episode_{number}"].attrs["rewards_sum"] for number in range(25)]
    np.testing.assert_allclose(got["returns"][got["step"] == 0], totals, rtol=1e-6)


@pytest.mark.parametrize(("clock", "expected"), [("tstamp", 1.799371), ("wall_clock", 1.514495)])
def test_real_deepracer(annotate, real_data, clock, expected):
    got = annotate(
        real_data / "deepracer.csv", *f"--half-life 1 --reward-kind amount --rule left --time-column {clock}".split()
    )
    assert (len(got["step"]), np.count_nonzero(got["step"] == 0)) == (373, 20)
    assert got["returns"][0] == pytest.approx(expected, abs=5e-7)


@pytest.fixture
def overwriting(tmp_path):
    """A command that takes a while to replace a file which must survive its failure."""
    pytest.importorskip("jaxreturns.files", exc_type=ImportError)
    np.savez(tmp_path / "in.npz", rewards=np.ones(1 << 20, np.float32))
    (tmp_path / "out.jsonl").write_text("old")
    yield [*COMMAND, "annotate", tmp_path / "in.npz", "-o", tmp_path / "out.jsonl", "--gamma", "0.9", "--force"]
    assert (tmp_path / "out.jsonl").read_text() == "old"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_kill_while_writing_leaves_the_old_output(overwriting, tmp_path, how):
    with subprocess.Popen(overwriting) as process:
        while process.poll() is None and not any(tmp_path.glob(".jaxreturns-*/draft*")):
            time.sleep(0.01)
        process.send_signal(how)
    assert process.returncode in (-how, 128 + how)
    assert any(tmp_path.glob(".jaxreturns-*")) == (how == signal.SIGKILL)


def test_running_out_of_room_leaves_the_old_output(overwriting, tmp_path):
    limited = ["sh", "-c", 'ulimit -f 20000; exec "$@"', "sh", *overwriting]
    result = subprocess.run(limited, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "File too large" in result.stderr
    assert not any(tmp_path.glob(".jaxreturns-*"))
