"""Each peer gets a virtual environment of its own, under .cache/peers/, from peers/NAME.txt."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def pins(name: str) -> Path:
    return ROOT / "benchmarks" / "peers" / f"{name}.txt"


def python_with(name: str) -> Path:
    """The environment's interpreter. It installs on first use, and when the pins change."""
    home = ROOT / ".cache" / "peers" / name
    python, installed, wanted = home / "bin" / "python", home / ".installed", pins(name).read_text()
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing {name}", file=sys.stderr)
        if not (home / "bin" / "pip").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
        install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r"]
        subprocess.run([python, *install, pins(name)], check=True, stdout=sys.stderr)
        installed.write_text(wanted)
    return python
