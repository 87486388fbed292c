import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import fast_bss_eval
import pandas as pd
import pytest
import scipy.stats
import soundfile
import torch
from test_loading import few_file_descriptors

import torchbss
from torchbss.data import demo_speech
from torchbss.experiments import app, files, report, run, store
from torchbss.experiments.config import Sweep
from torchbss.experiments.layouts import Room
from torchbss.experiments.scenes import Scenes

SMALL = ["method=auxiva", "method.n_iter=5", "seconds=1", "sample_rate=8000", "room.rt60=0", "n_scenes=4", "out=run"]
COMMAND = [sys.executable, str(Path(__file__).parent.parent / "scripts" / "sweep.py")]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep(*overrides):
    return app.main([*SMALL, *overrides])


def rows(folder="run"):
    return pd.read_parquet(f"{folder}/rows").sort_values(["cell", "scene"], ignore_index=True)


def assert_same_rows(first, second):
    columns = ["cell", "scene", "config", *store.SCORES]
    pd.testing.assert_frame_equal(rows(first)[columns], rows(second)[columns], atol=1e-3, rtol=0)


def test_rows_are_what_plain_calls_give_and_the_report_is_their_interval(capsys):
    assert sweep("method=auxiva,ilrma", "batch_size=3") == 0
    auxiva = rows().query("method == 'auxiva'")
    batch = Scenes(seconds=1, sample_rate=8000, room=Room(rt60=0)).batch(range(4))
    estimates = torchbss.separate(batch.mixture, 8000, method="auxiva", n_iter=5)
    sdr = fast_bss_eval.bss_eval_sources(batch.references.double(), estimates.double())[0].mean(1).numpy()
    assert auxiva.sdr.to_numpy() == pytest.approx(sdr, abs=0.01)
    assert json.loads(auxiva.config.iloc[0])["method"]["n_iter"] == 5
    assert json.loads(auxiva.versions.iloc[0])["torch"] in torch.__version__
    assert rows().azimuths.map(tuple).groupby(rows().scene).nunique().tolist() == [1] * 4

    shutil.move("run", "moved")
    capsys.readouterr()
    assert report.main(["moved"]) == 0
    low, high = scipy.stats.ttest_1samp(auxiva.sdr, 0).confidence_interval()
    line = pd.read_csv("moved/summary.csv").set_index("method").loc["auxiva"]
    assert (line.sdr - line.sdr_ci95, line.sdr + line.sdr_ci95) == pytest.approx((low, high))
    assert f"{line.sdr:.1f} +/- {line.sdr_ci95:.1f}" in capsys.readouterr().out
    assert Path("moved/scores.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("room.rt6=0.3", "rt6"),
        ("n_scenes=many", "n_scenes"),
        ("room.rt60=0,-1", "room.rt60"),
        ("snr=[30,10]", "snr"),
        ("method=auxiva,auxvia", "auxvia"),
        ("+method.options.n_itr=3", "n_itr"),
        ("corpus.path=nowhere", "nowhere"),
        ("room=measured", "responses"),
        ("n_sources=2,6", "talkers"),
        ("corpus=folder", "corpus.path"),
        ("shards=0", "shards"),
        ("+room.rt=0.9", "no setting room.rt"),
        ("+scenes=3", "no setting scenes"),
        ("+method.update=ip", "under method.options"),
        ("noise.n_points=2", "without noise.path"),
        ("dataset.path=set", "no effect with dataset.path"),
        ("metrics=[sdr,pesk]", "pesk"),
        ("method.name=nowhere.separate", "No module named 'nowhere'"),
        ("method.name=os.getcwd", "cannot be called as (mixture, sample_rate, n_sources"),
        ("room.rt60=[0.2", "0.2"),
        ("room.rt60=${nothing}", "nothing"),
        ("--config-dir=nowhere", "nowhere"),
    ],
)
def test_a_bad_setting_is_named_before_any_work(override, named, capsys):
    assert sweep(override) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
    assert not list(Path().iterdir())


def test_an_infeasible_cell_names_the_limit_and_the_others_finish(capsys):
    """pyroomacoustics issue 233."""
    assert sweep("room.size=[6,5,3]", "room.rt60=0,0.1,0.3", "n_scenes=1") == 1
    assert sorted(rows().rt60) == [0, 0.3]
    assert "the shortest is 0.115 s" in capsys.readouterr().out


def test_one_bad_cell_of_four_leaves_three_results_and_a_reason_or_stops_early():
    """Hydra issue 2824. The room is too small for far talkers."""
    grid = ["room.size=[3,3,3],[9,9,3]", "room.distance=1,3", "+room.azimuths=[0,90]", "n_scenes=2"]
    assert sweep(*grid) == 1
    summary = pd.read_csv("run/summary.csv")
    assert summary.sdr.notna().tolist() == [True, False, True, True]
    assert "do not fit" in summary.reason[1]

    assert sweep(*grid, "stop_on_failure=true", "out=early") == 1
    assert pd.read_csv("early/summary.csv").scenes.tolist() == [2, 0, 0, 0]


def test_each_job_holds_a_gpu_of_its_own(tmp_path, monkeypatch):
    """Hydra issue 1331, with two pretended GPUs."""
    monkeypatch.setattr(run, "choose_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)

    def job():
        with run.claim_device("auto", tmp_path) as device:
            return device

    with ThreadPoolExecutor() as pool, run.claim_device("auto", tmp_path) as first:
        with run.claim_device("auto", tmp_path) as second:
            third = pool.submit(job)
            time.sleep(0.3)
            assert not third.done()
        assert {str(first), str(second)} == {"cuda:0", "cuda:1"}
        assert third.result() == second


def test_gpus_that_are_counted_but_not_available_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with run.claim_device("auto", tmp_path) as device:
        assert device.type == "cpu"


def test_a_scene_that_fails_spares_its_batch_and_is_tried_again(monkeypatch):
    doomed = Scenes(seconds=1, sample_rate=8000, room=Room(rt60=0)).batch([2]).mixture
    separate = Sweep.separate

    def faulty(self, method, batch):
        is_doomed = (batch.mixture - doomed.to(batch.mixture)).abs().amax((1, 2), keepdim=True) < 1e-5
        return separate(self, method, batch).masked_fill(is_doomed, torch.nan)

    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "separate", faulty)
        assert sweep("batch_size=4") == 1
    assert rows().scene.tolist() == [0, 1, 3]
    assert sweep() == 0
    assert rows().scene.tolist() == [0, 1, 2, 3]


def test_a_killed_sweep_resumes_with_no_row_lost_or_doubled():
    with subprocess.Popen([*COMMAND, *SMALL, "n_scenes=30", "batch_size=1", "workers=1"]) as process:
        while not (saved := list(Path("run/rows").glob("*/*.parquet"))) and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert 0 < len(rows()) < 30
    before = [path.read_bytes() for path in saved]
    assert sweep("n_scenes=30", "shards=2", "batch_size=4", "workers=2") == 0
    assert rows().scene.tolist() == list(range(30))
    assert [path.read_bytes() for path in saved] == before


def test_changed_settings_or_audio_never_reuse_rows(monkeypatch):
    monkeypatch.setattr(files, "SETTLED_NS", 0)  # checksums are remembered at once

    def record(silent):
        for name, signal_ in zip("ab", demo_speech(2, 2), strict=True):
            signal_[:silent] = 0
            soundfile.write(f"speech/{name}.wav", signal_, 16000)

    Path("speech").mkdir()
    record(0)
    settings = ["corpus.path=speech", "n_scenes=1", "seconds=2"]
    assert sweep(*settings) == sweep(*settings, "device=cpu", "cache=null") == 0
    assert len(rows()) == 1
    assert sweep(*settings, "method.n_iter=6") == 0
    record(10000)  # far from the middle of the files
    assert sweep(*settings) == 0
    assert rows().sdr.nunique() == 3
    assert report.summarise(Path("run")).columns[:4].tolist() == ["method", "method.n_iter", "audio", "scenes"]


def test_a_run_with_other_shards_at_the_same_time_doubles_no_row(monkeypatch):
    evaluated = run._evaluated

    def overtaken(job, indices, device):
        monkeypatch.setattr(run, "_evaluated", evaluated)
        run.run_job(replace(job, shards=2, shard=1))
        return evaluated(job, indices, device)

    monkeypatch.setattr(run, "_evaluated", overtaken)
    assert sweep() == 0
    assert rows().scene.tolist() == [0, 1, 2, 3]


def test_a_job_that_is_out_of_requeues_ends_and_blames_no_scene(monkeypatch, capsys):
    def out_of_requeues(*_):
        raise RuntimeError("Job not requeued")

    monkeypatch.setattr(Sweep, "separate", lambda *_: signal.raise_signal(signal.SIGUSR2))
    before = signal.signal(signal.SIGUSR2, out_of_requeues)
    try:
        assert sweep() == 1
    finally:
        assert signal.signal(signal.SIGUSR2, before) is out_of_requeues
    assert not Path("run/failures").exists()


def test_any_folder_name_and_the_home_folder_can_be_given_unquoted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    assert sweep("out=~/Müller's (1) [a]", "cache=~/キャッシュ", "n_scenes=1") == 0
    assert report.main(["~/Müller's (1) [a]"]) == 0
    assert list(tmp_path.iterdir()) == [home]
    assert sorted(path.name for path in home.iterdir()) == ["Müller's (1) [a]", "キャッシュ"]


def test_workers_that_only_load_as_for_a_gpu_give_the_same_rows_within_few_file_descriptors(monkeypatch):
    many = ["method=mixture", "method.n_iter=null", "seconds=0.25", "sample_rate=4000", "n_scenes=40", "cache=null"]
    assert sweep(*many, "batch_size=40", "out=plain") == 0
    monkeypatch.setattr(run, "_runs_in_workers", lambda device: False)
    with few_file_descriptors(spare=100):  # a batch holds 200 tensors
        assert sweep(*many, "batch_size=40", "workers=1") == 0
    assert_same_rows("run", "plain")


def test_rooms_and_speech_from_the_device_give_the_same_rows(monkeypatch):
    echoing = ["room.rt60=0.17", "sample_rate=16000", "method.n_fft=512", "n_rooms=3"]
    assert sweep(*echoing, "out=plain") == 0
    monkeypatch.setattr(run, "_runs_in_workers", lambda device: False)
    monkeypatch.setattr("torchbss.experiments.rooms.simulate_responses", None)
    assert sweep(*echoing, "supply=device", "workers=1", "cache=null") == 0
    pd.testing.assert_frame_equal(*(rows(out)[["cell", "scene", "sdr", "sir"]] for out in ("run", "plain")), atol=0.01)


def test_a_sweep_needs_no_torchaudio(monkeypatch):
    for name in ("torchaudio", "torchaudio.functional"):
        monkeypatch.setitem(sys.modules, name, None)
    assert sweep("n_scenes=1") == 0 and rows().sdr_improvement[0] > 0


def test_joblib_shards_with_workers_equal_a_local_run():
    parallel = ["launcher=joblib", "hydra.launcher.n_jobs=2", "shards=2", "workers=1", "batch_size=1", "out=parallel"]
    subprocess.run([*COMMAND, *SMALL, *parallel], check=True)
    assert sweep("batch_size=4") == 0
    assert_same_rows("run", "parallel")


@pytest.mark.skipif("TORCHBSS_TEST_SLURM" not in os.environ, reason="set TORCHBSS_TEST_SLURM to submit real jobs")
def test_a_slurm_array_equals_a_local_run():
    resources = ["hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=3"]
    assert sweep("launcher=slurm", *resources, "shards=2", "out=cluster") == sweep("batch_size=4") == 0
    assert_same_rows("run", "cluster")


def test_a_users_folder_adds_a_method_whose_label_stays_text():
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/own.yaml").write_text("name: auxiva\nlabel: '=SUM(A1) $\\nosuch$'\noptions: {update: ip}\n")
    assert app.main(["--config-dir", "mine", *SMALL, "method=own", "n_scenes=1"]) == 0
    assert json.loads(rows().config[0])["method"]["options"] == {"update": "ip"}
    assert pd.read_csv("run/summary.csv").method[0] == "'=SUM(A1) $\\nosuch$"


def test_a_prior_tells_the_method_each_scenes_own_sectors(monkeypatch):
    told = []

    def separate(x, *arguments, **keywords):
        torchbss.Separator(*arguments, **keywords)  # which refuses a geometry for each item
        return told.append(keywords) or x

    monkeypatch.setattr(torchbss, "separate", separate, raising=False)
    assert sweep("method=map_ica", "batch_size=2", "n_scenes=2") == 0
    for geometry, truth in zip(told, rows().azimuths, strict=True):
        assert geometry["azimuths"] == pytest.approx(truth, abs=10)
        assert [azimuth % 20 for azimuth in geometry["azimuths"]] == [10, 10]
        assert geometry["mic_positions"] == [[-0.04, 0, 0], [0.04, 0, 0]]


def test_a_run_of_format_1_still_opens_and_a_later_format_is_refused(capsys):
    shutil.copytree(Path(__file__).parent / "data" / "sweep_format_1", "run")
    summary = report.summarise(Path("run"))
    assert summary.scenes.tolist() == [2, 0]
    assert summary.sdr.iloc[0] == pytest.approx(pd.read_parquet("run/rows").sdr.mean())
    assert "the shortest is" in summary.reason.iloc[1]
    assert report.main(["run"]) == 0 and "\\begin{tabular}" in Path("run/summary.tex").read_text()
    Path("run/cells/later.json").write_text('{"format": 99}')
    assert report.main(["run"]) == report.main(["nowhere"]) == 1
    assert capsys.readouterr().err.splitlines() == [
        "torchbss report: run has format 99, and this torchbss reads up to 1: upgrade it",
        "torchbss report: nowhere holds no sweep",
    ]
