"""Prints what each of the core's hot loops makes of seeded inputs, for check_release.py.

Every CPU must print the same. It needs only NumPy and msgspec, so it is quick under emulation.
"""

import hashlib
import json
import os
import random
import struct
import sys
import tempfile
from array import array
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from paceline._native import framing, records, spans, xplane
from paceline.recorder import _recording, map_vitals, memory_file

rng = random.Random(0)


def buffer_of(data):
    buffer = records.Buffer(len(data))
    memoryview(buffer)[:] = data
    return buffer


def payloads_in(data):
    payloads, _, _ = records.scan(buffer_of(data), 0, len(data))
    return payloads


def offsets_of(sizes):
    return array("q", accumulate(sizes, initial=0))


def checksums(folder):
    assert framing.masked_crc32c(b"123456789") == 0xC78AB0E5
    data = rng.randbytes(40_000)
    return [framing.masked_crc32c(data[:size]) for size in [*range(400), *range(400, 40_000, 97)]]


def reading(folder):
    written = [rng.randbytes(rng.randrange(1 << rng.randrange(15))) for _ in range(500)]
    frames = [framing.frame(payload) for payload in written]
    data = b"".join(frames)
    assert payloads_in(data).tolist() == written

    damaged = bytearray(data)
    for _ in range(20):
        damaged[rng.randrange(len(data))] ^= 1
    (folder / "shard").write_bytes(damaged)
    table = records.ShardTable()
    table.add(bytes(folder / "shard"), offsets_of(map(len, frames)), False, 0, 0)
    payloads, faults = table.read(array("q", rng.sample(range(500), 500)))
    assert faults
    return data, payloads.tolist(), faults, records.find_header(data[1:])


def examples(folder):
    rows, absent = 300, (b"", b"")
    results = []
    # The widths at which varints change length, and with them the decoder's path.
    for bits in (7, 14, 21, 28, 35, 64):
        sizes = [rng.randrange(70) for _ in range(rows)]
        count = sum(sizes)
        numbers = array("Q", [rng.getrandbits(rng.randint(1, bits)) for _ in range(count)])
        floats = struct.pack(f"{count}f", *(rng.random() for _ in range(count)))
        text, lists = rng.randbytes(count), (offsets_of(sizes), b"")
        columns = [
            ("numbers", records.Kind.INT64, False, numbers.tobytes(), absent, lists, absent),
            ("floats", records.Kind.FLOAT, False, floats, absent, lists, absent),
            ("text", records.Kind.BYTES, False, text, lists, absent, absent),
            ("label", records.Kind.INT64, False, numbers[:rows].tobytes(), absent, absent, absent),
        ]
        layouts = 2 * [records.Layout.LIST] + 2 * [records.Layout.FIXED]
        encoded = bytes(records.encode(columns, rows))
        decoder = records.Decoder(
            [
                (c[0], None, c[1], layout, 1, None)
                for c, layout in zip(columns, layouts, strict=True)
            ]
        )
        decoded = decoder.decode(payloads_in(encoded))
        assert [bytes(column[0]) for column in decoded] == [column[3] for column in columns]
        seen = [(s.key, s.min_values, s.max_values) for s in records.survey(payloads_in(encoded))]
        results.append((encoded, bytes(decoded[0][3][0]), sorted(seen)))
    return results


def profiles(folder):
    (shell, planes), results = xplane.decode_space(Path(sys.argv[1]).read_bytes()), []
    for _, columns in planes:
        intervals = columns["line"], columns["offset_ps"], columns["duration_ps"]
        bounds = np.array([0, len(columns["line"])])
        arrays = *xplane.nest(*intervals), xplane.time_order(*intervals), xplane.lanes(*intervals)
        results += [list(column) for column in (*columns.values(), *arrays)]
        results += xplane.encode_events(SimpleNamespace(**columns), bounds)
    assert any(len(columns["line"]) for _, columns in planes)
    return shell, results


def recording(folder):
    _recording.start(os.open(folder, os.O_RDONLY), b"", map_vitals(memory_file()))
    for number in range(50):
        with spans.Span("load", 0, {"number": number, "share": number / 7, "of": "größe"}):
            pass
        spans.step()
    _recording.stop()
    chunks = payloads_in((folder / "000000.spans").read_bytes()).tolist()
    _, columns = xplane.decode_chunks(chunks, "/host:CPU")
    assert len(columns["kind"]) == 50
    assert (columns["duration_ps"] >= 0).all()
    return [list(columns[name]) for name in ("stat_event", "stat_type", "stat_value", "strings")]


if __name__ == "__main__":
    digests = {}
    for probe in (checksums, reading, examples, profiles, recording):
        with tempfile.TemporaryDirectory() as folder:
            digests[probe.__name__] = hashlib.sha256(repr(probe(Path(folder))).encode()).hexdigest()
    print(json.dumps({"hardware_crc": records.ACCELERATED, "digests": digests}))
