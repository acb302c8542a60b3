"""Small stores for `annotate`: the right returns, or text that a refusal must hold, or either."""

from typing import NamedTuple


class Store(NamedTuple):
    files: dict[str, str]
    options: str
    returns: list[float] | None
    or_refusal_naming: str | None = None


STORES = {
    "a time limit shown by is_last": Store(
        {"a.csv": "reward,is_first,is_last,is_terminal\n1,1,0,0\n1,0,1,0\n100,1,0,0\n100,0,1,1\n"},
        "--gamma 0.5",
        [1.5, 1, 150, 100],
    ),
    "a start flag beside an end flag": Store(
        {"a.csv": "reward,episode_start,terminated\n1,1,0\n1,0,0\n100,1,0\n100,0,1\n"},
        "--gamma 0.5",
        [1.5, 1, 150, 100],
    ),
    "JSON keys that appear only at ends": Store(
        {"a.jsonl": '{"reward": 1}\n{"reward": 1, "done": true}\n{"reward": 100}\n{"reward": 100, "done": true}\n'},
        "--gamma 0.5",
        [1.5, 1, 150, 100],
    ),
    "a successor's value only on the last row": Store(
        {"a.jsonl": '{"reward": 1}\n{"reward": 1, "truncated": true, "next_value": 100}\n'}, "--gamma 0.5", [26.5, 51]
    ),
    "ids that start again in each run": Store(
        {
            "run1.csv": "episode,step,reward,done\n0,0,1,0\n0,1,1,1\n1,0,1,0\n",
            "run2.csv": "episode,step,reward,done\n0,0,100,1\n1,0,100,0\n1,1,100,1\n",
        },
        "--gamma 0.5",
        [1.5, 1, 1, 100, 150, 100],
    ),
    "a step counter shows that an episode goes on in the next file": Store(
        {
            "part-0.csv": "episode,step,reward,done\n0,0,1,0\n0,1,1,0\n",
            "part-1.csv": "episode,step,reward,done\n0,2,100,0\n0,3,100,1\n",
        },
        "--gamma 0.5",
        [39, 76, 150, 100],
    ),
    "nothing shows whether an episode goes on in the next file": Store(
        {"a.csv": "reward,done\n1,0\n1,0\n", "b.csv": "reward,done\n100,0\n100,1\n"}, "--gamma 0.5", None, "--files"
    ),
    "the same, told that the files are separate": Store(
        {"a.csv": "reward,done\n1,0\n1,0\n", "b.csv": "reward,done\n100,0\n100,1\n"},
        "--gamma 0.5 --files separate",
        [1.5, 1, 150, 100],
    ),
    "the same, told that the files are joined": Store(
        {"a.csv": "reward,done\n1,0\n1,0\n", "b.csv": "reward,done\n100,0\n100,1\n"},
        "--gamma 0.5 --files joined",
        [39, 76, 150, 100],
    ),
    "rows out of step order": Store(
        {"a.csv": "episode,step,reward,done\n0,1,10,0\n0,0,1,0\n0,2,100,1\n"}, "--gamma 0.5", [60, 31, 100]
    ),
    "two agents under one episode id": Store(
        {"a.csv": "eps_id,agent_index,rewards,dones\n1,0,2,0\n1,1,-2,0\n1,0,2,1\n1,1,-2,1\n"},
        "--gamma 0.5",
        [3, -3, 2, -2],
    ),
    "an id under an unknown name": Store(
        {"a.csv": "rollout_id,reward\n4,1\n4,1\n9,100\n9,100\n"}, "--gamma 0.5", [1.5, 1, 150, 100], "rollout_id"
    ),
    "an end flag under another name in one file": Store(
        {"a.csv": "reward,is_done\n1,0\n1,1\n", "b.csv": "reward,done\n100,0\n100,1\n"},
        "--gamma 0.5",
        [1.5, 1, 150, 100],
        "is_done",
    ),
    "done at a time limit": Store(
        {"a.csv": "reward,value,next_value,done,TimeLimit.truncated\n1,10,10,0,0\n1,10,10,1,1\n"}, "--gamma 0.5", [4, 6]
    ),
    "RLlib's successor values": Store(
        {
            "a.json": '{"type": "SampleBatch", "eps_id": [5, 5], "rewards": [1, 1], "vf_preds": [3, 4], '
            '"values_bootstrapped": [4, 50], "terminateds": [false, false], '
            '"truncateds": [false, true]}\n'
        },
        "--gamma 0.5",
        [14, 26],
    ),
    "RLlib's batch around one policy": Store(
        {
            "a.json": '{"type": "MultiAgentBatch", "count": 4, '
            '"policy_batches": {"default_policy": {"eps_id": [5, 5, 6, 6], '
            '"rewards": [1, 1, 100, 100], "terminateds": [false, true, false, true]}}}\n'
        },
        "--gamma 0.5",
        [1.5, 1, 150, 100],
    ),
    "a continuing task with nothing but rewards": Store(
        {"a.csv": "reward\n1\n1\n100\n100\n"}, "--gamma 0.5", [39, 76, 150, 100]
    ),
    "a quote that is never closed": Store(
        {"a.csv": 'episode,reward,done,text\n0,1,0,"Hello\n0,1,1,there\n1,100,0,ok\n1,100,1,bye\n'},
        "--gamma 0.5",
        [1.5, 1, 150, 100],
        "quot",
    ),
    "quote marks as tokens in a TSV": Store(
        {"a.tsv": 'episode\treward\tdone\ttoken\n0\t1\t0\t"\n0\t10\t0\thi\n0\t10\t0\t"\n0\t1\t1\t.\n'},
        "--gamma 0.5",
        [8.625, 15.25, 10.5, 1],
        "quot",
    ),
    "a second run appended under a wider header": Store(
        {"a.csv": "episode,reward,done\n0,1,0\n0,1,1\nepisode,reward,done,lr\n1,100,0,0.1\n1,100,1,0.1\n"},
        "--gamma 0.5",
        [1.5, 1, 150, 100],
        "header",
    ),
    "a row with no reward inside an episode": Store(
        {"a.csv": "reward,action,note\n1,a,x\n,b,\n1,c,y\n"}, "--gamma 0.5", None, "reward"
    ),
    "a clock in nanoseconds": Store(
        {"a.csv": "reward,timestamp\n4,1700000000000000000\n4,1700000001000000000\n4,1700000002000000000\n"},
        "--half-life 1 --reward-kind amount --rule left --time-column timestamp",
        [7, 6, 4],
        "--time-unit",
    ),
    "the same, with its unit given": Store(
        {"a.csv": "reward,timestamp\n4,1700000000000000000\n4,1700000001000000000\n4,1700000002000000000\n"},
        "--half-life 1 --reward-kind amount --rule left --time-column timestamp --time-unit ns",
        [7, 6, 4],
    ),
}
