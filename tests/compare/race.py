#!/usr/bin/env python3
"""Races Sinew, natively and under each MPI, against UCX with UCC, Open MPI's own transports, Intel MPI and MPICH.

It builds Sinew, installs the peers from conda-forge, and prints the tables of docs/performance.md.
Nothing else should run meanwhile. It needs two processors, a C compiler and micromamba.

With -n it races the collectives of many ranks against UCX with UCC, on one node or on several pretend ones.
--pack writes all that this needs into an archive, whose own race.py needs no network, compiler or micromamba.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import kit
import many
from common import K, M, TESTS, Command, Times, heading, label, line, save, timed, verdict

PAIR, TEAM = [8, 128, K, 8 * K, 64 * K, M, 4 * M], [8, K, 64 * K, M]
COLLECTIVES = {"barrier": [0]} | dict.fromkeys(["allreduce", "bcast", "allgather", "alltoall"], TEAM)
SHARED = {"latency": PAIR, "echo": PAIR, "stream": PAIR, "match": [16, 512, 16 * K], "threads": [8, K]} | COLLECTIVES
NETWORK = dict.fromkeys(["latency", "stream"], [8, 64 * K, M])
# A run counts if a cache line took within this factor of its usual time, both before and after.
STEADY = 1.5
# One that has twice been this many times slower than the best is not run at that size again.
HOPELESS = 20


@dataclass
class Run:
    times: Times
    distances: tuple[float, float]


def is_like(distance: float, other: float) -> bool:
    return 1 / STEADY < distance / other < STEADY


def runs_at(runs: dict[str, list[Run]], distance: float) -> dict[str, list[Run]]:
    return {name: [run for run in own if all(is_like(at, distance) for at in run.distances)]
            for name, own in runs.items()}


def with_odd_sizes(rows: dict[str, list[int]], seed: int) -> dict[str, list[int]]:
    """Adds two odd numbers of elements to each test of several sizes, one from each half of its range of powers."""
    def draw(test: str, longest: int) -> list[int]:
        dice, unit, middle = random.Random(f"{seed} {test}"), 4 if test == "allreduce" else 1, 8 * K
        spans = [(16, middle), (middle, longest - 8)]
        return [(int(low * (high / low) ** dice.random()) // unit | 1) * unit for low, high in spans]

    return {test: sorted({*sizes, *(draw(test, sizes[-1]) if sizes[-1] >= M else [])}) for test, sizes in rows.items()}


class Track:
    """A hypervisor may move two cores apart at any moment, so their distance is probed around each run."""

    def __init__(self, folder: str, rounds: int) -> None:
        self.floor, self.rounds = f"{folder}/floor", rounds
        subprocess.run(["cc", "-O2", "-Wall", TESTS / "compare/floor.c", "-o", self.floor], check=True)

    def distance(self) -> float:
        return timed([self.floor, "line"])["line", 8]

    def race(self, entrants: dict[str, Command], sizes: list[int]) -> tuple[dict[str, Times], float]:
        """Each one's medians over the runs at the distance where all have most, and that distance."""
        runs: dict[str, list[Run]] = defaultdict(list)
        wanted, before = dict.fromkeys(entrants, sizes), self.distance()
        steady, usual = runs, before
        for turn in range(4 * self.rounds):
            for name, command in entrants.items():
                if turn < self.rounds or 2 * len(steady[name]) <= self.rounds:
                    times = timed(command + (["--sizes", ",".join(map(str, wanted[name]))] if sizes else []))
                    runs[name].append(Run(times, (before, before := self.distance())))
            seen = sorted(at for own in runs.values() for run in own for at in run.distances)
            fullest = max(seen, key=lambda at: sorted(map(len, runs_at(runs, at).values())))
            steady = runs_at(runs, fullest)
            usual = statistics.median(at for at in seen if is_like(at, fullest))
            least = {name: {row: min(run.times.get(row, time) for run in own) for row, time in own[0].times.items()}
                     for name, own in runs.items()}
            for name, own_least in least.items() if turn else ():
                wanted[name] = [row[1] for row, time in own_least.items()
                                if all(time < HOPELESS * other.get(row, time) for other in least.values())] or sizes[:1]

        def median(name: str, row: tuple[str, int]) -> float:
            times = [[run.times[row] for run in own[name] if row in run.times] for own in (steady, runs)]
            return statistics.median(times[0] or times[1])

        if not all(steady.values()):
            print("the cores kept moving: the next rows mix distances", file=sys.stderr)
        return {name: {row: median(name, row) for row in own[0].times} for name, own in runs.items()}, usual


@dataclass
class Entrant:
    """One of ours, with the peers that it is to beat, and its target for the geometric mean of its shares."""

    command: Command
    rivals: list[str]
    target: float


def table(results: dict[str, tuple[dict[str, Times], float]], rows: dict[str, list[int]],
          ours: dict[str, Entrant]) -> None:
    """A share that misses its target is bold."""
    peers = list(dict.fromkeys(rival for entrant in ours.values() for rival in entrant.rivals))
    heading("test", "size", "line", *peers, *(cell for name in ours for cell in (name, "share")))
    shares: dict[str, list[float]] = defaultdict(list)
    for test, sizes in rows.items():
        times, distance = results[test]
        for size in sizes:
            cells: list[object] = [times[name][test, size] for name in peers]
            for name, entrant in ours.items():
                shares[name].append(times[name][test, size] / min(times[peer][test, size] for peer in entrant.rivals))
                cells += [times[name][test, size], verdict(shares[name][-1], 1.05)]
            line(test, label(size), f"{distance:.2f}", *cells)
    means = (verdict(statistics.geometric_mean(shares[name]), entrant.target) for name, entrant in ours.items())
    line("geometric mean", "", "", *("" for _ in peers), *(cell for mean in means for cell in ("", mean)))


def contest(track: Track, rows: dict[str, list[int]], peers: dict[str, Command], ours: dict[str, Entrant],
            in_collectives: dict[str, Entrant], saved: Path | None) -> None:
    """Those that differ from their rivals only `in_collectives` run only those, and have a table of their own."""
    results = {}
    medians: dict[str, Times] = defaultdict(dict)
    for test, sizes in rows.items():
        own = ours | (in_collectives if test in COLLECTIVES else {})
        entrants = peers | {name: entrant.command for name, entrant in own.items()}
        results[test] = track.race({name: [*command, test] for name, command in entrants.items()}, sizes)
        for name, times in results[test][0].items():
            medians[name] |= times
    table(results, rows, ours)
    collectives = {test: sizes for test, sizes in rows.items() if test in COLLECTIVES}
    if collectives and in_collectives:
        table(results, collectives, in_collectives)
    if saved:
        save(saved, medians)


def floors(track: Track, bench: Command) -> None:
    heading("row", "line", "floor", "its time", "Sinew", "share", "target")
    for arguments, bare, target in [
        ("latency --sizes 8", ["ring"], 1.3),
        ("echo --sizes 8K,32K,64K,1M,4M", ["pipeline", "streamed", "cma", "cma-split"], 1.15),
        ("echo --sizes 1M --memory buffer", ["shared-split"], 1.15),
    ]:
        times, distance = track.race({"floor": [track.floor, *bare], "ours": bench + arguments.split()}, [])
        for (test, size), time in times["ours"].items():
            best, way = min((time, row[0]) for row, time in times["floor"].items() if row[1] == size)
            name = f"{test} {label(size)}" + " from a `Buffer`" * ("buffer" in arguments)
            line(name, f"{distance:.2f}", way, best, time, verdict(time / best, target), target)


def pair(options: argparse.Namespace, sinew: str) -> None:
    bench, on_ucx = [sinew, "bench", "--format", "tsv"], f"{TESTS}/mpi/on-ucx"

    def mpi(stack: str, *settings: str) -> Command:
        return ["env", *settings, f"{TESTS}/mpi/run", stack, "2", f"{TESTS}/mpi/yardstick.c"]

    def chosen(rows: dict[str, list[int]]) -> dict[str, list[int]]:
        wanted = {test: sizes for test, sizes in rows.items() if test in (options.only or rows)}
        return with_odd_sizes(wanted, options.seed)

    def under(command: Command) -> Command:
        return [sinew, "exec", *command]

    print(f"seed {options.seed}")
    parts = options.part or ["shm", "tcp", "floor"]
    with tempfile.TemporaryDirectory() as folder:
        track = Track(folder, options.rounds or 5)
        if "shm" in parts:
            peers = {
                "UCX": [on_ucx, *mpi("openmpi")],
                "Open MPI": mpi("openmpi", "OMPI_MCA_pml=ob1"),
                "Intel MPI": mpi("intel", "I_MPI_FABRICS=shm"),
                "MPICH": mpi("mpich"),
            }
            ours = {
                "Sinew": Entrant(bench, list(peers), 0.55),
                "under Open MPI": Entrant(under(mpi("openmpi")), list(peers), 0.65),
            }
            others = {f"under {name}": Entrant(under(peers[name]), [name], target)
                      for name, target in [("MPICH", 0.5), ("Intel MPI", 0.7)]}
            contest(track, chosen(SHARED), peers, ours, others, options.save)
        if "tcp" in parts and chosen(NETWORK):
            own = "LAUNCHER_FLAGS=--mca btl self,tcp --mca btl_tcp_if_include lo"
            peers = {
                "UCX on TCP": [on_ucx, *mpi("openmpi", "UCX_TLS=tcp,self")],
                "Open MPI on TCP": mpi("openmpi", "OMPI_MCA_pml=ob1", own),
            }
            native = ["env", "SINEW_NET_DEVICES=lo", *bench, "--nodes", "2"]
            ours = {
                "Sinew on TCP": Entrant(native, list(peers), 0.7),
                "under Open MPI on TCP": Entrant(under(mpi("openmpi", "SINEW_TLS=tcp")), list(peers), 0.7),
            }
            contest(track, chosen(NETWORK), peers, ours, {}, options.save)
        if "floor" in parts:
            floors(track, bench)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-n", "--ranks", type=int, metavar="N", help="race the collectives of this many ranks")
    parser.add_argument("--nodes", type=int, default=1, metavar="K", help="split those into pretend nodes")
    parser.add_argument("--limit", type=int, default=180, metavar="SECONDS", help="for one run of those")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", help="default: 5, or 3 with -n")
    parser.add_argument("--part", action="append", choices=["shm", "tcp", "floor"], help="default: all")
    parser.add_argument("--only", action="append", choices=SHARED, help="one test; may be repeated")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="for the odd sizes of two ranks")
    parser.add_argument("--sinew", help="a command that is built already")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for each contender's TSV, to plot against")
    parser.add_argument("--pack", type=Path, metavar="FILE.tar.xz", help="write the archive, and race nothing")
    options = parser.parse_args()
    if options.pack and kit.IS_PACKED:
        parser.error("--pack needs the repository; copy the archive that this came from")
    if options.ranks is None:
        if options.nodes != 1 or kit.IS_PACKED:
            parser.error("give the number of ranks, such as -n 8")
        if len(os.sched_getaffinity(0)) < 2 and not options.pack:
            parser.error("the race needs two processors")
    elif options.ranks < 2 or not 1 <= options.nodes <= min(options.ranks, many.MOST_NODES) or options.limit < 1:
        parser.error(f"-n takes 2 or more, --nodes from 1 to that or {many.MOST_NODES}, and --limit 1 or more")
    elif options.part or not set(options.only or []) <= set(COLLECTIVES):
        parser.error(f"-n has no parts, and its tests are {', '.join(COLLECTIVES)}")
    return options


def main() -> None:
    options = parse()
    sinew = kit.find_sinew(options.sinew)
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    if options.pack:
        kit.pack(kit.find(sinew), options.pack)
    elif options.ranks:
        rows = {test: sizes for test, sizes in COLLECTIVES.items() if test in (options.only or COLLECTIVES)}
        layout = many.Layout(kit.find(sinew), options.ranks, options.nodes, options.limit)
        many.race(layout, rows, options.rounds or 3, options.save)
    else:
        pair(options, sinew)


if __name__ == "__main__":
    main()
