"""What the races share: running a contender, and printing tables."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
K, M = 1 << 10, 1 << 20

Command = list[str]
Times = dict[tuple[str, int], float]


def output(command: Command) -> str:
    """All that a command prints. The race ends if it fails."""
    # Every contender has its defaults.
    prefixes = ("SINEW_", "UCX_", "UCC_", "OMPI_", "I_MPI_", "MPIR_CVAR_")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    clean |= {"SINEW_PROFILE": "none", "SINEW_CONFIG_FILE": "none"}
    done = subprocess.run(command, capture_output=True, text=True, env=clean, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\nthis failed with code {done.returncode}: {' '.join(command)}")
    return f"{done.stdout}\n{done.stderr}"


def timed(command: Command) -> Times:
    text = output(command)
    rows = [line.split("\t") for line in text.splitlines() if line.endswith("\tus")]
    if not rows:
        sys.exit(f"{text[-2000:]}\nthis timed nothing: {' '.join(command)}")
    return {(test, int(size)): float(time) for test, size, time, _ in rows}


def save(folder: Path, results: dict[str, Times]) -> None:
    for name, times in results.items():
        rows = (f"{test}\t{size}\t{time:.4g}\tus\n" for (test, size), time in times.items())
        (folder / f"{name}.tsv").write_text("".join(rows))


def label(size: int) -> str:
    return str(size) if size % K or not size else f"{size // K}K" if size % M else f"{size // M}M"


def line(*cells: object) -> None:
    texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def heading(*cells: str) -> None:
    print()
    line(*cells)
    print("|" + "---|" * len(cells))


def verdict(share: float, target: float) -> str:
    return f"{share:.2f}" if round(share, 2) <= target else f"**{share:.2f}**"
