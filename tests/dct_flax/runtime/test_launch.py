"""SLURM's variables are only parsed here. Nothing connects to these made-up nodes."""

import os

import pytest

from dct_flax.runtime.launch import Launch, find_launch
from input_pipeline.errors import UserError

BATCH_SCRIPT = {
    "SLURM_JOB_ID": "100",
    "SLURM_JOB_NODELIST": "gpu[07-08]",
    "SLURM_NTASKS": "8",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}


def srun(**changes):
    """The second task on the second of two nodes, each with four GPUs and four tasks."""
    step = {
        "STEP_ID": 0,
        "STEP_NODELIST": "gpu[07-08]",
        "STEP_NUM_TASKS": 8,
        "STEP_TASKS_PER_NODE": "4(x2)",
        "PROCID": 5,
        "LOCALID": 1,
        "NODEID": 1,
    }
    visible = {"CUDA_VISIBLE_DEVICES": changes.pop("visible", "0,1,2,3")}
    named = {f"SLURM_{name}": str(value) for name, value in (step | changes).items()}
    return BATCH_SCRIPT | visible | named


def test_a_task_for_each_gpu():
    assert find_launch(None, None, srun()) == Launch("gpu07:23100", 5, 8, gpus=(1,))


def test_a_task_for_each_node_takes_all_of_its_gpus():
    environment = srun(STEP_NUM_TASKS=2, STEP_TASKS_PER_NODE="1(x2)", PROCID=1, LOCALID=0)
    assert find_launch(None, None, environment) == Launch("gpu07:23100", 1, 2, gpus=None)


@pytest.mark.parametrize(
    ("changes", "gpus"),
    [
        ({"STEP_TASKS_PER_NODE": "4,2(x2)"}, (2, 3)),
        ({"visible": "3"}, None),
        ({"visible": "0,1", "STEP_TASKS_PER_NODE": "2(x4)", "GPUS_PER_TASK": 2}, None),
        ({"STEP_TASKS_PER_NODE": "2(x4)", "TRES_PER_TASK": "cpu=8,gres/gpu=4"}, None),
        ({"STEP_TASKS_PER_NODE": "2(x4)", "TRES_PER_TASK": "gres/gpu:h100:4"}, None),
        ({"STEP_TASKS_PER_NODE": "2(x4)", "TRES_PER_TASK": "cpu=8"}, (2, 3)),
        ({"visible": ""}, (1,)),
    ],
)
def test_gpus_are_divided_unless_slurm_has_done_it(changes, gpus):
    assert find_launch(None, None, srun(**changes)).gpus == gpus


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("node1", "node1"),
        ("a-1,b-2", "a-1"),
        ("gpu[009,012-015],big1", "gpu009"),
        ("big1,gpu[1-2]", "big1"),
        ("rack[1-2]n[01-04]-ib", "rack1n01-ib"),
    ],
)
def test_the_first_node_coordinates(nodes, first):
    assert find_launch(None, None, srun(STEP_NODELIST=nodes)).coordinator == f"{first}:23100"


def test_jobs_and_steps_that_share_a_node_get_other_ports():
    steps = [srun(), srun(STEP_ID=1), srun(JOB_ID=101)]
    assert len({find_launch(None, None, step).coordinator for step in steps}) == 3


@pytest.mark.parametrize(
    "environment", [{}, BATCH_SCRIPT, srun(STEP_NUM_TASKS=1), srun(STEP_ID=0xFFFFFFFA)]
)
def test_a_lone_process_waits_for_nobody(environment):
    assert find_launch(None, None, environment) is None


def test_tasks_started_from_slurms_shell_train_together_but_the_shell_is_alone(monkeypatch):
    ours, terminal = os.openpty()
    with open(ours), open(terminal):  # noqa: PTH123
        monkeypatch.setattr(os, "ctermid", lambda: os.ttyname(terminal))
        assert find_launch(None, None, srun(PTY_PORT=1, TASK_PID=os.getppid())) is None
        assert find_launch(None, None, srun(PTY_PORT=1, TASK_PID=os.getpid())).count == 8
    monkeypatch.setattr(os, "ctermid", lambda: "/no/terminal")
    assert find_launch(None, None, srun(PTY_PORT=1)).count == 8


def test_flags_win_over_slurm():
    assert find_launch("[::1]:80", (1, 2), srun()) == Launch("[::1]:80", 1, 2)
    assert find_launch("fast7:80", None, srun()) == Launch("fast7:80", 5, 8, gpus=(1,))
    assert find_launch(None, (0, 1), srun()) is None


@pytest.mark.parametrize(
    ("coordinator", "host", "message"),
    [
        (None, (0, 2), "needs --coordinator"),
        ("node1:80", None, "needs --host"),
        ("node1", (0, 2), "HOST:PORT"),
        ("node1:70000", (0, 2), "HOST:PORT"),
        ("http://node1:80", (0, 2), "HOST:PORT"),
    ],
)
def test_incomplete_flags_are_refused(coordinator, host, message):
    with pytest.raises(UserError, match=message):
        find_launch(coordinator, host, {})
