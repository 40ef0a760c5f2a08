import psutil
import pytest

from fastreg._runtime import memory

GIGABYTE = 10**9


@pytest.fixture
def create_cgroup(tmp_path, monkeypatch):
    def create_files(membership, limits):
        for name, content in ({"cgroup": membership} | limits).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    memory._get_memory_limit.cache_clear()
    yield create_files
    memory._get_memory_limit.cache_clear()


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": GIGABYTE}),
        ("0::/job/step", {"job/memory.max": GIGABYTE, "job/step/memory.max": "max"}),
        ("0::/job/step", {"job/memory.max": 2 * GIGABYTE, "job/step/memory.max": GIGABYTE}),
        ("5:cpu,cpuacct:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": GIGABYTE}),
    ],
)
def test_require_memory_obeys_cgroup_limit(create_cgroup, membership, limits):
    create_cgroup(membership, limits)
    assert memory.fits_in_memory(0.49 * GIGABYTE / 8)
    with pytest.raises(MemoryError, match=r"needs 0\.6 GB.* half of the 1\.0 GB"):
        memory.require_memory(0.6 * GIGABYTE / 8, "The matrix", "Use fewer columns.")


@pytest.mark.parametrize("limit", [None, "max", 2**63 - 4096])
def test_memory_limit_without_cgroup_limit_is_physical_memory(create_cgroup, limit):
    if limit:
        create_cgroup("0::/", {"memory.max": limit})
    assert memory._get_memory_limit() == psutil.virtual_memory().total
