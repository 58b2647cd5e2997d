"""Shows `circles.py` failing on made-up workspaces."""

import tempfile
import unittest
from pathlib import Path

from circles import circles

WORKSPACE = {
    "Cargo.toml": "workspace.members = ['one', 'two']",
    "one/Cargo.toml": "package.name = 'one'\ndependencies.two = '1'",
    "two/Cargo.toml": "package.name = 'two'\ndev-dependencies.one = '1'",
    "one/src/lib.rs": "mod high; mod low; mod top; pub use high::{High as Renamed, inner::*};",
    "one/src/top.rs": "use crate::low::Low; pub struct Top;",
    "one/src/high/mod.rs": "pub mod inner; use crate::low::Low; pub struct High;",
    "one/src/high/inner/mod.rs": "pub fn inner_function() {}",
    "one/src/low/mod.rs": "mod leaf; pub struct Low;",
}
LEAF = "one/src/low/leaf.rs"


def found(changes: dict[str, str]) -> list[set[str]]:
    """The nodes of each circle in the workspace with these files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (WORKSPACE | changes).items():
            file = Path(folder, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return [set(circle.splitlines()[0].split(": ")[1].split(" -> ")) for circle in circles(Path(folder))]


class Circles(unittest.TestCase):
    def test_layers_and_dev_dependencies_pass(self) -> None:
        self.assertEqual(found({}), [])

    def test_comments_and_strings_import_nothing(self) -> None:
        text = '// crate::high::High\nconst A: (char, &str, &str) = (\'"\', "crate::high::High", r#""crate::Renamed"#);'
        self.assertEqual(found({LEAF: text}), [])

    def test_files_of_one_folder_may_use_each_other(self) -> None:
        self.assertEqual(found({LEAF: "use super::Low;", "one/src/low/mod.rs": "pub struct Low(leaf::Leaf);"}), [])

    def test_every_way_to_name_another_folder_is_seen(self) -> None:
        for text in [
            "use crate::high::High;",
            "use super::super::high::High;",
            "use crate::{low::{self, Low}, high::{inner, High as Other}};",
            "use crate::high::*;",
            "use crate::Renamed;",
            "fn call() { crate::inner_function() }",
            "fn make<'a>() -> impl Sized + use<> { crate::high::High }",
            "macro_rules! make { () => { $crate::high::High } }",
            "mod nested { use super::super::super::high::High; }",
        ]:
            with self.subTest(text):
                self.assertEqual(found({LEAF: text}), [{"high/", "low/"}])

    def test_a_folder_and_a_file_make_a_circle(self) -> None:
        self.assertEqual(found({LEAF: "use crate::top::Top;"}), [{"low/", "top.rs"}])

    def test_a_circle_is_found_in_a_nested_folder(self) -> None:
        changes = {
            "one/src/high/inner/mod.rs": "use super::other::Other; pub struct Inner;",
            "one/src/high/other/mod.rs": "pub struct Other(crate::Inner);",
        }
        self.assertEqual(found(changes), [{"inner/", "other/"}])

    def test_crates_make_a_circle(self) -> None:
        manifest = "package.name = 'two'\ntarget.'cfg(unix)'.build-dependencies.one = '1'"
        self.assertEqual(found({"two/Cargo.toml": manifest}), [{"one", "two"}])
