"""Select the gate's base commit, and build it into a cached directory."""

import hashlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

_BUILD_INPUTS = ["src", "meson.build", "meson.options", "pyproject.toml"]


class GateError(Exception):
    """The gate cannot make a valid comparison."""


def _run_git(repository: Path, *arguments: str) -> str:
    """The command's output, or "" if it fails."""
    process = subprocess.run(["git", *arguments], cwd=repository, capture_output=True, text=True)
    return "" if process.returncode else process.stdout.strip()


def select_base_commit(repository: Path, revision: str | None) -> str:
    """``revision`` if given, or else the merge base of HEAD and the main branch.

    Where the merge base is HEAD, the change to measure is the uncommitted one if there is any,
    and otherwise the last commit. A commit without a parent is compared with itself.
    """

    def resolve_commit(name: str) -> str:
        return _run_git(repository, "rev-parse", "--verify", f"{name}^{{commit}}")

    commit = resolve_commit(revision or "HEAD")
    if not commit:
        raise GateError(f"{revision or 'HEAD'!r} is not a commit in {repository}.")
    if revision:
        return commit
    main_commit = resolve_commit("origin/main") or resolve_commit("main") or commit
    merge_base = _run_git(repository, "merge-base", commit, main_commit)
    if not merge_base:
        raise GateError("HEAD and main have no merge base. Fetch the full history, or set BASE.")
    if merge_base != commit or _run_git(repository, "status", "--porcelain", *_BUILD_INPUTS):
        return merge_base
    return resolve_commit("HEAD^") or commit


def build_commit(repository: Path, commit: str, simd_level: str) -> Path:
    """Return a directory that contains the fastreg package of ``commit``, for one SIMD level."""
    inputs = [
        _run_git(repository, "ls-tree", commit, *_BUILD_INPUTS),
        sysconfig.get_config_var("EXT_SUFFIX"),
        simd_level,
        *(os.environ.get(name, "") for name in ("CC", "CFLAGS")),
    ]
    cache_directory = repository / "build" / "gate"
    build_directory = cache_directory / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    if not build_directory.exists():
        print(f"Compiling the base, {commit[:10]}, into {build_directory}.", flush=True)
        cache_directory.mkdir(parents=True, exist_ok=True)
        # The final rename is atomic, so an interrupted build leaves no cache entry.
        with TemporaryDirectory(dir=cache_directory) as temporary:
            archive, target = Path(temporary, "fastreg.tar"), Path(temporary, "site")
            archive_command = ["git", "archive", "--prefix=fastreg/", "-o", archive, commit]
            subprocess.run(archive_command, cwd=repository, check=True)
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", target]
            command += ["--no-deps", "--no-build-isolation"]
            if subprocess.call([*command, f"-Csetup-args=-Dsimd_levels={simd_level}", archive]):
                raise GateError(f"The base, {commit[:10]}, does not build. Set BASE to another.")
            target.rename(build_directory)
    return build_directory
