//! `sinew exec` and `sinew install`, without an MPI.

use sinew_tests::{finish, sinew};
use std::fs;
use std::process::Command;

#[test]
fn exec_passes_on_the_exit_code_and_says_that_nothing_used_sinew() {
    finish(sinew("exec sh -c").arg("exit 7"))
        .expect(7)
        .says("nothing used Sinew: no process opened libucp");
    finish(sinew("exec sh -c").arg("kill -9 $$")).expect(137);
    finish(&mut sinew("exec true --mca pml ob1"))
        .expect(0)
        .says("`--mca pml ob1` chooses another layer");
    finish(sinew("exec true").env("OMPI_MCA_pml", "^ucx"))
        .expect(0)
        .says("`OMPI_MCA_pml=^ucx` chooses");
    finish(&mut sinew("exec ./no-such-program")).expect(2).says("cannot start ./no-such-program");
    finish(sinew("exec true").env("UCX_TLS", "pigeon")).expect(2).says("UCX_TLS");
}

#[test]
fn exec_passes_signals_on() {
    let script = "trap 'exit 5' TERM; kill $PPID; for i in $(seq 200); do sleep 0.05; done";
    finish(sinew("exec sh -c").arg(script)).expect(5);
}

#[test]
fn exec_leaves_the_users_settings_alone() {
    let home = tempfile::tempdir().unwrap();
    fs::create_dir(home.path().join(".openmpi")).unwrap();
    fs::write(home.path().join(".openmpi/mca-params.conf"), "# pml = cm\nosc = rdma\r\n").unwrap();
    let mut env = sinew("exec env");
    env.env("HOME", home.path())
        .env_remove("XDG_CACHE_HOME")
        .env("MPIR_CVAR_NOLOCAL", "0")
        .env("LD_PRELOAD", "libm.so.6");
    let done = finish(&mut env)
        .expect(0)
        .says("MPIR_CVAR_NOLOCAL=0\n")
        .says("LD_PRELOAD=libm.so.6:/")
        .says("OMPI_MCA_pml_ucx_priority=100\n");
    assert!(!done.out.contains("OMPI_MCA_osc="), "{}", done.out);
    assert_eq!(
        fs::read_dir(home.path().join(".cache/sinew"))
            .unwrap()
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("job-"))
            .count(),
        0
    );
    finish(sinew("info mpi").env("OMPI_MCA_pml", "ob1"))
        .expect(0)
        .says("you set it")
        .says("stands in for libucc.so.1");
}

#[test]
fn exec_works_without_a_home() {
    let spare = tempfile::tempdir().unwrap();
    let done = finish(
        sinew("exec env")
            .env("HOME", "/proc/nowhere")
            .env_remove("XDG_CACHE_HOME")
            .env("TMPDIR", spare.path()),
    );
    done.expect(0).says(&format!("SINEW_EXEC_REPORT={}", spare.path().display()));
}

#[test]
fn install_fills_a_prefix_and_spares_a_real_ucx() {
    let prefix = tempfile::tempdir().unwrap();
    let (install, lib) =
        (|| finish(sinew("install --prefix").arg(prefix.path())), prefix.path().join("lib"));
    install().expect(0);
    install().expect(0);
    for (name, soname, package) in [("ucp", "libucp.so.0", "ucx"), ("ucc", "libucc.so.1", "ucc")] {
        assert!(lib.join(format!("lib{name}.so")).exists());
        let library = fs::read(lib.join(soname)).unwrap();
        assert!(
            library.starts_with(b"\x7fELF")
                && library.windows(soname.len()).any(|text| text == soname.as_bytes())
        );
        assert!(
            fs::read_to_string(lib.join(format!("pkgconfig/{package}.pc")))
                .unwrap()
                .contains(&format!("-l{name}\n"))
        );
    }
    fs::write(lib.join("libucc.so.1"), "another's").unwrap();
    install().expect(2).says("is not Sinew's");
    assert_eq!(fs::read(lib.join("libucc.so.1")).unwrap(), b"another's");
}

#[test]
fn mpichversion_is_not_run_if_the_user_has_chosen() {
    let folder = tempfile::tempdir().unwrap();
    let [launcher, version] = ["mpiexec", "mpichversion"].map(|name| folder.path().join(name));
    std::os::unix::fs::symlink("/usr/bin/env", &launcher).unwrap();
    // A shell writes it: a file that this process had open might be busy in another test's child.
    let script = "#!/bin/sh\necho MPICH Device: ch4:ofi,ucx | tee $0.ran";
    let write = r#"echo "$1" >"$0" && chmod +x "$0""#;
    finish(Command::new("sh").args(["-c", write]).arg(&version).arg(script)).expect(0);
    finish(sinew("exec").arg(&launcher).env("MPIR_CVAR_CH4_NETMOD", "ofi")).says("NETMOD=ofi\n");
    assert!(!version.with_extension("ran").exists());
    finish(sinew("exec").arg(&launcher)).says("MPIR_CVAR_CH4_NETMOD=ucx\n");
}

#[test]
#[ignore = "needs a C compiler and pkg-config"]
fn both_names_lead_to_one_library_however_they_are_loaded() {
    let folder = tempfile::tempdir().unwrap();
    let mut script = Command::new(sinew_tests::system("loading"));
    finish(script.arg(sinew_tests::program()).current_dir(folder.path())).expect(0);
}
