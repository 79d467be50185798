"""Builds paceline as it would be released, installs it in empty environments, and uses it there.

    python tools/check_release.py [CHECK ...]

docs/install.md says what each check does and needs. What is built is kept in --folder and used
again, so delete that folder after changing the source.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from tempfile import gettempdir

ROOT = Path(__file__).resolve().parents[1]
OLDEST_PYTHON = "3.11"
STABLE_ABI_PYTHON = "3.12"
OLDEST_PYTORCH, NEWEST_PYTORCH = "2.9", "2.14"

USERS_SCRIPT = """
from typing import assert_type

import paceline
from paceline import proto, records, store
from paceline.loader import Loader

assert_type(paceline.join().rank, int)
assert_type(paceline.versions.check(proto.VersionDef(), consumer=1, min_producer=0), None)
assert_type(next(records.RecordReader("a")), bytes)
assert_type(store.connect("memory://").get("key"), bytes)
assert_type(paceline.profile.load("a").to_proto().planes[0].name, str)
for batch in Loader("a", 8, features={"label": records.Feature("int64")}):
    with paceline.span("update", phase="compute"):
        paceline.step()
records.RecordWriter("a").write(1)  # type: ignore[arg-type]
"""


def run(*command, **options):
    print("$", shlex.join(map(str, command)), file=sys.stderr, flush=True)
    return subprocess.run(command, check=True, **options)


def output(*command, **options):
    return run(*command, stdout=subprocess.PIPE, text=True, **options).stdout


def build(name, *options, env=None):
    """Return the one file that `uv build` makes."""
    if not any(Path(name).glob("paceline-*")):
        run("uv", "build", "--quiet", "--out-dir", name, *options, env=env)
    (built,) = Path(name).absolute().glob("paceline-*")
    return built


def sdist():
    return build("sdist", "--sdist", ROOT)


def wheel(python, *options):
    return build(f"wheel-{python}", "--wheel", "--python", python, *options, sdist())


def environment(name, python, *requirements):
    """Make an environment, and return the folder of its programs."""
    run("uv", "venv", "--quiet", "--clear", "--python", python, name)
    programs = Path(name, "bin").absolute()
    install(programs, *requirements)
    return programs


def install(programs, *requirements):
    run("uv", "pip", "install", "--quiet", "--python", programs / "python", *requirements)


def demo(programs):
    folder = programs.parent / "a démo"
    verdict = json.loads(output(programs / "paceline", "demo", "--json", "-o", folder))
    assert [(f["ranks"], f["cause"]) for f in verdict["findings"]] == [([2], "input")], verdict
    assert (folder / "report.html").stat().st_size > 0


def test(programs, options):
    """Run the tests on the installed package. Those that need an oracle skip."""
    install(programs, "--group", f"{ROOT / 'pyproject.toml'}:test")
    run("uv", "pip", "freeze", "--quiet", "--python", programs / "python")
    environ = {name: value for name, value in os.environ.items() if name != "CI"}
    run(programs / "pytest", "-q", "-rfE", *shlex.split(options.pytest), cwd=ROOT, env=environ)


def check_contents(options):
    """The wheel holds the package's tracked files, the compiled modules, and nothing else."""
    built = wheel(STABLE_ABI_PYTHON)
    expected = set(output("git", "ls-files", cwd=ROOT / "src").splitlines())
    expected |= {f"paceline/_native/{p.stem}.abi3.so" for p in ROOT.glob("native/bindings/*.cpp")}
    with zipfile.ZipFile(built) as archive:
        found = {name for name in archive.namelist() if not name.endswith("/")}
    found -= {name for name in found if ".dist-info/" in name}
    assert found == expected, found ^ expected
    run("uv", "tool", "run", "--quiet", "abi3audit", "--strict", built)
    run("uv", "tool", "run", "--quiet", "twine", "check", "--strict", built, sdist())


def check_sources(options):
    """pip builds and installs the sdist, and the last commit from its git URL."""
    for name, source in (("from-sdist", sdist()), ("from-git", f"git+{ROOT.as_uri()}")):
        programs = environment(name, OLDEST_PYTHON, "pip")
        run(programs / "pip", "install", "--quiet", "--no-compile", source)
        demo(programs)


def check_oldest(options):
    """The oldest Python, build tools and dependencies that pyproject.toml allows."""
    lowest = ("--resolution", "lowest-direct")
    declared = ("--requirements", ROOT / "pyproject.toml", "--extra", "redis")
    programs = environment("oldest", OLDEST_PYTHON, *lowest, *declared)
    install(programs, wheel(OLDEST_PYTHON, *lowest))
    demo(programs)
    test(programs, options)


def check_newest(options):
    """The wheel with the stable ABI, on the newest Python and dependencies."""
    programs = environment("newest", options.newest, f"{wheel(STABLE_ABI_PYTHON)}[redis]")
    demo(programs)
    test(programs, options)


def check_pytorch(options):
    """The hooks' tests pass on the oldest and the newest PyTorch that they support."""
    hooks = argparse.Namespace(pytest=options.pytest or "--slow tests/hooks")
    for version in (OLDEST_PYTORCH, NEWEST_PYTORCH):
        wanted = (wheel(STABLE_ABI_PYTHON), f"torch=={version}.*")
        test(environment(f"torch-{version}", STABLE_ABI_PYTHON, *wanted), hooks)


def check_types(options):
    """A user's script passes mypy --strict, and gets real types."""
    checker = ("mypy", "types-protobuf")
    programs = environment("typed", STABLE_ABI_PYTHON, wheel(STABLE_ABI_PYTHON), *checker)
    run(programs / "mypy", "--strict", "--config-file=", "-c", USERS_SCRIPT)


def check_start(options):
    """`paceline --help` and `import paceline` are quick, the interpreter's start included."""
    programs = environment("timed", STABLE_ABI_PYTHON, wheel(STABLE_ABI_PYTHON))
    for command, limit_ms in (("paceline --help", 200), ("python -c 'import paceline'", 50)):
        program, *arguments = shlex.split(command)
        times_ms = []
        for _ in range(21):
            start = time.perf_counter()
            subprocess.run([programs / program, *arguments], check=True, capture_output=True)
            times_ms.append(1000 * (time.perf_counter() - start))
        print(f"{command}: {statistics.median(times_ms):.0f} ms")
        assert statistics.median(times_ms) < limit_ms


def check_cpus(options):
    """The core gives the same results on old x86-64 CPUs and on AArch64 as here."""
    numpy = "numpy<2"  # Later ones need SSE4.2.
    programs = environment("x86-64", STABLE_ABI_PYTHON, wheel(STABLE_ABI_PYTHON), numpy)
    journals = ROOT / "tests/fixtures/journal/v1"
    run(programs / "paceline", "profile", "convert", journals, "probe.xplane.pb")
    probe = (ROOT / "tools/probe_core.py", "probe.xplane.pb")
    here, arm = programs / "python", aarch64_python(numpy)
    on_arm = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a53", arm)
    expected = json.loads(output(here, *probe))["digests"]
    for python, hardware_crc in (
        (("qemu-x86_64", "-cpu", "qemu64", here), False),
        (("qemu-x86_64", "-cpu", "Nehalem", here), False),
        (("qemu-x86_64", "-cpu", "Westmere", here), True),
        (on_arm, True),
        (("env", "PACELINE_PORTABLE=1", *on_arm), False),
    ):
        found = json.loads(output(*python, *probe))
        assert found == {"hardware_crc": hardware_crc, "digests": expected}, (found, expected)


def aarch64_python(numpy):
    """Return an AArch64 interpreter that has NumPy, msgspec and a cross-compiled paceline."""
    prefix, version = Path("aarch64").absolute(), STABLE_ABI_PYTHON
    if not prefix.exists():
        create = ("micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge")
        wanted = ("--prefix", prefix, "--platform", "linux-aarch64", f"python={version}")
        run(*create, *wanted, env={**os.environ, "CONDA_OVERRIDE_GLIBC": "2.36"})
    packages = prefix / f"lib/python{version}/site-packages"
    target = ("--python", version, "--python-platform", "aarch64-manylinux_2_28")
    run("uv", "pip", "install", "--quiet", "--target", packages, *target, numpy, "msgspec")
    # The wheel is tagged for this machine, so it is unpacked instead of installed.
    compiler = {**os.environ, "CXX": "aarch64-linux-gnu-g++"}
    built = build("wheel-aarch64", "--wheel", "--python", version, sdist(), env=compiler)
    shutil.unpack_archive(built, packages, "zip")
    return prefix / f"bin/python{version}"


CHECKS = {
    "contents": check_contents,
    "sources": check_sources,
    "oldest": check_oldest,
    "newest": check_newest,
    "pytorch": check_pytorch,
    "types": check_types,
    "start": check_start,
    "cpus": check_cpus,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of: {', '.join(CHECKS)}")
    parser.add_argument("--folder", type=Path, default=Path(gettempdir(), "paceline-release"))
    parser.add_argument("--newest", default="3.15", help="the newest Python: a version or a path")
    parser.add_argument("--pytest", default="", help="arguments that select tests")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    for name in options.checks or CHECKS:
        CHECKS[name](options)
        print(f"passed: {name}", flush=True)


if __name__ == "__main__":
    main()
