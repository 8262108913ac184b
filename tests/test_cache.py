"""The kernel cache, tested in subprocesses on a private copy of the kernels."""

import compileall
import os
import shutil
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import scipy.special

import fastlr
from fastlr.kernels.runtime import cache
from tests.support import start_python, wait_for_output

SCRIPT = """
import os, sys
{prelude}
import numpy as np
from fastlr.kernels import elementwise
value = elementwise.sigmoid(np.ones(1, sys.argv[1]), logarithm=False)[0]
print(value, sum(elementwise._sigmoid.stats.cache_misses.values()))
"""
EDIT = """

@jit_scalar
def logistic(margin):
    return 42.0, 42.0, 42.0
"""
EXPECTED = pytest.approx(scipy.special.expit(1), rel=1e-6)
MISS = (EXPECTED, 1)
HIT = (EXPECTED, 0)
OTHER_USER_ID = 54321

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
needs_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root")


@pytest.fixture
def site(tmp_path):
    """A directory from which only the kernels and their dependencies can be imported."""
    source = Path(fastlr.__file__).parent
    package = tmp_path / "fastlr"
    for name in ("kernels", "backends/cpu"):
        shutil.copytree(source / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "solvers").mkdir()
    for name in ("atomic.py", "interfaces.py", "errors.py", "solvers/compiled_steps.py"):
        shutil.copy(source / name, package / name)
    for directory in (package, package / "backends", package / "solvers"):
        (directory / "__init__.py").touch()
    package.chmod(0o755)
    return tmp_path


def start_kernel(site, dtype="float64", prelude="", **overrides):
    home = str(site / "home")
    environment = {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": None} | overrides
    return start_python("-c", SCRIPT.format(prelude=prelude), dtype, directory=site, **environment)


def read_result(process):
    """Return the sigmoid of one, and the number of kernels that were compiled for it."""
    value, compiled_count = wait_for_output(process).split()
    return float(value), int(compiled_count)


def run_kernel(site, **options):
    return read_result(start_kernel(site, **options))


def edit_callee(site):
    with (site / "fastlr" / "kernels" / "stable.py").open("a") as file:
        file.write(EDIT)


def block_package_cache(site):
    """Put a file at the directory's path. Unlike permissions, that also stops root."""
    (site / "fastlr" / "__pycache__").touch()


def test_entries_are_reused_until_a_callee_in_another_file_changes(site):
    assert run_kernel(site) == MISS
    assert run_kernel(site) == HIT
    edit_callee(site)
    assert run_kernel(site) == (42, 1)
    assert len(list(site.rglob("*.bin"))) == 1


@pytest.mark.parametrize(
    "name", ["interfaces.py", "backends/cpu/storage.py", "kernels/runtime/jit.py"]
)
def test_source_hash_covers_all_compiled_code(site, name):
    script = f"from {cache.__name__} import compute_source_hash; print(compute_source_hash())"
    with (site / "fastlr" / name).open("a") as file:
        file.write("# edited\n")
    assert (
        wait_for_output(start_python("-c", script, directory=site)) != cache.compute_source_hash()
    )


@pytest.mark.parametrize("layout", ["bytecode", "zip"])
def test_installation_without_source_files_detects_an_upgrade(site, layout):
    def install(name):
        directory = site / name
        shutil.copytree(site / "fastlr", directory / "fastlr")
        if layout == "zip":
            directory = shutil.make_archive(directory, "zip", directory)
        else:
            compileall.compile_dir(directory, quiet=1, legacy=True)
            for path in list(directory.rglob("*.py")):
                path.unlink()
        return {"prelude": f"sys.path.insert(0, {str(directory)!r})", "NUMBA_CACHE_DIR": str(site)}

    options = install("original")
    assert run_kernel(site, **options) == MISS
    assert run_kernel(site, **options) == HIT
    edit_callee(site)
    assert run_kernel(site, **install("upgraded")) == (42, 1)


def test_corrupt_entries_are_replaced(site):
    run_kernel(site)
    (entry,) = site.rglob("*.bin")
    content = entry.read_bytes()
    for corrupt in (content[:-100], content[:500] + bytes(8) + content[508:]):
        entry.write_bytes(corrupt)
        assert run_kernel(site) == MISS
        assert entry.read_bytes() != corrupt


def test_read_only_installation_uses_the_user_cache(site):
    block_package_cache(site)
    assert run_kernel(site) == MISS
    assert run_kernel(site) == HIT


def test_warns_if_no_location_is_writable(site):
    block_package_cache(site)
    (site / "home").touch()
    prelude = "sys.stderr = sys.stdout"
    output = wait_for_output(start_kernel(site, prelude=prelude))
    assert "Set NUMBA_CACHE_DIR" in output
    assert tuple(map(float, output.split()[-2:])) == MISS


@pytest.mark.skipif(sys.platform != "linux", reason="needs XDG directories")
@pytest.mark.parametrize("value", ["", "relative"])
def test_empty_or_relative_xdg_cache_home_is_ignored(site, value):
    block_package_cache(site)
    run_kernel(site, prelude=f"os.environ['XDG_CACHE_HOME'] = {value!r}")
    (entry,) = site.rglob("*.bin")
    assert entry.is_relative_to(site / "home" / ".cache" / "numba")


def test_prebuilt_cache_is_found_when_numba_cache_dir_is_set_later(site):
    assert run_kernel(site) == MISS
    assert run_kernel(site, NUMBA_CACHE_DIR=str(site / "later")) == HIT


def test_concurrent_first_runs(site):
    dtypes = ["float64", "float32"]
    for process in [start_kernel(site, dtype) for dtype in 2 * dtypes]:
        assert read_result(process)[0] == EXPECTED
    for dtype in dtypes:
        assert run_kernel(site, dtype=dtype) == HIT


@needs_posix
def test_world_writable_entry_is_replaced(site):
    run_kernel(site)
    (entry,) = site.rglob("*.bin")
    entry.chmod(0o666)
    assert run_kernel(site) == MISS
    assert run_kernel(site) == HIT


@needs_posix
def test_world_writable_ancestor_is_skipped_even_behind_a_link(site):
    (site / "shared" / "cache").mkdir(0o755, parents=True, parent_mode=0o755)
    (site / "link").symlink_to(site / "shared" / "cache")
    options = {"NUMBA_CACHE_DIR": str(site / "link")}
    assert run_kernel(site, **options) == MISS
    assert run_kernel(site, **options) == HIT
    (site / "shared").chmod(0o777)
    assert run_kernel(site, **options) == MISS
    assert run_kernel(site, **options) == HIT  # from the next location


@needs_posix
def test_permissive_umask_keeps_the_cache(site):
    options = {"prelude": "os.umask(0)", "NUMBA_CACHE_DIR": str(site / "new" / "cache")}
    assert run_kernel(site, **options) == MISS
    assert run_kernel(site, **options) == HIT
    assert {path.stat().st_mode & 0o777 for path in (site / "new").rglob("*")} == {0o755, 0o644}


@needs_root
def test_cache_built_by_root_loads_for_another_user(site):
    run_kernel(site, prelude="os.umask(0o022)")
    (entry,) = site.rglob("*.bin")
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o755, 0o644]
    assert run_kernel(site, prelude=f"os.geteuid = lambda: {OTHER_USER_ID}") == HIT


@pytest.fixture
def entry(tmp_path):
    """An empty entry, three directories below `tmp_path`."""
    path = tmp_path / "ancestor" / "root" / "hash" / "entry"
    path.parent.mkdir(0o755, parents=True, parent_mode=0o755)
    path.touch(0o644)
    return path


def is_trusted(entry):
    try:
        cache._check_permissions(entry, root=entry.parents[1])
    except PermissionError:
        return False
    return True


@needs_posix
@pytest.mark.parametrize(
    ("level", "mode", "expected"),
    [
        (0, 0o757, False),
        (1, 0o757, False),
        (2, 0o757, False),
        (0, 0o1777, False),
        (1, 0o1777, True),
        (2, 0o1777, True),
    ],
)
def test_world_writable_directory_must_be_sticky_and_not_hold_entries(entry, level, mode, expected):
    entry.parents[level].chmod(mode)
    assert is_trusted(entry) == expected


@needs_root
@pytest.mark.parametrize("level", range(4))
def test_path_owned_by_another_user_is_untrusted(entry, level):
    assert is_trusted(entry)
    os.chown([entry, *entry.parents][level], OTHER_USER_ID, -1)
    assert not is_trusted(entry)


@needs_posix
def test_link_below_the_cache_root_is_untrusted(entry):
    entry.parent.symlink_to(entry.parent.rename(entry.parent.with_name("other")))
    assert not is_trusted(entry)


@pytest.fixture
def group(monkeypatch):
    """A mock of the user's private group, which every file then belongs to."""
    user = SimpleNamespace(pw_name="ada", pw_gid=os.getegid())
    group = SimpleNamespace(gr_name="ada", gr_mem=[], primary_members=[user])
    monkeypatch.setattr("grp.getgrgid", lambda _: group)
    monkeypatch.setattr("pwd.getpwuid", lambda _: user)
    monkeypatch.setattr("pwd.getpwall", lambda: group.primary_members)
    monkeypatch.setattr(cache, "_is_private_group", cache._is_private_group.__wrapped__)
    return group


@needs_posix
@pytest.mark.parametrize("field", ["gr_name", "gr_mem", "primary_members"])
def test_group_writable_directory_needs_a_private_group(entry, group, field):
    entry.parents[2].chmod(0o775)
    assert is_trusted(entry)
    other_user = SimpleNamespace(pw_name="bob", pw_gid=entry.stat().st_gid)
    shared = {"gr_name": "staff", "gr_mem": ["bob"], "primary_members": [other_user]}
    setattr(group, field, shared[field])
    assert not is_trusted(entry)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux access control lists")
def test_write_access_through_an_access_control_list_is_untrusted(entry, group):
    # (tag, permissions) of the owner, a named user, the group, the mask and others
    rules = [(0x01, 7), (0x02, 7), (0x04, 5), (0x10, 7), (0x20, 5)]
    acl = struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", *rule, OTHER_USER_ID) for rule in rules
    )
    try:
        os.setxattr(entry.parent, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("the file system has no access control lists")
    assert not is_trusted(entry)
