import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, torch
from torchbss.kernels import ops
for name in sys.argv[1:]:
    W, X = torch.randn(2, 1, 2, 2, 2, dtype=getattr(torch, name), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ops.demix(W, X), torch.einsum("bfnm,bmft->bnft", W, X))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TORCHBSS_BACKEND", raising=False)


def start(*dtypes, before="", **variables):
    command = [sys.executable, "-c", before + SCRIPT, *dtypes]
    return subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True)


def said(process):
    text = process.communicate()[1]
    assert process.returncode == 0, text
    return text


def test_processes_and_cpu_types_share_an_empty_cache_and_repair_a_damaged_one(tmp_path):
    other_cpu = {"NUMBA_CPU_NAME": "generic"}
    together = [start("cfloat"), start("cdouble"), start("cfloat"), start("cfloat", **other_cpu)]
    assert sum("compiling" in said(process) for process in together) >= 3
    assert "compiling" not in said(start("cfloat", "cdouble")) + said(start("cfloat", **other_cpu))

    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert len(files) == 3
    contents = [path.read_bytes() for path in files]
    for path, content in zip(files, [b"", contents[2], contents[1]], strict=True):
        path.write_bytes(content)
    assert "compiling" in said(start("cfloat", "cdouble"))
    assert "compiling" not in said(start("cfloat", "cdouble"))


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_full_disk_costs_only_the_cache(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert "plain torch" not in said(start("cfloat", before=full, PYTHONDONTWRITEBYTECODE="1"))
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_without_the_compiler_plain_torch_runs():
    assert "NUMBA_DISABLE_JIT" in said(start("cfloat", NUMBA_DISABLE_JIT="1"))


CALLS = """
import sys, torch, torchbss
X = torch.randn(2, 33, int(sys.argv[1]), dtype=torch.cfloat, generator=torch.Generator().manual_seed(0))
first = torchbss.FDICA(2, permutation=None)(X)
print("first done", file=sys.stderr)
torch.testing.assert_close(torchbss.Beamformer()(X, X.real.sigmoid()).shape, first.shape)
"""


def test_only_a_short_first_call_does_without_the_compiler():
    small = "import torchbss.kernels.first_call as own; own.ALLOWANCE = 9e4"
    for frames, waits in ((50, False), (2000, True)):
        command = [sys.executable, "-c", small + CALLS, str(frames)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            lines = [process.stderr.readline() for _ in range(2 - waits)]
            process.kill()
        assert ["compiling" in line for line in lines] == ([True] if waits else [False, True])
