//! The race of many ranks, carried to a machine that has nothing.

use sinew_tests::{finish, program, system};
use std::process::Command;

#[test]
#[ignore = "needs Open MPI, Python and namespaces"]
fn a_packed_race_runs_across_pretend_nodes_with_no_network_and_no_cache() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        "$0" --sinew "$1" --pack race.tar && tar xf race.tar &&
        unshare --net --mount sh -ec '
            mount -t tmpfs none "${XDG_CACHE_HOME:-$HOME/.cache}/sinew-launchers"
            sinew-race/tests/compare/race.py -n 3 --nodes 2 --rounds 1 --only barrier'"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(system("../compare/race.py")).arg(program());
    finish(shell.current_dir(folder.path()))
        .expect(0)
        .says("3 ranks on 2 pretend nodes of 1 to 2")
        .says("barrier by CL_HIER; intra-node over cma, sysv; inter-node over tcp")
        .says("| geometric mean |");
}
