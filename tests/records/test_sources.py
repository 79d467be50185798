import pytest

from paceline.records import RecordSource
from support.record_files import write


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d[1]" / "inner").mkdir(parents=True)
    for name in ("x-00001-of-00002.gz", "x-00000-of-00002.gz", "y@3", "inner/z"):
        write(tmp_path / "d[1]" / name, [name.encode()[:7]])
    for name in ("_SUCCESS", "README.md", "x.idx", "x.gz.manifest.json", ".hidden"):
        (tmp_path / "d[1]" / name).write_text("no records here")
    return tmp_path


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("d[1]", "x-00000 x-00001 y@3"),
        ("d[1]/x@2.gz", "x-00000 x-00001"),
        ("d[1]/y@3", "y@3"),
        ("d*/x*", "x-00000 x-00001"),
        ("d[1]/x*", "x-00000 x-00001"),
        ("**/z", "inner/z"),
        (["d[1]/y@3", ("d[1]/inner", "d[1]/y@3")], "y@3 inner/z y@3"),
    ],
    ids=str,
)
def test_a_source_expands_in_order(folder, source, expected):
    assert list(RecordSource(source)) == expected.encode().split()


def test_a_file_url_is_a_path(folder):
    assert list(RecordSource(f"file://{folder}/d[1]/inner/z")) == [b"inner/z"]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("absent", FileNotFoundError, "absent"),
        ("absent*", FileNotFoundError, "No file matches"),
        (".", FileNotFoundError, "No record files"),
        ("d[1]/x@3.gz", FileNotFoundError, "x-00000-of-00003.gz"),
        ("x@0", ValueError, "number of shards"),
        ("x@99999999999", ValueError, "number of shards"),
        ([], ValueError, "empty"),
        (7, TypeError, "not int"),
    ],
    ids=str,
)
def test_a_source_without_its_files_says_which(folder, source, error, message):
    with pytest.raises(error, match=message):
        RecordSource(source)


def test_a_set_of_names_is_sorted_so_that_ranks_agree(tmp_path):
    names = [f"{i:02}".encode() for i in range(20)]
    paths = {str(write(tmp_path / name.decode(), [name])) for name in names}
    assert list(RecordSource(paths)) == names


@pytest.mark.parametrize("source", ["d[1]", "d*/x-*", ["d*/*1.gz", "d*/*2.gz"]], ids=str)
def test_shards_left_from_an_earlier_run_warn(folder, source):
    write(folder / "d[1]/x-00000-of-00001.gz", [b"newer"])
    with pytest.warns(RuntimeWarning, match=r"both .*x@1.gz and .*x@2.gz are being read"):
        RecordSource(source)
