"""Builds on a real Dask scheduler and workers. The tests share one cluster."""

import json
import os
import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

import wds_build
from tests.builder import steered
from tests.builder.running import command, contents, manifest, start, succeed
from tests.making import cell, picture, thinkmorph_row, write_parquet
from tests.servers.dask_cluster import DaskCluster
from tests.servers.s3 import FOREIGN_VARIABLES
from wds_build.config import BuildConfig
from wds_build.run.devices import take_device
from wds_load import DatasetError
from wds_load.errors import UsageError
from wds_load.storage import open_store

OPTIONS = {"encoder": steered.NAME, "device": "cpu", "shard_size": "20KB"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


def build(source, out, **options):
    return wds_build.build(source, out, "builtin", **OPTIONS | options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """30 units of two rows. Row 21 has the image at which a worker may be told to crash."""
    rows = [thinkmorph_row(number) for number in range(60)]
    rows[21]["problem_image_0"] = cell(picture(steered.POISON, steered.POISON))
    folder = tmp_path_factory.mktemp("rows")
    write_parquet(folder / "Mazes/a.parquet", rows, row_group_size=2)
    return folder


@pytest.fixture(scope="module")
def alone(rows, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone") / "out"
    build(rows, out)
    return contents(out)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("cluster")
    settings = {
        "STEERING": folder / "steering",
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": 1,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in FOREIGN_VARIABLES:
            patch.delenv(name, raising=False)
        with DaskCluster(folder, **settings, **s3_server.environment) as cluster:
            cluster.steering = settings["STEERING"]
            yield cluster


@pytest.fixture
def steer(shared_cluster):
    """Takes each worker's order by its name, and returns the cluster with just those workers."""
    cluster = shared_cluster
    shutil.rmtree(cluster.steering, ignore_errors=True)
    cluster.steering.mkdir()

    def steer(**orders):
        (cluster.steering / "orders.json").write_text(json.dumps(orders))
        for name, process in [*cluster.workers.items()]:
            if name not in orders or process.poll() is not None:
                cluster.remove(name)
        for name in orders.keys() - cluster.workers.keys():
            cluster.add(name, threads=4 if name == "b" else 1)
        cluster.wait_for_workers()
        return cluster

    yield steer
    children = {pid for _, pid in steered.events(cluster.steering, "load")}
    try:
        wait_until(lambda: not any(map(is_running, children)))
    finally:
        for pid in filter(is_running, children):
            os.kill(pid, signal.SIGKILL)


def workers_of(cluster, kind):
    return [name for name, _ in steered.events(cluster.steering, kind)]


@contextmanager
def changed(cluster, name, change, undo):
    """Run a statement in one worker, and another afterwards."""
    address = cluster.addresses()[name]

    def run(statement):
        imports = "import os, sys, wds_load.format, wds_build.run.devices as devices"
        cluster.client.run(lambda: exec(f"{imports}; {statement}", {}), workers=[address])

    run(change)
    try:
        yield address
    finally:
        run(undo)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "append", "rewrite", "s3"])
def test_workers_that_are_killed_stopped_late_and_slow(kind, steer, rows, s3, tmp_path):
    source, options = rows, {}
    expected = tmp_path / "expected"
    out = f"{s3}/out" if kind == "s3" else tmp_path / "out"
    if kind == "append":
        first = [thinkmorph_row(number, "Charts") for number in range(70, 74)]
        write_parquet(tmp_path / "first/Charts/a.parquet", first)
        build(tmp_path / "first", expected)
        shutil.copytree(expected, out)
        options = {"append": True}
    elif kind == "rewrite":
        source = tmp_path / "old"
        wds_build.build(rows, source, "builtin", keep_images=True, shard_size="20KB")
        options = {"system_prompt": "Draw first."}
    build(source, expected, **options)

    cluster = steer(a="slow", b="stop", c="kill")
    try:
        with ThreadPoolExecutor() as pool:
            joining = pool.submit(wait_until, lambda: workers_of(cluster, "pass"))
            joining.add_done_callback(lambda _: cluster.add("late"))
            report = build(source, out, scheduler=cluster.address, **options)
        assert contents(out) == contents(expected)
        assert set(workers_of(cluster, "pass")) == {"a", "b", "c", "late"}
        assert cluster.workers["c"].poll() == -signal.SIGKILL
        assert psutil.Process(cluster.workers["b"].pid).status() == psutil.STATUS_STOPPED
        assert re.findall(r"^(\w+) on cpu", report.text, re.MULTILINE) == ["a", "late"]
    finally:
        # The child wakes first, and writes its units into the finished dataset.
        child = dict(steered.events(cluster.steering, "load"))["b"]
        os.kill(child, signal.SIGCONT)
        try:
            wait_until(lambda: open_store(out).list("build"))
        finally:
            cluster.workers["b"].send_signal(signal.SIGCONT)

    def is_swept():
        with suppress(AssertionError, DatasetError, OSError):
            return not is_running(child) and contents(out) == contents(expected)

    wait_until(is_swept)


@pytest.mark.slow
def test_a_worker_loads_one_encoder_in_its_own_dtype_and_reads_ahead(steer, rows, tmp_path):
    """Worker `a` has one thread. The driver stands for a machine with no GPU."""
    cluster = steer(a="wait for the next unit", b=None)
    fake = "devices.real, devices._has_bfloat16 = devices._has_bfloat16, bool"
    undo = "devices._has_bfloat16 = devices.real"
    with changed(cluster, "a", fake, undo), changed(cluster, "b", fake, undo):
        report = build(rows, tmp_path, scheduler=cluster.client)
    assert report.samples == 60 and manifest(tmp_path)["settings"]["dtype"] == "bfloat16"
    assert sorted(workers_of(cluster, "load")) == ["a", "b"]
    assert cluster.client.status == "running"
    wait_until(lambda: not cluster.client.who_has())


@pytest.mark.slow
def test_a_killed_driver_frees_the_workers_and_its_build_resumes(steer, rows, alone, tmp_path):
    cluster = steer(a="hang", b="hang")
    out = tmp_path / "out"
    arguments = command(rows, out, *FLAGS, "--scheduler", cluster.address)
    driver = start(arguments, SLURM_STEP_NUM_TASKS=4, SLURM_PROCID=3)
    try:
        wait_until(lambda: len([*out.glob("build/0/units/0/*.json")]) == 4)
        connections = psutil.Process(driver.pid).net_connections()
        assert {each.status for each in connections} == {psutil.CONN_ESTABLISHED}
    finally:
        driver.kill()
        driver.communicate()
    children = [pid for _, pid in steered.events(cluster.steering, "load")]
    wait_until(lambda: not any(map(is_running, children)))

    shutil.copytree(out, tmp_path / "copy")
    build(rows, tmp_path / "copy")
    assert contents(tmp_path / "copy") == alone
    steer(a=None, b=None)
    # Relative paths are the driver's, and the workers run in another folder.
    arguments = command(os.path.relpath(rows), os.path.relpath(out), *FLAGS)
    (said,) = succeed(start([*arguments, "--scheduler", cluster.address]))
    assert "resuming: 4 of 30 units" in said and "60 rows: 60 samples" in said
    assert contents(out) == alone


@pytest.mark.slow
def test_a_unit_that_crashes_the_encoder_is_named_and_costs_no_worker(steer, rows, tmp_path):
    cluster = steer(a="crash", b="crash")
    named = r"^Mazes/a\.parquet, rows 20 to 21 failed 3 times, .* was killed by signal 9"
    with pytest.raises(DatasetError, match=named):
        build(rows, tmp_path, scheduler=cluster.client)
    assert set(cluster.addresses()) == {"a", "b"}


@pytest.mark.slow
def test_a_unit_that_crashes_one_worker_s_encoder_goes_to_another(steer, rows, alone, tmp_path):
    cluster = steer(a="crash", b=None)
    build(rows, tmp_path, scheduler=cluster.client)
    assert contents(tmp_path) == alone


@pytest.mark.slow
def test_a_bad_row_stops_the_build(steer, tmp_path, capsys):
    cluster = steer(a=None, b=None)
    rows = [thinkmorph_row(n, **{"answer": ""} if n == 3 else {}) for n in range(4)]
    source = write_parquet(tmp_path / "a.parquet", rows, row_group_size=2)
    with pytest.raises(DatasetError, match=r"a\.parquet, row 3: answer is empty\n.*--on-error"):
        build(source, tmp_path / "out", scheduler=cluster.client)
    assert "of 2 units remain" in capsys.readouterr().err


@pytest.mark.slow
def test_a_worker_of_another_version_is_refused_before_out_is_touched(steer, rows, tmp_path):
    cluster = steer(a=None, b=None)
    (tmp_path / "transformers-1.0.dist-info").mkdir()
    (tmp_path / "transformers-1.0.dist-info/METADATA").write_text("Version: 1.0")
    ours = "wds_load.format.PACKAGE_VERSION"
    for change, undo, cause in (
        (
            f"{ours} += '1'",
            f"{ours} = {ours}[:-1]",
            r"it has wds-interleaved (\S+)1, and the \w+ \1",
        ),
        (f"sys.path.insert(0, {str(tmp_path)!r})", "sys.path.pop(0)", r"it has transformers 1\.0"),
    ):
        with (
            changed(cluster, "b", change, undo) as address,
            pytest.raises(DatasetError, match=f"{address} cannot take part: {cause}"),
        ):
            build(rows, tmp_path / "out", scheduler=cluster.client)
        assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("lacks", ["SOURCE", "OUT", "the model"])
def test_a_worker_that_cannot_reach_everything_is_refused_before_any_work(
    lacks, steer, rows, s3, s3_server, tmp_path
):
    """The driver's credentials are right, and are not sent to the worker."""
    if not s3_server.is_minio and lacks != "the model":
        pytest.skip("moto accepts any credentials")
    cluster = steer(a=None, b=None)
    source = s3_server.put_folder(rows, f"{s3}/rows") if lacks == "SOURCE" else rows
    out = f"{s3}/out" if lacks == "OUT" else tmp_path
    name = "WEIGHTS" if lacks == "the model" else "AWS_SECRET_ACCESS_KEY"
    right = os.environ.get(name, "1")
    cause = {"SOURCE": f"{s3}/rows", "OUT": f"{s3}/out", "the model": "encoder's weights"}[lacks]
    change, undo = (f"os.environ[{name!r}] = {value!r}" for value in ("wrong", right))
    with (
        changed(cluster, "b", change, undo) as address,
        pytest.raises(DatasetError, match=f"(?s){address} cannot take part: .*{cause}"),
    ):
        build(source, out, scheduler=cluster.client)
    assert workers_of(cluster, "read") == []
    # Only the plan tells whether weights that are there are the right ones.
    assert lacks == "the model" or open_store(out).list() == []


@pytest.mark.slow
def test_a_slower_workers_check_leaves_nothing_in_out_after_a_refusal(steer, rows, tmp_path):
    cluster = steer(a=None, b=None)
    store = "from wds_load.storage.local import LocalStore as S; import time"
    slowed = "lambda *given, swap=S.swap, sleep=time.sleep: sleep(1) or swap(*given)"
    slow = f"{store}; S.swap = S.compare_and_swap; S.compare_and_swap = {slowed}"
    broken = f"{store}; S.swap = S.compare_and_swap; S.compare_and_swap = None"
    undo = f"{store}; S.compare_and_swap = S.swap"
    with changed(cluster, "a", slow, undo), changed(cluster, "b", broken, undo):
        with pytest.raises(DatasetError, match="cannot take part"):
            build(rows, tmp_path, scheduler=cluster.client)
        time.sleep(1.5)
    assert open_store(tmp_path).list() == []


@pytest.mark.slow
@pytest.mark.parametrize("lacks", ["SOURCE", "OUT"])
def test_a_folder_that_only_the_driver_has_is_refused_before_the_plan(
    lacks, steer, rows, tmp_path, monkeypatch
):
    cluster = steer(a=None, b=None)
    # The workers have another home, as they would have another disk.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "only-here").symlink_to(rows)
    source, out = ("~/only-here", tmp_path / "out") if lacks == "SOURCE" else (rows, "~/out")
    cause = "only-here does not exist" if lacks == "SOURCE" else "it sees another"
    with pytest.raises(DatasetError, match=f"cannot take part: .*{cause}"):
        build(source, out, scheduler=cluster.client)
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.slow
def test_a_worker_without_the_weights_is_refused(rows, tmp_path):
    from wds_build.run.cluster_worker import check_reach

    (tmp_path / "mark").touch()
    (tmp_path / "model").mkdir()
    config = BuildConfig(source=[str(rows)], out=".").to_json()
    check_reach(config, str(tmp_path), "mark", "./model")
    with pytest.raises(DatasetError, match="absent is not a folder"):
        check_reach(config, str(tmp_path), "mark", "./absent")


@pytest.mark.slow
def test_a_remedy_names_no_scheduler(steer, rows, tmp_path):
    build(rows, tmp_path)
    with pytest.raises(DatasetError, match="--reuse") as refusal:
        build(rows, tmp_path, scheduler=steer(a=None).address, system_prompt="Hi.")
    assert "--scheduler" not in str(refusal.value)


@pytest.mark.slow
def test_a_late_worker_that_fails_the_checks_is_left_out(steer, rows, alone, tmp_path, capsys):
    cluster = steer(a="slow")
    said = []

    def add_workers():
        wait_until(lambda: workers_of(cluster, "pass"))
        cluster.add("b", threads=4, WEIGHTS="other")
        wait_until(lambda: said.append(capsys.readouterr().err) or "take part" in "".join(said))
        with (cluster.steering / "pass").open("a") as file:
            print("late 0", file=file)  # which lets worker `a` go on

    with ThreadPoolExecutor() as pool:
        adding = pool.submit(add_workers)
        build(rows, tmp_path, scheduler=cluster.client)
    adding.result()
    cluster.remove("b")
    assert contents(tmp_path) == alone and "b" not in workers_of(cluster, "read")


@pytest.mark.slow
def test_a_unit_that_kills_whole_workers_is_named(steer, rows, tmp_path):
    cluster = steer(a="kill at poison", b="kill at poison")
    named = r"2 Dask workers died .* Mazes/a\.parquet, rows 20 to 21"
    with pytest.raises(DatasetError, match=named):
        build(rows, tmp_path, scheduler=cluster.client)


def test_what_cannot_go_to_a_cluster_is_refused(rows, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    address = "tcp://127.0.0.1:1"  # never tried
    for source, options, message in (
        ([thinkmorph_row(0)], {}, "in this process's memory"),
        (rows, {"part": "0/2"}, "not allowed with"),
        (rows, {}, r"needs Dask: pip install 'dask\[distributed\]'"),
    ):
        with pytest.raises(UsageError, match=message):
            build(source, tmp_path, scheduler=address, **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_workers_that_see_the_same_gpus_spread_over_them(tmp_path, monkeypatch):
    def taken(*visible):
        """The GPU that a worker takes, whose CUDA_VISIBLE_DEVICES has those."""
        gpus = {f"cuda:{number}": SimpleNamespace(uuid=gpu) for number, gpu in enumerate(visible)}
        monkeypatch.setattr("torch.cuda.get_device_properties", gpus.get)
        return gpus[take_device([*gpus])].uuid

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert [taken(*"abc") for _ in range(5)] == [*"abcab"]
    # dask-cuda shows each worker every GPU, with its own first.
    assert [taken(*order) for order in ("yzx", "xyz", "zxy")] == [*"yxz"]
