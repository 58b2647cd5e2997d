//! Has a C compiler check every declaration against the installed headers.

use sinew_hw::abi::{Fact, facts};
use std::io::Write;
use std::process::{Command, Output, Stdio};

fn assertion(fact: Fact) -> Option<String> {
    let claim = match fact {
        Fact::Size(name, size) => format!("sizeof(struct {name}) == {}", size?),
        Fact::Member(_, member, ..) if member.starts_with('_') => return None,
        Fact::Member(name, member, offset, size) => format!(
            "offsetof(struct {name}, {member}) == {offset} && sizeof(((struct {name} *)0)->{member}) == {size}"
        ),
        Fact::Value(name, value) => format!("(uint32_t){name} == {value}"),
        Fact::Function(pointer, kind) => {
            format!("__builtin_types_compatible_p(typeof(*({pointer})), {kind})")
        }
    };
    Some(format!("_Static_assert({claim}, \"{claim}\");\n"))
}

fn compile(facts: impl Iterator<Item = Fact>) -> Output {
    let mut compiler = Command::new("cc")
        .args([
            "-fsyntax-only",
            "-include",
            "infiniband/mlx5dv.h",
            "-include",
            "rdma/rdma_cma.h",
            "-xc",
            "-",
        ])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let source = String::from_iter(facts.filter_map(assertion));
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    compiler.wait_with_output().unwrap()
}

#[test]
#[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
fn every_size_offset_constant_and_signature_is_that_of_the_headers() {
    let checked = compile(facts());
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
    println!("{} facts hold", facts().filter_map(assertion).count());
    for wrong in [
        Fact::Size("ibv_wc", Some(40)),
        Fact::Member("ibv_wc", "status", 12, 4),
        Fact::Value("IBV_QPT_RC", 3),
        Fact::Function("&ibv_destroy_qp", "int(struct ibv_cq *)"),
    ] {
        assert!(!compile([wrong].into_iter()).status.success(), "{wrong:?}");
    }
}
