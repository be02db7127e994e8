"""`icvit launch` without Slurm: site files, dry runs, sweeps and the local executor."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from cluster_support import FINETUNE, PRETRAIN, data_options, wait_for, wait_for_step
from support import ROOT, assert_same_tensors, final_tensors, icvit

from icvit.cli import program
from icvit.commands.inspect import inspect
from icvit.commands.inspect_run import inspect_run
from icvit.errors import UserError
from icvit.launch.site import Site
from icvit.launch.sweep import Command, expand


@pytest.fixture
def dry_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def dry_run(site, *words):
        (tmp_path / "site.yaml").write_text(site)
        program.main(["launch", "site.yaml", "--dry-run", *map(str, words)], "icvit", standalone_mode=False)
        assert [path.name for path in tmp_path.iterdir()] == ["site.yaml"]
        return capsys.readouterr().out

    return dry_run


@pytest.mark.parametrize("site", sorted((ROOT / "launch").glob("*.yaml")), ids=lambda path: path.name)
def test_the_shipped_site_files_dry_run(dry_run, data, site):
    assert "# Job 0: icvit pretrain" in dry_run(
        f"presets: [{site}]", "pretrain", "--data", data[0], "--out", "run", "batch_size=1024"
    )


def test_the_script_asks_for_what_the_site_says_and_no_more(dry_run, data):
    site = """
        account: 007
        nodes: 2
        gpus_per_node: 2
        time: 12:30:00
        setup: |
          module load cuda,nccl
          export SCRATCH=${TMPDIR}/x
        sbatch: {exclusive: true, mail_user: me@example.org, comment: "$(id); two words"}
    """
    lines = dry_run(site, "finetune", *FINETUNE, "group_size=2", "--data", data[0], "--out", "my run").splitlines()
    options = {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}
    assert {option for option in options if not option.startswith(("output=", "error="))} == {
        *("account=007", "nodes=2", "gpus-per-node=2", "ntasks-per-node=2", "cpus-per-task=8", "time=750"),
        *("exclusive", "mail-user=me@example.org", "comment='$(id); two words'"),
        *("job-name=icvit-finetune", "requeue", "signal=USR2@180", "open-mode=append"),
    }
    assert "module load cuda,nccl" in lines and "export SCRATCH=${TMPDIR}/x" in lines


@pytest.mark.parametrize(("text", "minutes"), [("90", 90), ("1:00:01", 61), ("2-12", 3600), ("1-00:30", 1470)])
def test_times_are_read_as_slurm_reads_them(text, minutes):
    assert Site(time=text).minutes == minutes


@pytest.mark.parametrize(
    ("site", "words", "message"),
    [
        ("", [], "is empty"),
        ("partiton: gpu", [], "Did you mean partition"),
        ("time: 12:00", [], "time=12:00 is not clear"),
        ("time: 2", [], "leaves nothing after warning_seconds"),
        ("mem: 64", [], "such as 256G"),
        ('account: "a\\ntouch ran"', [], "one line of text"),
        ("sbatch: {signal: USR1}", [], "sets --signal itself"),
        ("{executor: local, nodes: 2}", [], "has one node"),
        ("nodes: 3", [], "Process counts that fit: 1, 2"),
        ("nodes: 1", ["step=3"], "Did you mean steps"),
        ("nodes: 1", ["data.weights.cell=1"], "Did you mean cells"),
        ("nodes: 1", ["--data", "nowhere"], "nowhere"),
        ("nodes: 1", ["--weights", "nowhere"], "nowhere"),
        ("nodes: 1", ["--out", "site.yaml/run"], "is a file"),
        ("nodes: 1", ["--out", "100%"], "as a pattern"),
        ("nodes: 1", ["--sweep", "seed=1,x"], "seed=x is not valid"),
        ("nodes: 1", ["--sweep", "seed=1,1"], "repeated value"),
        ("nodes: 1", ["--sweep", "seed"], "key=a,b,c"),
    ],
)
def test_mistakes_are_found_before_submitting(dry_run, data, site, words, message):
    with pytest.raises(UserError, match=message):
        dry_run(site, "pretrain", *PRETRAIN, "--data", data[0], "--out", "run", *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["embed", "--out", "e.csv"], "must end in .parquet"),
        (["embed", "--out", "e.parquet", "stats=nowhere"], "stats=nowhere is not"),
        (["eval", "knn", "input.size=18"], "input.size"),
        (["eval", "knn", "--channels", "dna,actn"], "Did you mean actin"),
        (["eval", "knn", "--features", "no.csv"], "no.csv does not exist"),
        (["eval", "knn", "--features", __file__, "--weights", "no-run"], "no-run does not exist"),
        (["eval", "knn", "--out", __file__], "must be a folder"),
        (["eval", "accuracy", "label=well"], "only applies to knn"),
    ],
)
def test_so_are_those_of_embed_and_eval(dry_run, data, pretrained, words, message):
    with pytest.raises(UserError, match=message):
        dry_run("nodes: 1", *words, "--weights", pretrained, "--data", data[0])


def test_embed_and_eval_can_be_swept_over_weights(dry_run, data, pretrained):
    for words in (["embed", "--out", "e.parquet"], ["eval", "knn"]):
        assert "# Job 0" in dry_run("nodes: 1", "--sweep", f"weights={pretrained}", *words, "--data", data[0])


def test_a_sweep_of_eval_keeps_the_format_of_its_output(dry_run, data):
    words = ["--sweep", "weights=intensity", "eval", "knn", "--data", data[0], "--out", "scores.csv"]
    assert dry_run("nodes: 1", *words).endswith("--out scores_weights-intensity.csv\n")


def test_a_sweep_makes_an_array_with_an_output_for_each_job(dry_run, data):
    sweeps = ["--sweep", "preset=channelvit,dichavit+dcvit", "--sweep", "seed=0,1,2"]
    script = dry_run("nodes: 1", *sweeps, "finetune", *FINETUNE, "--data", data[0], "--out", "table")
    assert "#SBATCH --array=0-5%6" in script
    assert script.endswith(f" dichavit dcvit seed=2 --data {data[0]} --out table/preset-dichavit+dcvit_seed-2\n")
    command = Command("embed", {"settings": (), "weights": "", "out": "out/cells.parquet"})
    assert [each.arguments for each in expand(command, ["weights=../runs/a", "key=[1,2],3"])] == [
        {
            "settings": (f"key={value}",),
            "weights": "../runs/a",
            "out": f"out/cells_weights-..-runs-a_key-{name}.parquet",
        }
        for value, name in (("[1,2]", "1-2"), ("3", "3"))
    ]


def test_inspect_names_a_sweeps_folder_and_a_broken_config(pretrained, tmp_path):
    run = shutil.copytree(pretrained, tmp_path / "seed-0")
    with pytest.raises(UserError, match=r"folder of runs.*seed-0"):
        inspect(tmp_path)
    (run / "config.yaml").write_text("steps: [")
    with pytest.raises(UserError, match=r"config\.yaml"):
        inspect(run)


@pytest.mark.slow
def test_the_local_executor_requeues_on_the_time_warning_and_stages(start, data, unbroken, tmp_path):
    site, run = tmp_path / "site.yaml", tmp_path / "run"
    site.write_text(f"executor: local\nsetup: 'export DISK={tmp_path}  # a comment'\nstage:\n  folder: $DISK/stage")
    launcher = start("launch", site, "pretrain", *PRETRAIN, *data_options(data), "--out", run)
    wait_for_step(run, 3, launcher)
    (task,) = (child for child in launcher.children(recursive=True) if "submitit.core._submit" in child.cmdline())
    task.send_signal(signal.SIGUSR2)
    messages = launcher.communicate(timeout=300)[1]
    assert launcher.returncode == 0, messages
    assert inspect_run(run)["restarts"] == 1 and list((tmp_path / "stage").glob("*.staged"))
    assert_same_tensors(final_tensors(run), final_tensors(unbroken))


@pytest.mark.slow
def test_the_local_executor_starts_where_the_shell_is_bash(data, tmp_path, monkeypatch):
    """bash becomes the last command of a line, where dash stays its parent."""

    class WithBash(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options | ({"executable": "/bin/bash"} if options.get("shell") else {}))

    monkeypatch.setattr(subprocess, "Popen", WithBash)
    site, run = tmp_path / "site.yaml", tmp_path / "run"
    site.write_text("executor: local\nsetup: export ANYTHING=1")
    words = ["launch", site, "pretrain", *PRETRAIN, "steps=1", "eval_every=0", "--data", data[0], "--out", run]
    program.main(list(map(str, words)), "icvit", standalone_mode=False)
    assert inspect_run(run)["state"] == "finished"


@pytest.mark.slow
def test_a_crashed_process_ends_a_local_launch(start, data, tmp_path):
    """Before the two have met, so that the other one would wait for half an hour."""
    site = tmp_path / "site.yaml"
    site.write_text("executor: local\ntasks_per_node: 2")
    launcher = start("launch", site, "pretrain", *PRETRAIN, "--data", data[0], "--out", tmp_path / "run")

    def tasks():
        return [child for child in launcher.children(recursive=True) if "submitit.core._submit" in child.cmdline()]

    wait_for(lambda: len(tasks()) == 2, pause=0.05)
    first, second = sorted(tasks(), key=lambda task: task.environ()["SUBMITIT_LOCAL_GLOBALID"])
    second.kill()
    messages = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 2 and "Process 1 ended with code -9" in messages
    assert not first.is_running()


@pytest.mark.slow
@pytest.mark.skipif(bool(list(Path("/dev").glob("nvidia[0-9]*"))), reason="this machine has a GPU")
def test_a_launch_that_finds_none_of_its_gpus_stops_with_the_cause(data, tmp_path):
    site, run = tmp_path / "site.yaml", tmp_path / "run"
    site.write_text("executor: local\ngpus_per_node: 1")
    done = icvit("launch", site, "pretrain", *PRETRAIN, "--data", data[0], "--out", run, code=2)
    assert "asks for GPUs" in done.stderr and "CUDA_VISIBLE_DEVICES is 0" in done.stderr
    assert inspect_run(run)["state"] == "failed" and not list(run.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("options", "asks"),
    [({"gres": "gpu:a100:2"}, True), ({"gpus_per_task": "1"}, True), ({"gres": "scratch:5", "comment": "gpu"}, False)],
)
def test_a_site_can_ask_for_gpus_through_sbatch(options, asks):
    assert Site(sbatch=options).asks_for_gpus == asks
