import json
import re
import shutil
import subprocess
import sys

from paceline import profile
from support import ROOT, cli, needs
from support.loading import write_shards


def example(name, *args):
    command = [sys.executable, ROOT / "examples" / name, *args]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def check_learning(printed, count):
    losses = [float(loss) for loss in re.findall(rf"loss (\S+) over {count} records", printed)]
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2


@needs("torch")
def test_the_tabular_model_learns_without_a_launcher(corpus, tmp_path):
    path = shutil.copy(corpus / "records/tfx_penguin-00000-of-00001.gz", tmp_path)
    check_learning(example("train_tabular.py", path), 234)


@needs("torch")
def test_the_tabular_model_learns_on_two_ranks(corpus, tmp_path):
    path = shutil.copy(corpus / "records/tfx_taxi-00000-of-00012.gz", tmp_path)
    script = ROOT / "examples/train_tabular.py"
    printed = cli("run", "-n", 2, "-o", tmp_path / "out", script, path, timeout=280).stdout
    check_learning(printed, 424)
    assert json.loads((tmp_path / "out/verdict.json").read_text())["steps"] >= 80


@needs("PIL")
def test_jpegs_are_decoded():
    assert example("decode_jpegs.py").count("uint8 (8, 224, 224, 3)") == 4


def test_token_batches_resume():
    before, after = example("token_batches.py").split("from position 64")
    assert (before.count("inputs (8, "), after.count("inputs (16, ")) == (2, 2)


def test_waiting_for_a_batch_is_recorded_as_input(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, paceline, paceline.loader\n"
        "for batch in paceline.loader.Loader(sys.argv[1], 2):\n"
        "    paceline.step()\n"
    )
    cli("run", "-n", 2, "-o", tmp_path / "out", script, *write_shards(tmp_path, [20]))
    waits = profile.load(tmp_path / "out").sql(
        "select rank, count(*) n from events where name = 'Loader' and phase = 'input' "
        "group by rank order by rank"
    )
    assert waits.to_pylist() == [{"rank": 0, "n": 5}, {"rank": 1, "n": 5}]
