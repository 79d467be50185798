import os
import signal

import pytest
from hypothesis import given, settings, strategies as st

from paceline import journal, profile
from paceline.journal import Frame, Group, Raised, Stack, decode, encode
from paceline.profile import events_of

FRAMES = (Frame('odd: "name" in\nfile.py', 3, "<module>"), Frame("é.py", 0, "f"))
NOTES = [
    journal.Start.here(3, 4, 99),
    journal.Inventory({"inventory": b"\xff\x00", "cpus": 1.5}),
    Group.of("g", [0, 2, 4, 9]),
    Group("g: 2 to 0", ((0, 3, 2),), "mesh_pp", "pp", parent="g", sender=2, receiver=0),
    journal.Missed("g", ours=1, theirs=2, step=3),
    journal.Uncounted("g", ours=1, theirs=2),
    journal.UnseenWaits("g", journal.Via.FUTURE),
    journal.Notice("text"),
    journal.Clock(10**18, -5),
    journal.Heartbeat(steps=2),
    journal.Entered("7", 7, "barrier"),
    Raised("text", "KeyError", "KeyError: 1", FRAMES),
    Stack(1, journal.Role.WORKER, "main", True, journal.State.STOPPED, FRAMES),
    journal.Stall(5, fatal=True),
    journal.Suspended(5),
    journal.Stopping(journal.Why.PEER, signal.SIGINT),
    journal.Exit(-9),
    journal.Exit(None),
]


def written(folder, notes):
    folder.mkdir(exist_ok=True)
    writer = journal.NoteWriter(os.open(folder, os.O_RDONLY), pytest.fail)
    for note in notes:
        writer.add(note)
    writer.flush()
    return folder


def notes_in(source):
    events = events_of(profile.load(source))
    return [decode(events.names[name], events.stats_of(i)) for i, name in enumerate(events.name)]


def raised(error):
    try:
        raise error
    except BaseException as caught:
        return caught


@pytest.mark.parametrize("saved", [None, "saved.xplane.pb"])
def test_notes_come_back_typed_from_a_journal_and_a_saved_profile(tmp_path, saved):
    source = written(tmp_path / "rank3", NOTES)
    if saved:
        profile.load(source).save(source := tmp_path / saved)
    assert notes_in(source) == NOTES


def test_the_text_of_version_1_becomes_frames_and_members():
    stack = decode("stack", {"main": 1, "frames": "a b.py:3 in <module>\nc.py:??? in f"})
    assert stack.frames == (Frame("a b.py", 3, "<module>"), Frame("c.py", 0, "f"))
    assert decode("group", {"group": "g", "ranks": "0-3, 8"}).members(9) == [0, 1, 2, 3, 8]
    messages = decode("group", {"group": "world: 2 to 0", "ranks": "0, 2"})
    assert (messages.parent, messages.sender, messages.receiver) == ("world", 2, 0)
    error = raised(ValueError("one\ntwo"))
    error.__cause__ = raised(KeyError())
    exact = Raised.of(error)
    assert decode("exception", {"text": exact.text}) == exact
    assert (exact.type, exact.error, exact.frames[-1].function) == (
        "ValueError",
        "ValueError: one",
        "raised",
    )


def test_a_group_of_exceptions_is_known_by_its_first_member():
    group = raised(ExceptionGroup("all", [raised(OSError("first")), KeyError()]))
    assert Raised.of(group).error == "OSError: first"


@pytest.mark.parametrize(
    ("name", "stats"),
    [
        ("from the future", {}),
        ("exit", {"status": "zero"}),
        ("stopping", {"why": "bored"}),
        ("stack", {"frames_json": "[[1"}),
        ("stack", {"frames_json": 7}),
        ("stack", {"frames_json": "[" * 100_000}),
        ("group", {"group": "g", "runs_json": "[[0, 5, 0]]"}),
    ],
)
def test_an_unknown_or_malformed_note_is_none(name, stats):
    assert decode(name, stats) is None


@settings(derandomize=True)
@given(st.sets(st.integers(0, 40)), st.integers(0, 50))
def test_a_group_has_the_members_that_it_was_given(ranks, world_size):
    members = decode(*encode(Group.of("g", ranks))).members(world_size)
    assert members == sorted(rank for rank in ranks if rank < world_size)


def test_a_large_group_takes_little_room():
    assert Group.of("g", range(3, 100_000, 8)).runs == ((3, 99_996, 8),)


def test_secrets_in_notes_never_reach_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "sesame" + "1234")
    frames = (Frame(f'https://host/x.py?sig={secret[::-1]}"', 1, "f"),)
    notes = [Raised.of(raised(OSError(secret))), journal.Notice(secret), Stack(frames=frames)]
    data = (written(tmp_path, notes) / "000000.supervisor").read_bytes()
    assert secret.encode() not in data
    error, notice, stack = notes_in(tmp_path)
    assert (error.error, notice.text) == ("OSError: ***", "***")
    assert stack.frames[0].file == 'https://host/x.py?***"'


def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
    written(tmp_path, [journal.Exit(0)])
    with pytest.raises(FileExistsError, match="already has a writer"):
        written(tmp_path, [journal.Exit(1)])
    assert notes_in(tmp_path) == [journal.Exit(0)]


def test_a_write_that_fails_is_reported():
    errors = []
    writer = journal.NoteWriter(os.open(os.devnull, os.O_RDONLY), errors.append)
    writer.add(journal.Exit(0))
    writer.flush()
    assert isinstance(errors[0], NotADirectoryError)
