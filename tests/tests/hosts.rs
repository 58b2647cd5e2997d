//! Four hosts made of network namespaces, with decoy interfaces, loss and partitions.

use sinew_tests::{Finished, finish, program};
use std::process::Command;

fn across_hosts(options: &str, settings: &[(&str, &str)], arguments: &str) -> Finished {
    let mut hosts = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/system/hosts"));
    hosts.args(options.split_whitespace()).arg(program()).args(arguments.split(' '));
    finish(hosts.env("SINEW_LOG_LEVEL", "debug").envs(settings.iter().copied()))
}

#[track_caller]
fn assert_every_peer_is_at(finished: &Finished, network: &str) {
    let found: Vec<_> = finished.err.lines().filter(|line| line.contains(" is at ")).collect();
    assert!(found.len() == 12 && found.iter().all(|line| line.contains(network)), "{found:#?}");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn check_passes_on_the_real_interface_among_decoys() {
    for lane in ["tcp", "udp"] {
        for (options, network) in
            [("", "10.9.0."), ("-M 1460", "10.9.0."), ("-6", "fd09::"), ("-l 5", "10.9.0.")]
        {
            // Each loss that ends a burst costs TCP a fifth of a second.
            let arguments =
                if options == "-l 5" && lane == "tcp" { "check -d int32 -o sum" } else { "check" };
            let finished = across_hosts(options, &[("SINEW_TLS", lane)], arguments)
                .expect(0)
                .says("on 4 ranks");
            assert_every_peer_is_at(&finished, network);
        }
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn net_devices_overrides_the_choice() {
    for lane in ["tcp", "udp"] {
        let settings = [("SINEW_TLS", lane), ("UCX_NET_DEVICES", "flannel.1")];
        assert_every_peer_is_at(
            &across_hosts("", &settings, "check -d int8").expect(0),
            "10.244.0.",
        );
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn datagrams_fit_the_narrower_end() {
    let finished = across_hosts("-m 2000", &[("SINEW_TLS", "udp")], "check -d int8").expect(0);
    let found: Vec<_> = finished.err.lines().filter(|line| line.contains(" is at ")).collect();
    let fits = |line: &&str| {
        line.ends_with(if line.contains("rank 3") { "of 1972 bytes" } else { "of 8972 bytes" })
    };
    assert!(found.len() == 12 && found.iter().all(fits), "{found:#?}");
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_partition_is_reported() {
    for lane in ["tcp", "udp"] {
        let finished = across_hosts(
            "-c 2",
            &[("SINEW_TLS", lane), ("SINEW_TIMEOUT", "3s")],
            &format!("bench{}", " alltoall".repeat(50)),
        );
        finished.expect(1).says("sinew: rank 3 (").says(&format!("lane {lane}) stopped answering"));
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn an_interface_that_leads_nowhere_is_named() {
    for lane in ["tcp", "udp"] {
        let settings =
            [("SINEW_TLS", lane), ("SINEW_NET_DEVICES", "eth0,docker0"), ("SINEW_TIMEOUT", "3s")];
        across_hosts("", &settings, "check")
            .expect(1)
            .says("is unreachable: shm: ")
            .says(&format!("{lane}: no answer from port"))
            .says("of 10.66.0.");
    }
}
