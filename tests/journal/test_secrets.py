import os
import subprocess
import sys
import warnings

import pytest
from hypothesis import given, settings, strategies as st

from paceline._common import _secrets
from paceline._common._secrets import redact
from paceline._common._warnings import print_warning, printing_warnings, warn

FILLER = "aB3" * 14  # Tokens are put together here, so that no scanner takes them for real ones.


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    monkeypatch.setattr(_secrets, "_environment", _secrets._Environment())


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("'https://alice:hunter2@host/x'", "'https://alice:***@host/x'"),
        ("redis://:p@ss@host:6379/0", "redis://:***@host:6379/0"),
        ("redis://:123456@host", "redis://:***@host"),
        ("s3://key:ab/cd+e@bucket/x@2", "s3://key:***@bucket/x@2"),
        ("a://u:p?x@h,b://v:q@h", "a://u:***@h,b://v:***@h"),
        ("https://h/x?sig=abc&to=https://y: denied", "https://h/x?***: denied"),
        ("(https://h/x?abcdef)", "(https://h/x?***)"),
        ("with url: /o/x?X-Amz-Signature=abc (timeout)", "with url: /o/x?*** (timeout)"),
        (f"Authorization: Bearer {FILLER}", "Authorization: Bearer ***"),
        (f"eyJ{FILLER}.{FILLER}.{FILLER} expired", "*** expired"),
        ("id=AKIA" + "A1" * 8, "id=***"),
        *((f"'{start}{FILLER}'", "'***'") for start in ("hf_", "ghp_", "sk-", "xoxb-", "glpat-")),
        (
            f"-----BEGIN RSA PRIVATE KEY-----\n{FILLER}\n-----END",
            "-----BEGIN RSA PRIVATE KEY-----***-----END",
        ),
    ],
)
def test_secrets_are_masked(text, masked):
    assert redact(text) == masked == redact(masked)


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/train-?????-of-00004",
        "http://host:8080/data/train@4.gz",
        "http://[::1]:80/x@2",
        "abfs://container@account.example/x",
        "Is it set? x=1",
        "hf_hub_download(token=args.token, password=password)",
        "task-specific-learning-rate-schedule sk-learn-compatible-estimators",
        "the bearer responsibilities of Basic Authentication",
        "commit 4a8f5b6c0ffee4a8f5b6c0ffee4a8f5b6c0ffee12",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("HF_TOKEN", "hf_short1", True),
        ("PGPASSWORD", "hunter2", True),
        ("AWS_SECRET_ACCESS_KEY", "/abc+def/ghi", True),
        ("WANDB_API_KEY", "0123456789abcdef", True),
        ("DB_PASS", "s3cr3tw0rd", True),
        ("USE_AUTH_TOKEN", "false", False),
        ("TOKENIZERS_PARALLELISM", "disabled", False),
        ("MAX_TOKENS", "1000000", False),
        ("HF_TOKEN_PATH", "home/token", False),
        ("LABEL_KEY", "label_ids2", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__, False),
    ],
)
def test_the_values_of_secret_looking_variables_are_masked(monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value)
    assert redact(f"got {value}.") == ("got ***." if secret else f"got {value}.")


def test_a_value_is_masked_when_quoted_and_after_it_is_unset(monkeypatch):
    monkeypatch.setenv("MY_SECRET", "a/b\\c d")
    assert redact(repr("a/b\\c d")) == "'***'"
    monkeypatch.delenv("MY_SECRET")
    assert redact("a%2Fb%5Cc%20d") == "***"


@pytest.mark.parametrize(
    "unit", ["://", "://a:", "http://", "a?", "a?b", "eyJ", "sk-", "Bearer a", "hf_a", "a:", "@"]
)
def test_repetitive_text_does_not_take_quadratic_time(unit):
    assert redact("x://" + unit * 100_000)  # That would take hours, and trip the suite's timeout.


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["http://", ":", "@", "/", "?", "=", "a", " ", "hf_", FILLER])))
def test_a_second_pass_changes_nothing(parts):
    once = redact("".join(parts))
    assert redact(once) == once


def test_a_warning_is_masked_and_points_at_the_caller():
    with pytest.warns(RuntimeWarning, match=r"a://u:\*\*\*@h") as caught:
        warn("a://u:p@h")
    assert caught[0].filename == __file__


def test_a_command_prints_warnings_as_safe_lines(capfd):
    with printing_warnings():
        warnings.simplefilter("always")
        warn("one\x1b[2J")
    print_warning("a://u:p@h")
    assert capfd.readouterr().err == "paceline: one\\x1b[2J\npaceline: a://u:***@h\n"


def test_nothing_is_printed_into_a_file_that_took_the_place_of_standard_error(tmp_path):
    script = """if True:
        import os
        from paceline._common._warnings import print_warning
        os.close(2)
        print_warning("closed")
        with open("mine", "w") as file:
            assert file.fileno() == 2
            print_warning("reused")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert os.path.getsize(tmp_path / "mine") == 0


def test_a_warning_reaches_a_stream_that_can_only_write(monkeypatch):
    written = []
    monkeypatch.setattr("sys.stderr", type("Tee", (), {"write": staticmethod(written.append)})())
    print_warning("a")
    assert "".join(written) == "paceline: a\n"
