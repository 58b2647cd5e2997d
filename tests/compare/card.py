#!/usr/bin/env python3
"""Prints what Sinew and UCX ask of the software mlx5 card for each operation, as the table of docs/rdma.md.

Both run card.c, between two processes, one operation at a time. A message is half of a ping-pong, and a put
includes its flush. The counts are those of both processes, after a warm-up; hw/model/src/report.rs defines and
prices them. The instructions are those of one process's calling thread, without the model's and without idle polling;
they include the timers that fall due while it sleeps between polls.

It fails if Sinew needs more doorbells, registrations or round trips in any row.
It needs x86-64, a C compiler, valgrind and micromamba.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from common import K, M, TESTS, Command, heading, label, line, verdict

ROWS = [(kind, size) for kind in ("message", "put", "get") for size in (8, 8 * K, M)] + [("atomic", 8)]
COLUMNS = ["doorbells", "work requests", "completions", "registrations", "round trips", "modelled time"]
GATED = ["doorbells", "registrations", "round trips"]
# Timers add a packet now and then, to either side.
SLACK = 0.02
INSTRUCTIONS_TARGET = 0.7


@dataclass
class Stack:
    """One library on one transport, under the model."""

    model: Path
    options: str
    wrapper: Command
    transport: str

    def run(self, command: Command, folder: Path, more: str) -> "subprocess.CompletedProcess[str]":
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SINEW_", "UCX_"))}
        own |= {"SINEW_PROFILE": "none", "SINEW_CONFIG_FILE": "none"}
        own |= {"MLX5_MODEL": f"{self.options},{more}", "MLX5_MODEL_DIR": str(folder)}
        done = subprocess.run([self.model, *command], capture_output=True, text=True, env=own, timeout=280)
        if done.returncode:
            sys.exit(f"{done.stdout[-1000:]}{done.stderr[-2000:]}\nthis failed: {' '.join(command)}")
        return done

    def counts(self, program: str, rounds: int) -> dict[str, dict[str, float]]:
        """For each row, each column for one operation."""
        rows = {}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            self.run([*self.wrapper, program, "counts", str(rounds)], folder, "doorbells")
            for kind, size in ROWS:
                ledger = (folder / f"{kind}-{size}").replace(folder / "ledger")
                if not re.search(f"^{self.transport}-", ledger.read_text(), re.MULTILINE):
                    sys.exit(f"{kind} {size} did not go over {self.transport}: {' '.join(self.wrapper)}")
                report = [text.split("\t") for text in self.run(["true"], folder, "report").stderr.splitlines()[1:]]
                rows[f"{kind}-{size}"] = {what: float(count or time) / (rounds * (2 if kind == "message" else 1))
                                          for what, count, time in report}
        return rows

    def instructions(self, program: str, rounds: int) -> dict[str, float]:
        """For each short row, the mean. A poll that reports nothing counts for what it takes beyond the usual one."""
        with tempfile.TemporaryDirectory() as name:
            dump = Path(name) / "dump"
            # The model runs on the calling thread only within a yield.
            callgrind = ["valgrind", "-q", "--tool=callgrind", "--toggle-collect=counted", "--zero-before=counted",
                         "--toggle-collect=sched_yield", "--dump-after=counted", "--combine-dumps=yes",
                         "--separate-threads=yes", f"--callgrind-out-file={dump}"]
            calls = self.run([*self.wrapper, *callgrind, program, "instructions", str(rounds)], Path(name), "").stdout
            totals = re.findall(r"^totals: (\d+)", dump.read_text(), re.MULTILINE)
        found: dict[tuple[str, str], list[int]] = defaultdict(list)
        for call, total in zip(calls.splitlines(), totals):
            row, kind = call.split()
            found[row, kind].append(int(total))
        means = {}
        for row in {row for row, _ in found} - {"-"}:
            usual = statistics.median(found[row, "idle"] or [0])
            means[row] = (sum(found[row, "busy"]) + sum(max(idle - usual, 0) for idle in found[row, "idle"])) / rounds
        return means


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{round(value, 2):g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=256, choices=range(1, 10_001), metavar="N")
    parser.add_argument("--model", default="pci_atomics", metavar="OPTIONS",
                        help="for MLX5_MODEL, such as speed=ndr,odp (default: %(default)s)")
    parser.add_argument("--only", action="append", choices=["rc", "dc"], help="one transport")
    parser.add_argument("--sinew", help="an optimised command that is built already")
    options = parser.parse_args()
    target = TESTS.parent / os.environ.get("CARGO_TARGET_DIR", "target")
    subprocess.run(["cargo", "build", "--quiet", "-p", "sinew-model"], cwd=TESTS.parent, check=True)
    if not options.sinew:
        subprocess.run(["cargo", "build", "--quiet", "--release"], cwd=TESTS.parent, check=True)
    sinew, model = options.sinew or f"{target}/release/sinew", target / "debug/mlx5-model"
    build: Command = [f"{TESTS}/mpi/run", "openmpi", "0", f"{TESTS}/compare/card.c", "--path"]
    program = subprocess.run(build, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    print("From a model, not a card. Each cell is Sinew / UCX, for one operation; bold misses its target.")
    heading("lane", "operation", "size", *COLUMNS[:-1], "modelled µs", "instructions", "share")
    losses = []
    for transport in options.only or ["rc", "dc"]:
        wrappers = [["env", f"SINEW_TLS={transport}_mlx5", sinew, "exec"], ["env", f"UCX_TLS={transport}_x"]]
        stacks = [Stack(model, options.model, wrapper, transport) for wrapper in wrappers]
        ours, theirs = (stack.counts(program, options.rounds) for stack in stacks)
        our_work, their_work = (stack.instructions(program, options.rounds) for stack in stacks)
        for kind, size in ROWS:
            row, cells = f"{kind}-{size}", []
            for column in COLUMNS:
                cells.append(f"{figure(ours[row][column])} / {figure(theirs[row][column])}")
                if column in GATED and ours[row][column] > theirs[row][column] + SLACK:
                    cells[-1] = f"**{cells[-1]}**"
                    losses.append(f"{transport} {kind} {label(size)}: {column}")
            if row in our_work:
                share = our_work[row] / their_work[row]
                cells += [f"{our_work[row]:.0f} / {their_work[row]:.0f}", verdict(share, INSTRUCTIONS_TARGET)]
            line(transport.upper(), kind, label(size), *cells, *[""] * (len(COLUMNS) + 2 - len(cells)))
    if losses:
        sys.exit("\n".join(["Sinew needs more than UCX in:", *losses]))


if __name__ == "__main__":
    main()
