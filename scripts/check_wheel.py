"""Builds the sdist and a wheel from it, installs the wheel read-only outside the checkout, and runs its commands.

With ``--from-git``, it installs the last commit from the checkout's git URL instead.
The dependencies are those of the Python that runs this script.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas
import soundfile

ROOT = Path(__file__).resolve().parents[1]
# Root would write through the permissions.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []


def require(holds: object, problem: str) -> None:
    if not holds:
        sys.exit(f"the wheel fails: {problem}")


def built_wheel(folder: Path) -> str:
    subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return str(wheel)


def install(package: str, site: Path) -> Path:
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, package], check=True)
    for path in [site, *site.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)
    return site


def check(site: Path, work: Path) -> None:
    command = site / "bin" / "torchbss"
    environment = {**os.environ, "PYTHONPATH": str(site), "XDG_CACHE_HOME": str(work / "cache")}

    def python(*arguments: object, **options: bool) -> subprocess.CompletedProcess[str]:
        words = [*UNPRIVILEGED, sys.executable, *map(str, arguments)]
        return subprocess.run(words, cwd=work, env=environment, check=True, text=True, **options)

    home = python("-c", "import torchbss; print(torchbss.__file__)", capture_output=True).stdout.strip()
    require(Path(home).is_relative_to(site), f"torchbss was imported from {home}")

    log = python("-X", "importtime", command, "--help", capture_output=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    require("torchbss.cli" in imported and "torch" not in imported, "--help imports torch")

    writable = python("-c", f"import os; print(os.access({home!r}, os.W_OK))", capture_output=True).stdout.strip()
    require(writable == "False", "the install is not read-only")

    # All three have three microphones and two talkers at a time, so they share most compiled kernels.
    python(command, "demo")
    require((work / "demo" / "demo.png").is_file(), "the demo drew no picture")

    python(command, "separate", "demo/demo_mixture.wav", "--sources", 2, "--output", "out")
    talkers = [soundfile.read(path)[0] for path in (work / "out").glob("*.wav")]
    require(len(talkers) == 2 and all(talker.std() > 0 for talker in talkers), "separate did not write two talkers")

    python(command, "sweep", "n_scenes=2", "seconds=3", "array.n_mics=3", "room.rt60=0.2", "out=sweep")
    gains = pandas.read_parquet(work / "sweep" / "rows")["sir_improvement"]
    require(len(gains) == 2 and (gains > 3).all(), f"the sweep improved SIR by {gains.tolist()} dB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from-git", action="store_true")
    from_git = parser.parse_args().from_git
    with TemporaryDirectory() as name:
        folder = Path(name).resolve()
        check(install(f"git+{ROOT.as_uri()}" if from_git else built_wheel(folder), folder / "site"), folder)
    print("The wheel works.")
