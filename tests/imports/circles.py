#!/usr/bin/env python3
"""Finds circles of imports between the crates of a workspace, and between the folders of each crate.

In every folder under a crate's `src`, each subfolder and each file is a node. A circle counts if it passes
through a subfolder: the files of one folder may use each other. A name belongs to the file that defines it,
whichever re-export it is reached through.
"""

import argparse
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

Name = tuple[str, ...]
# For each node, the nodes that it imports, each with a place that does so.
Graph = dict[str, dict[str, str]]

TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \b[bc]?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'
    | (?P<code>\w+ | :: | \S)""",
    re.VERBOSE | re.DOTALL,
)
ITEMS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}


@dataclass
class Module:
    file: Path
    items: set[str] = field(default_factory=set)
    imports: dict[str, Name] = field(default_factory=dict)
    globs: list[Name] = field(default_factory=list)
    # Every path that it names, and whether it only re-exports that.
    paths: list[tuple[Name, bool]] = field(default_factory=list)


def use_tree(tokens: Iterator[str], prefix: Name) -> Iterator[tuple[Name, str]]:
    """The paths of a `use` or of a group in one, each with the name that it binds."""
    path, alias = prefix, ""
    for token in tokens:
        if token == "{":
            yield from use_tree(tokens, path)
            path = prefix
        elif token == "as":
            alias = next(tokens)
        elif token in ",};":
            if path != prefix:
                path = path[:-1] if path[-1] == "self" else path
                yield path, alias or path[-1]
            if token != ",":
                return
            path, alias = prefix, ""
        elif token not in ("::", "$"):
            path += (token,)


class Crate:
    def __init__(self, source: Path) -> None:
        self.source = source
        self.modules: dict[Name, Module] = {}
        for file in sorted(source.rglob("*.rs")):
            name = file.relative_to(source).with_suffix("").parts
            is_front = name[-1] == "mod" or name in (("lib",), ("main",))
            # A program beside a library is a crate of its own.
            if name != ("main",) or () not in self.modules:
                text = file.read_text().replace("use<", "<")
                tokens = (match["code"] for match in TOKEN.finditer(text) if match["code"])
                self.read(tokens, name[:-1] if is_front else name, file)

    def read(self, tokens: Iterator[str], name: Name, file: Path) -> None:
        """Reads a module up to its closing brace."""
        module = self.modules[name] = Module(file)
        path: Name = ()
        depth, is_public, before, last = 0, False, "", ""
        for token in tokens:
            if path and token != "::" and last != "::":
                module.paths.append((path, False))
                path = ()
            if token == "use":
                for used, bound in use_tree(tokens, ()):
                    if bound == "*":
                        used = used[:-1]
                        module.globs.append(used)
                    else:
                        module.imports[bound] = used
                    module.paths.append((used, is_public))
                token = ";"
            elif token == "{" and before == "mod":
                self.read(tokens, name + (last,), file)
            elif token in "{}":
                depth += 1 if token == "{" else -1
                if depth < 0:
                    return
            elif last in ITEMS and token not in ITEMS and depth == 0:
                module.items.add(token)
            elif token.isidentifier() and last not in (".", "mod") and (path or last != "::"):
                path += (token,)
            is_public = token == "pub" or is_public and token not in ";{}"
            before, last = last, token

    def resolve(self, at: Name, path: Name, seen: tuple[tuple[Name, Name], ...] = ()) -> Name | None:
        """The full name of what `path` means in the module `at`, or None if it is not of this crate."""
        if not path or at not in self.modules:
            return at
        if (at, path) in seen:
            return None
        module, first, rest, seen = self.modules[at], path[0], path[1:], (*seen, (at, path))
        start = {"crate": (), "super": at[:-1], "self": at}.get(first)
        if start is not None:
            return self.resolve(start, rest, seen)
        if (*at, first) in self.modules:
            return self.resolve((*at, first), rest, seen)
        if first in module.imports:
            found = self.resolve(at, module.imports[first], seen)
            return None if found is None else self.resolve(found, rest, seen)
        if first in module.items:
            return (*at, first)
        for glob in module.globs:
            source = self.resolve(at, glob, seen)
            if source in self.modules and (found := self.resolve(source, path, seen)):
                return found
        return None

    def graphs(self) -> dict[Path, Graph]:
        """For each folder, the imports among its files and subfolders. A subfolder's name ends in a slash."""
        graphs: dict[Path, Graph] = defaultdict(lambda: defaultdict(dict))
        for name, module in self.modules.items():
            for path, is_reexport in dict.fromkeys(module.paths):
                found = self.resolve(name, path)
                # A bare word that names a module is a variable, or the start of paths that are counted.
                if found is None or found in self.modules and len(path) == 1:
                    continue
                if is_reexport and found[: len(name)] == name:
                    continue
                owner = self.modules.get(found) or self.modules[found[:-1]]
                folder = self.source
                for ends in zip(*(file.relative_to(self.source).parts for file in (module.file, owner.file))):
                    if ends[0] != ends[1]:
                        user, used = (end if end.endswith(".rs") else end + "/" for end in ends)
                        graphs[folder][user].setdefault(used, f"{module.file} names {'::'.join(path)}")
                        break
                    folder /= ends[0]
        return graphs


def shortest_circle(graph: Graph, start: str) -> list[str]:
    """The nodes of a shortest way from `start` back to it, with both ends; or none."""
    ways, seen = [[start]], set()
    for way in ways:
        for node in sorted(graph.get(way[-1], {})):
            if node == start:
                return [*way, start]
            if node not in seen:
                seen.add(node)
                ways.append([*way, node])
    return []


def describe(place: str, graph: Graph, starts: list[str]) -> Iterator[str]:
    found = {frozenset(circle): circle for start in sorted(starts) if (circle := shortest_circle(graph, start))}
    for circle in found.values():
        steps = "".join(f"\n    {graph[user][used]}" for user, used in zip(circle, circle[1:]))
        yield f"{place}: {' -> '.join(circle)}{steps}"


def circles(root: Path) -> Iterator[str]:
    """A description of a shortest circle through each crate and folder that is on one."""
    crates: Graph = {}
    for member in tomllib.loads((root / "Cargo.toml").read_text())["workspace"]["members"]:
        file = root / member / "Cargo.toml"
        manifest = tomllib.loads(file.read_text())
        tables = [manifest, *manifest.get("target", {}).values()]
        names = [name for table in tables for kind in ("", "build-") for name in table.get(f"{kind}dependencies", {})]
        crates[manifest["package"]["name"]] = {name: f"{file} names {name}" for name in names}
        for folder, graph in Crate(root / member / "src").graphs().items():
            yield from describe(str(folder), graph, [node for node in graph if node.endswith("/")])
    yield from describe("crates", crates, list(crates))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(), help="the workspace (default: this folder)")
    found = list(circles(parser.parse_args().root))
    print("\n".join(found) or "no circle of imports")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
