"""The programs of a race of many ranks: where they are, and how they are packed for a machine with no network."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from common import M, TESTS, output

ROOT = TESTS.parent
IS_PACKED = (ROOT / "openmpi").is_dir() and not (ROOT / "Cargo.toml").exists()
# Of Open MPI's folder. The libraries that these need are added.
WANTED = ["bin/mpirun", "bin/prte", "bin/prted", "bin/prterun", "etc/*mca-params.conf", "etc/prte*", "etc/ucx/*",
          "lib/pmix/*", "lib/ucc/*", "lib/ucx/libuct_cma.*", "share/openmpi/*.txt", "share/pmix/*.txt",
          "share/prte/*.txt"]
FOR_GPUS = re.compile("cuda|nccl")
# The other machine has its own, which must be as new.
C_LIBRARY = re.compile(r"lib(c|m|dl|rt|util|pthread|resolv)\.so")


@dataclass
class Kit:
    sinew: str
    yardstick: str
    openmpi: Path
    # Variables that let these run where they are.
    settings: list[str]


def find_sinew(given: str | None) -> str:
    if given:
        return os.path.abspath(shutil.which(given) or sys.exit(f"--sinew {given} is not a program"))
    if IS_PACKED:
        return f"{ROOT}/bin/sinew"
    subprocess.run(["cargo", "build", "--quiet", "--release"], cwd=ROOT, check=True)
    return f"{ROOT / os.environ.get('CARGO_TARGET_DIR', 'target')}/release/sinew"


def find(sinew: str) -> Kit:
    """Outside an archive, it installs Open MPI and builds the yardstick."""
    if IS_PACKED:
        openmpi = ROOT / "openmpi"
        moved = [f"{name}_PREFIX={openmpi}" for name in ("OPAL", "PRTE", "PMIX")]
        paths = [f"LD_LIBRARY_PATH={openmpi}/lib:{ROOT}/lib", f"PATH={os.environ['PATH']}:/usr/sbin:/sbin:{ROOT}/bin"]
        return Kit(sinew, f"{ROOT}/bin/yardstick", openmpi, moved + paths)
    programs = output([f"{TESTS}/system/launcher", "openmpi"]).splitlines()[0]
    yardstick = output([f"{TESTS}/mpi/run", "openmpi", "0", f"{TESTS}/mpi/yardstick.c", "--path"]).splitlines()[0]
    return Kit(sinew, yardstick, Path(programs).parent, [])


def libraries(file: Path) -> list[Path]:
    listed = subprocess.run(["ldd", file], capture_output=True, text=True).stdout
    found = (Path(os.path.normpath(path)) for path in re.findall(r"=> (/.*) \(0x", listed))
    return [path for path in found if not C_LIBRARY.match(path.name)]


def contents(kit: Kit) -> dict[str, Path]:
    """Each file's name in the archive, and where it is now."""
    peers = {file for pattern in WANTED for file in kit.openmpi.glob(pattern) if not FOR_GPUS.search(file.name)}
    files = {"bin/sinew": Path(kit.sinew), "bin/yardstick": Path(kit.yardstick)}
    # A debug build does not hold the stand-ins.
    if (stand_ins := "deps/libsinew_ucc.so") in output([kit.sinew, "info", "mpi"]):
        files[f"bin/{stand_ins}"] = Path(kit.sinew).resolve().parent / stand_ins
    # Few machines lack the other commands that `nodes` runs.
    if ip := shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
        files["bin/ip"] = Path(ip)
    for library in {library for file in [*peers, *files.values()] for library in libraries(file)}:
        if library.is_relative_to(kit.openmpi):
            peers.add(library)
        else:
            files[f"lib/{library.name}"] = library
    scripts = [*(TESTS / "compare").glob("*.py"), TESTS / "compare/nodes", TESTS / "mpi/on-ucx"]
    files |= {f"{file.relative_to(ROOT)}": file for file in scripts}
    return files | {f"openmpi/{file.relative_to(kit.openmpi)}": file for file in peers}


def pack(kit: Kit, archive: Path) -> None:
    if not archive.name.endswith((".tar", ".tar.xz")):
        sys.exit(f"--pack {archive}: the name must end in .tar.xz or .tar")
    first: dict[Path, str] = {}
    with tarfile.open(archive, "w:xz" if archive.suffix == ".xz" else "w") as tar:
        for name, file in sorted(contents(kit).items()):
            entry = tarfile.TarInfo(f"sinew-race/{name}")
            entry.mode, entry.mtime = 0o755, int(file.stat().st_mtime)
            # A file of several names is kept once.
            if first.setdefault(file.resolve(), name) != name:
                entry.type = tarfile.SYMTYPE
                entry.linkname = os.path.relpath(first[file.resolve()], os.path.dirname(name))
            else:
                entry.size = file.stat().st_size
            with file.open("rb") as data:
                tar.addfile(entry, data)
    print(f"{archive} has {archive.stat().st_size / M:.1f} MiB. Unpacked, it has sinew-race/tests/compare/race.py")
