import math
import os

import pytest

from input_pipeline.support import cgroups, threads

V1 = "4:memory:/a\n3:cpu,cpuacct:/docker/abc\n"


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "quota", "cores"),
    [
        ("0::/\n", {"cpu.max": "250000 100000"}, 2.5, 3),
        ("0::/\n", {"cpu.max": "max 100000"}, math.inf, 32),
        ("0::/pod/a\n", {"pod/cpu.max": "400000 100000", "pod/a/cpu.max": "max 100000"}, 4, 4),
        (V1, version_1("50000"), 0.5, 1),
        (V1, version_1("-1"), math.inf, 32),
        (None, {}, math.inf, 32),
    ],
)
def test_the_tightest_quota_bounds_the_cores(
    membership, files, quota, cores, tmp_path, monkeypatch
):
    for name, text in (files | ({"cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.rstrip() + "\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(threads, "_quota", cgroups.cpu_quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    assert (cgroups.cpu_quota(), threads.usable_cores()) == (quota, cores)
