"""Races the collectives of many ranks against UCX with UCC.

Open MPI's launcher starts every contender, on the same nodes and bound to the same processors.
"""

import re
import statistics
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from common import M, TESTS, Command, Times, heading, label, line, output, save, timed, verdict
from kit import Kit

Rows = dict[str, list[int]]

# One subnet's worth.
MOST_NODES = 250
# The target for the geometric mean of these tests' shares, across nodes.
TARGETED, TARGET = ["barrier", "bcast", "allreduce"], 0.6
# A size is left out if one timed step would move more than this for each processor.
MOST_BYTES = {"bcast": 256 * M, "allgather": 32 * M, "alltoall": 32 * M}


class Layout:
    """Ranks fill the nodes in blocks, and get the processors that `sinew run` would give them."""

    def __init__(self, kit: Kit, ranks: int, nodes: int, limit: int) -> None:
        self.kit, self.ranks, self.nodes, self.limit = kit, ranks, nodes, limit
        script = 'echo "rank $SINEW_RANK $(LC_ALL=C taskset -cp $$)"'
        printed = output([kit.sinew, "run", "-n", f"{ranks}", "sh", "-c", script])
        said = dict(re.findall(r"rank (\d+) .*: (\S+)", printed))
        self.bindings: list[str] = [said[f"{rank}"] for rank in range(ranks)]
        self.on_node = Counter(rank * nodes // ranks for rank in range(ranks))
        self.on_processor = Counter(cpu for binding in self.bindings for cpu in processors(binding))

    def describe(self) -> str:
        on_core = Counter(core for binding in self.bindings for core in set(map(core_of, processors(binding))))
        where = f"{self.nodes} pretend nodes of {span(self.on_node)}" if self.nodes > 1 else "one node"
        return (f"{self.ranks} ranks on {where}, using {len(on_core)} cores ({len(self.on_processor)} processors). "
                f"Ranks on each core: {span(on_core)}.")

    def launch(self, wrapper: Command, settings: list[str], program: Command) -> Command:
        # Open MPI chooses to yield by itself only when it knows that ranks share processors.
        yields = int(max(self.on_processor.values()) > 1)
        command = ["timeout", "--foreground", "--verbose", "--kill-after=5", f"{self.limit}",
                   "env", *self.kit.settings, f"OMPI_MCA_mpi_yield_when_idle={yields}", *settings]
        hosts = ["--host", f"localhost:{self.ranks}"]
        if self.nodes > 1:
            agent = f"{TESTS}/compare/nodes"
            command += [agent, f"{self.nodes}"]
            hosts = ["--host", ",".join(f"node{node}:{count}" for node, count in self.on_node.items()),
                     "--prtemca", "plm_ssh_agent", agent, "--prtemca", "plm_ssh_no_tree_spawn", "1"]
        bind = 'all=($0); exec taskset -c "${all[OMPI_COMM_WORLD_RANK]}" "$@"'
        mpirun = [f"{self.kit.openmpi}/bin/mpirun", "--allow-run-as-root", *hosts,
                  "-n", f"{self.ranks}", "--map-by", "slot", "--bind-to", "none"]
        return [*command, *wrapper, *mpirun, "bash", "-c", bind, " ".join(self.bindings), *program]


def processors(binding: str) -> list[int]:
    ends = [part.split("-") for part in binding.split(",")]
    return [cpu for part in ends for cpu in range(int(part[0]), int(part[-1]) + 1)]


def core_of(cpu: int) -> int:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return processors(siblings.read_text())[0] if siblings.exists() else cpu


def span(counts: Counter[int]) -> str:
    return " to ".join(map(str, sorted({min(counts.values()), max(counts.values())})))


@dataclass
class Contender:
    program: Command
    wrapper: Command
    settings: list[str] = field(default_factory=list)
    # The tests in which it differs from the others, if not all.
    only: list[str] | None = None

    def tests(self, rows: Rows) -> Rows:
        return {test: sizes for test, sizes in rows.items() if test in (self.only or rows)}

    def commands(self, layout: Layout, rows: Rows, *settings: str) -> list[Command]:
        """Starting takes long, so tests of equal sizes share a run. A barrier joins any."""
        runs: dict[tuple[int, ...], list[str]] = defaultdict(list)
        own = self.tests(rows)
        for test, sizes in own.items():
            runs[tuple(max(own.values(), key=sum) if test == "barrier" else sizes)].append(test)
        programs = ([*self.program, *tests, "--sizes", ",".join(map(str, sizes))] for sizes, tests in runs.items())
        return [layout.launch(self.wrapper, [*self.settings, *settings], program) for program in programs]


def peers_for(layout: Layout) -> dict[str, Contender]:
    """UCC's flat layer, and each form of its hierarchical one that the layout allows."""
    def ucc(tuning: str = "", only: list[str] | None = None) -> Contender:
        settings = ["UCX_TLS=sm,tcp,self", "OWN_BOOT_ID=1"] if layout.nodes > 1 else []
        settings += ["UCC_CLS=basic,hier", f"UCC_CL_HIER_TUNE={tuning}"] if tuning else []
        return Contender([layout.kit.yardstick], [f"{TESTS}/mpi/on-ucx"], settings, only)

    peers = {"UCC": ucc()}
    if 1 < layout.nodes < layout.ranks:
        # By itself that layer leaves long messages to the flat one.
        tuning = "allreduce:0-inf:@rab:inf#bcast:0-inf:@2step:inf#alltoall:0-inf:@node_split:inf"
        peers["UCC hier"] = ucc(tuning, [*TARGETED, "alltoall"])
        if layout.ranks % layout.nodes == 0:
            peers["UCC split rail"] = ucc("allreduce:0-inf:@split_rail:inf", ["allreduce"])
    return peers


def traced(layout: Layout, contender: Contender, rows: Rows, pattern: str, *settings: str) -> tuple[str, str]:
    """The log of a short run, and what it says ran each test. The race ends if a test is not in it."""
    short = {test: sizes[1:2] or sizes for test, sizes in contender.tests(rows).items()}
    log = "".join(map(output, contender.commands(layout, short, *settings)))
    ways = []
    for test, (size,) in short.items():
        matches = re.finditer(pattern.format(test=test, size=f"{size}|{size * layout.ranks}"), log, re.IGNORECASE)
        found = sorted({"".join(match.groups()) for match in matches})
        if not found:
            sys.exit(f"{log[-2000:]}\n{test} did not run where it should: it is not in the log of {' '.join(settings)}")
        ways.append(f"{test}{f' {label(size)}' * bool(size)} by {' or '.join(found)}")
    return log, "; ".join(ways)


def check_peer(layout: Layout, peer: Contender, rows: Rows) -> str:
    """Open MPI passes UCC by without a word if that cannot start, and UCX takes any transport that reaches."""
    # The yardstick's own allreduce is a maximum. The hierarchical alltoall is logged as an alltoallv.
    pattern = r"coll_init: {test}v?\b(?! max).*(CL_\w+)"
    log, ways = traced(layout, peer, rows, pattern, "UCC_COLL_TRACE=info", "UCX_LOG_LEVEL=info")
    if peer.only and "CL_HIER" not in ways:
        sys.exit(f"UCC's hierarchical layer did not start: {ways}")
    for where, is_there, allowed in [("intra", layout.ranks > layout.nodes, {"sysv", "posix", "cma", "xpmem", "knem"}),
                                     ("inter", layout.nodes > 1, {"tcp"})]:
        lanes = " ".join(re.findall(rf"UCC_UCP_CONTEXT {where}-node cfg#\d+ tag\((.*?)\)", log))
        used = set(re.findall(r"(\w+)/", lanes))
        if bool(used) != is_there or not used <= allowed:
            sys.exit(f"UCX does not see the layout: its {where}-node transports are {sorted(used)}")
        ways += f"; {where}-node over {', '.join(sorted(used))}" * is_there
    return ways


def check_ours(layout: Layout, ours: Contender, rows: Rows) -> str:
    # The provider and the algorithm, and then the provider of each level.
    pattern = r"\] {test}(?: of (?:{size}) bytes)? on \d+ ranks: (.*?) \(.*?((?:, \w+: (?:shm|p2p \w+))*)\)"
    log, ways = traced(layout, ours, rows, pattern, "SINEW_COLL_TRACE=y", "SINEW_STATS=y")
    lanes = set(re.findall(r"(?m)^(\w+) +all +[1-9]", log)) - {"self"}
    if (layout.nodes > 1) != ("tcp" in lanes):
        sys.exit(f"Sinew does not see the layout: its lanes are {sorted(lanes)}")
    return ways + f"; messages over {', '.join(sorted(lanes))}" * bool(lanes)


def table(layout: Layout, rows: Rows, peers: dict[str, Times], ours: dict[str, Times]) -> None:
    """A share is of the row's best peer, and is bold if it misses its target."""
    heading("test", "size", *peers, *(cell for name in ours for cell in (name, "share")))
    shares: dict[str, Times] = {name: {} for name in ours}
    for row in ((test, size) for test, sizes in rows.items() for size in sizes):
        cells: list[object] = [times.get(row, "") for times in peers.values()]
        for name, times in ours.items():
            shares[name][row] = times[row] / min(peer[row] for peer in peers.values() if row in peer)
            cells += [times[row], verdict(shares[name][row], 1.05)]
        line(row[0], label(row[1]), *cells)
    means = {"geometric mean": (list(rows), float("inf"))}
    if layout.nodes > 1 and set(TARGETED) <= set(rows):
        means["of barrier, bcast and allreduce"] = TARGETED, TARGET
    for title, (tests, target) in means.items():
        each = (statistics.geometric_mean(own[row] for row in own if row[0] in tests) for own in shares.values())
        line(title, "", *("" for _ in peers), *(cell for mean in each for cell in ("", verdict(mean, target))))


def race(layout: Layout, rows: Rows, rounds: int, saved: Path | None) -> None:
    print(layout.describe(), flush=True)
    load = layout.ranks ** 2 / len(layout.on_processor)
    rows = {test: [size for size in sizes if test not in MOST_BYTES or size * load <= MOST_BYTES[test]] or sizes[:1]
            for test, sizes in rows.items()}
    peers = {name: peer for name, peer in peers_for(layout).items() if peer.tests(rows)}
    ours = {
        "Sinew": Contender([layout.kit.sinew, "bench", "--format", "tsv"], []),
        "under Open MPI": Contender([layout.kit.yardstick], [layout.kit.sinew, "exec"]),
    }
    for name, contender in (peers | ours).items():
        print(f"- {name}: {(check_peer if name in peers else check_ours)(layout, contender, rows)}", flush=True)
    runs: dict[str, dict[tuple[str, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for name, contender in (peers | ours).items():
            for command in contender.commands(layout, rows):
                for row, time in timed(command).items():
                    runs[name][row].append(time)
    medians = {name: {row: statistics.median(times) for row, times in own.items()} for name, own in runs.items()}
    table(layout, rows, {name: medians[name] for name in peers}, {name: medians[name] for name in ours})
    if saved:
        save(saved, medians)
