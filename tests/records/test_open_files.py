import gzip
import io
import os
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline import records
from paceline.errors import CorruptDataError
from paceline.loader import Loader
from paceline.records import RandomRecordReader, RecordReader, RecordSource
from support.record_files import COMPRESSIONS, compress, framed, offsets, payloads, write

RECORDS = payloads(1500, 1000)


def real_file(path, data):
    path.write_bytes(data)
    return path.open("rb")


def gzip_file(path, data):
    path.write_bytes(gzip.compress(data, 1))
    return gzip.open(path)


def zip_member(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("member", data)
    with zipfile.ZipFile(path) as archive:
        return archive.open("member")


def in_memory(path, data):
    return io.BytesIO(data)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("make", [real_file, gzip_file, zip_member, in_memory])
def test_every_reader_takes_an_open_file_and_leaves_it_open(tmp_path, make, compression):
    with make(tmp_path / "data", compress(framed(RECORDS), compression)) as file:
        with RecordReader(file) as reader:
            assert list(reader) == RECORDS
        with RandomRecordReader(file) as reader:
            assert reader.read(offsets(RECORDS)[1200])[0] == RECORDS[1200]
        assert RecordSource(file)[1400] == RECORDS[1400]
        assert not file.closed
    assert os.listdir(tmp_path) in ([], ["data"])


@pytest.mark.parametrize("make", [real_file, in_memory])
def test_readers_on_threads_share_a_file_and_keep_its_position(tmp_path, make):
    def read(number):
        if number % 2:
            return list(RecordReader(file))
        reader = RandomRecordReader(file)
        return [reader.read(offset)[0] for offset in offsets(RECORDS)[:-1]]

    with make(tmp_path / "data", framed(RECORDS)) as file, ThreadPoolExecutor(4) as pool:
        file.seek(5)
        assert list(pool.map(read, range(4))) == [RECORDS] * 4
        assert file.tell() == 5


def test_content_that_is_given_as_bytes_is_told_to_be_wrapped():
    with pytest.raises(ValueError, match="BytesIO"):
        RecordReader(framed([b"a"]))


def test_a_reader_sees_what_is_written_to_a_buffer_later():
    buffer = io.BytesIO()
    reader = RecordReader(buffer)
    for record in (b"a", b"b"):
        buffer.write(framed([record]))
        assert list(reader) == [record]


def test_buffers_are_sources_of_examples():
    files = [io.BytesIO(framed([records.encode_example({"id": i})] * 2)) for i in range(2)]
    assert records.read_examples(files).read_all()["id"].to_pylist() == [[0], [0], [1], [1]]
    (batch,) = Loader(files, 4, features={"id": records.Feature("int64")}, shuffle=False)
    assert batch["id"].tolist() == [0, 0, 1, 1]
    source = pickle.loads(pickle.dumps(RecordSource(files)))
    reader = pickle.loads(pickle.dumps(RandomRecordReader(files[1])))
    assert source[2] == reader.read(0)[0] == records.encode_example({"id": 1})


def test_an_error_names_the_file(tmp_path):
    for make, name in ((real_file, str(tmp_path / "data")), (in_memory, "<BytesIO>")):
        with make(tmp_path / "data", framed([b"a"])[:-1]) as file:
            with pytest.raises(CorruptDataError) as caught:
                next(RecordReader(file))
            assert caught.value.path == name


def test_a_file_that_cannot_serve_says_why(tmp_path):
    with write(tmp_path / "data", RECORDS).open() as text, pytest.raises(TypeError, match='"rb"'):
        RecordReader(text)
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb"), pytest.raises(OSError, match="seek"):
        RecordReader(pipe)
    with pytest.raises(ValueError, match="closed"):
        RecordReader(pipe)
