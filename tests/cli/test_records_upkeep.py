"""`paceline records verify`, `repair` and `index`."""

import os
from pathlib import Path

import pytest

from paceline import records
from support.record_files import COMPRESSIONS, compress, flip, framed, offsets, payloads, write
from support.records_cli import answer, refusal, run
from support.tfds import shard_path, write_episodes

RECORDS = payloads(10)
STARTS = offsets(RECORDS)

pytestmark = pytest.mark.usefixtures("_in_empty_folder")


@pytest.fixture
def shards():
    """Three shards of four records each, with their manifest."""
    return [*map(Path, records.write_examples({"n": range(1, 13)}, "a@3"))]


def faults(*sources):
    found = answer("verify", *sources, status=1)
    assert not found["ok"]
    return [(Path(fault["path"]).name, fault["reason"]) for fault in found["faults"]]


def test_verify_accepts_intact_data(shards, corpus):
    done = run("verify", "a@3")
    assert done.output == "ok: 12 intact records in 3 files, 3 checked against a stored count\n"
    found = answer("verify", corpus / "records/tfds_toy")
    assert (found["ok"], found["records"], found["counted"]) == (True, 5, 2)


def test_verify_lists_every_fault_with_its_place(tmp_path):
    flip(write(tmp_path / "a", RECORDS), STARTS[2] + 13)
    os.truncate("a", STARTS[-1] - 3)
    sizes = STARTS[3] - STARTS[2], STARTS[10] - STARTS[9] - 3
    assert run("verify", "a", status=1).stdout.splitlines() == [
        f"a: at offset {STARTS[2]}: the record's payload does not match its CRC (record 2); "
        f"lost {sizes[0]} bytes, 1 record",
        f"a: at offset {STARTS[9]}: the data ends inside the record (record 9); "
        f"lost {sizes[1]} bytes",
        "2 faults: 8 intact records in 1 file",
    ]


def test_verify_does_not_trust_an_index(tmp_path):
    path = write(tmp_path / "a", payloads(1000))
    run("index", "a")
    before = path.stat()
    flip(path, before.st_size // 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(faults("a")) == 1


@pytest.mark.parametrize("source", ["a@3", "a-*", ".", "a.manifest.json", "a-00001-of-00003"])
def test_a_manifest_shows_a_cut_between_records(shards, source):
    os.truncate(shards[1], shards[1].stat().st_size // 2)
    ((name, reason),) = faults(source)
    assert name == shards[1].name
    assert reason.startswith("it has 2 intact records, but ")
    assert reason.endswith("a.manifest.json says 4")


@pytest.mark.parametrize("source", ["a@3", "a-*", ".", "a.manifest.json"])
def test_a_manifest_shows_a_missing_shard(shards, source):
    shards[2].unlink()
    assert faults(source) == [(shards[2].name, "the shard is missing")]
    assert answer("verify", shards[0])["ok"]


def test_a_manifest_shows_a_shard_that_was_replaced(shards):
    write(shards[0], RECORDS[:4])
    assert "bytes, but" in faults(".")[0][1]


@pytest.mark.parametrize("source", ["a@3", "a-*", "."])
def test_without_a_manifest_the_names_show_missing_shards(shards, source):
    os.unlink("a.manifest.json")
    for shard in shards[1:]:
        shard.unlink()
    assert faults(source) == [(shard.name, "the shard is missing") for shard in shards[1:]]
    assert answer("verify", shards[0])["ok"]


def test_shards_that_are_numbered_from_one_have_no_gap(tmp_path):
    for number in (1, 2):
        write(tmp_path / f"a-0000{number}-of-00002", RECORDS[number:])
    assert answer("verify", ".")["ok"]


@pytest.mark.parametrize("command", ["count", "show", "schema", "index"])
def test_no_command_passes_over_a_missing_or_short_shard(shards, command):
    os.truncate(shards[0], 0)
    assert shards[0].name in run(command, "a@3", status=(1 if command == "index" else 2)).output
    shards[0].unlink()
    for source in (["a-*"], ["."], shards[1:]):
        assert f"{shards[0]}: A shard is missing" in refusal(command, *source)


def test_a_file_that_is_reached_twice_is_a_fault_and_is_not_repaired(shards):
    os.link(shards[0], "again")
    assert "are the same file" in faults(".")[0][1]
    assert "are the same file" in refusal("repair", ".", "b")
    assert "are the same file" in refusal("convert", ".", "b")


@pytest.mark.parametrize("source", ["a@3", "a-*"])
def test_repair_lists_a_missing_shard_as_a_loss(shards, source):
    shards[1].unlink()
    found = answer("repair", source, "b@2")
    assert found["records"] == 8
    assert [(loss["path"], loss["records"]) for loss in found["losses"]] == [(shards[1].name, 4)]


def test_a_damaged_manifest_is_a_fault(shards):
    Path("a.manifest.json").write_text("{")
    assert [name for name, _ in faults("a@3")] == ["a.manifest.json"]


@pytest.mark.parametrize("source", ["toy", "toy/1.0.0", "toy/1.0.0/toy-train*"])
def test_the_counts_of_tfds_are_checked(tmp_path, source):
    folder = write_episodes(tmp_path / "toy/1.0.0", [1, 1], [1], [1])
    shard_path(folder, 0, 3).write_bytes(shard_path(folder, 1, 3).read_bytes())
    shard_path(folder, 2, 3).unlink()
    missing, short = faults(source)
    assert missing == (shard_path(folder, 2, 3).name, "the shard is missing")
    assert short[1] == "it has 1 intact records, but toy/1.0.0/dataset_info.json says 2"


def test_verify_tells_a_fault_from_a_wrong_name(tmp_path):
    (tmp_path / "a").write_text("<!DOCTYPE html><title>404</title>")
    assert "an HTML page" in faults("a")[0][1]
    assert "No such file" in refusal("verify", "b")
    assert "missing" in refusal("verify", "b@2")


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_repair_keeps_every_intact_record_and_the_compression(tmp_path, compression):
    data = bytearray(framed(RECORDS))
    data[STARTS[0] + 13] ^= 1
    data[STARTS[4] + 1] ^= 1
    (tmp_path / "a").write_bytes(before := compress(bytes(data[:-3]), compression))
    found = answer("repair", "a", "b")
    assert [loss["offset"] for loss in found["losses"]] == [STARTS[0], STARTS[4], STARTS[9]]
    assert list(records.RecordReader("b", compression=compression)) == RECORDS[1:4] + RECORDS[5:9]
    assert (found["records"], (tmp_path / "a").read_bytes()) == (7, before)


def test_repair_tells_of_a_cut_that_only_the_manifest_shows(shards):
    assert run("repair", "a@3", "b@2").stderr == ""
    os.truncate(shards[1], shards[1].stat().st_size // 2)
    assert (
        "saved 10 of the 12 records listed in a.manifest.json" in run("repair", "a@3", "c@2").stderr
    )
    assert "saved 2 of the 4 records" in run("repair", shards[1], "d").stderr
    Path("a.manifest.json").write_text("{")
    assert run("repair", "a@3", "e@2").stderr == ""


def test_the_many_faults_of_one_file_do_not_hide_anothers(tmp_path):
    many = payloads(300)
    data = bytearray(framed(many))
    for end in offsets(many)[1::2]:
        data[end - 1] ^= 1
    (tmp_path / "a").write_bytes(data)
    flip(write(tmp_path / "b", RECORDS), -1)
    lines = run("verify", "a", "b", status=1).stdout.splitlines()
    assert [line.partition(":")[0] for line in lines[:11]] == ["a"] * 10 + ["b"]
    assert lines[11] == "and 140 more, which --json lists"


def test_repair_refuses_to_replace_its_input_or_to_save_nothing(tmp_path):
    write(tmp_path / "a", RECORDS)
    os.symlink("a", "link")
    assert "also an input" in refusal("repair", "a", "link", "--force")
    (tmp_path / "c").write_bytes(b"PAR1" + bytes(100))
    assert "no record can be saved: it is a Parquet file" in refusal("repair", "c", "d")
    assert not os.path.exists("d")


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_index_writes_ours_and_dalis(tmp_path, compression):
    write(tmp_path / "a", RECORDS[:3], compression)
    found = answer("index", "a", "--dali", "idx", "--index-dir", "ours")
    assert (found["records"], found["idx_files"]) == (3, ["idx/a.idx"])
    lines = [f"{STARTS[n]} {len(RECORDS[n]) + 16}" for n in range(3)]
    assert Path("idx/a.idx").read_text().splitlines() == lines
    (kept,) = Path("ours").iterdir()
    before = kept.stat().st_ino
    assert records.RecordSource("a", index_dir="ours")[2] == RECORDS[2]
    assert kept.stat().st_ino == before


def test_count_uses_an_index_only_while_it_is_current(tmp_path):
    write(tmp_path / "a", RECORDS)
    assert run("index", "a").stdout == "indexed 10 records in 1 file\n"
    assert run("count", "a").stdout == "10\n"
    write(tmp_path / "a", RECORDS[:4])
    assert run("count", "a").stdout == "4\n"


def test_index_reports_damage_and_writes_no_idx_for_it(tmp_path):
    flip(write(tmp_path / "a", RECORDS), STARTS[2] + 13)
    found = answer("index", "a", "--dali", "idx", status=1)
    assert (found["records"], [fault["offset"] for fault in found["faults"]]) == (9, [STARTS[2]])
    assert not os.path.exists("idx")


@pytest.mark.parametrize("command", [["repair"], ["convert", "--skip-damaged"]], ids=str)
def test_damage_after_the_last_record_is_reported_when_writing_shards(shards, command):
    os.truncate(shards[-1], shards[-1].stat().st_size - 3)
    assert "the data ends inside the record" in run(*command, "a@3", "b@2").output
    assert answer("verify", "b@2")["records"] == 11


@pytest.mark.parametrize("command", ["repair", "convert"])
@pytest.mark.parametrize(
    ("out", "why"), [("a@3", "also an input"), ("new/", "is a folder"), ("", "is a folder")]
)
def test_an_output_that_would_mislead_is_refused(shards, command, out, why):
    before = sorted(os.listdir())
    assert why in refusal(command, "a@3", out)
    assert sorted(os.listdir()) == before


def test_repair_does_not_write_records_under_the_name_of_another_format(shards):
    assert "repair writes TFRecord" in refusal("repair", shards[0], "b.parquet")


def test_index_fails_if_it_cannot_keep_what_it_built(shards):
    assert "indexes cannot be kept" in refusal("index", "a@3", "--index-dir", shards[0])


@pytest.mark.parametrize("command", ["repair", "convert"])
def test_the_last_file_of_a_shells_glob_is_not_replaced(command):
    first, last = map(Path, records.write_examples({"n": range(4)}, "a@2"))
    before = last.read_bytes()
    assert f"{last}: The output exists; --force" in refusal(command, first, last)
    assert last.read_bytes() == before
    last.chmod(0o600)
    run(command, first, last, "--force")
    assert (last.read_bytes(), last.stat().st_mode & 0o777) == (first.read_bytes(), 0o600)


@pytest.mark.parametrize("command", ["repair", "convert"])
def test_another_number_of_shards_needs_force_and_leaves_the_old_ones(shards, command):
    records.write_examples({"n": range(5)}, "b")
    assert "--force" in refusal(command, "b", "a@2")
    run(command, "b", "a@2", "--force")
    assert run("count", "a@2").stdout == "5\n"
    assert all(shard.exists() for shard in shards)


def test_index_replaces_an_idx_file_that_differs_only_with_force(tmp_path):
    write(tmp_path / "a", RECORDS)
    run("index", "a", "--dali", ".")
    run("index", "a", "--dali", ".")
    Path("a.idx").write_text(subset := f"0 {STARTS[1]}\n")
    assert "a.idx: The output exists" in refusal("index", "a", "--dali", ".")
    assert Path("a.idx").read_text() == subset
    run("index", "a", "--dali", ".", "--force")
    assert len(Path("a.idx").read_text().splitlines()) == 10


def test_repair_names_the_tfds_file_that_gave_the_count(tmp_path):
    folder = write_episodes(tmp_path / "toy", [1, 1], [1])
    shard_path(folder, 0, 2).write_bytes(shard_path(folder, 1, 2).read_bytes())
    warning = run("repair", shard_path(folder, 0, 2), "b").stderr
    assert f"saved 1 of the 2 records listed in {folder}/dataset_info.json" in warning


def test_verify_says_when_it_passes_over_older_versions(tmp_path):
    older = write_episodes(tmp_path / "toy/1.0.0", [1])
    write_episodes(tmp_path / "toy/incomplete.AB_1.0.0", [1])
    assert not run("verify", older.parent).stderr
    latest = write_episodes(tmp_path / "toy/2.0.0", [1])
    for command in (["verify"], ["count"], ["count", "--split", "train"]):
        assert f"only the latest is read: {latest}" in run(*command, latest.parent).stderr
    assert not run("verify", older).stderr


def test_repair_compresses_as_the_outputs_name_says(shards):
    run("repair", shards[0], "b.gz")
    assert answer("count", "b.gz")["files"][0]["compression"] == "gzip"


def test_no_command_prints_the_secrets_in_a_url(tmp_path):
    url = f"memory://ann:hunter2@host{tmp_path}/a?sig=hunter2"
    records.write_examples({"n": [1]}, "a")
    commands = [
        ("convert", "a", url, "--force"),
        ("count", url, "--each"),
        ("show", url),
        ("verify", url),
        ("index", url, "--index-dir", "indexes", "--dali", "dali"),
    ]
    for command in commands:
        assert "hunter2" not in run(*command).output + run(*command, "--json").output
    assert os.listdir("dali") == ["a.idx"]
