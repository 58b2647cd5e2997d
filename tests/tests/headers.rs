//! Has a C compiler check every declaration against the installed headers.

use sinew_hw::abi::Fact;
use sinew_tests::{Finished, finish, mpi};
use std::process::Command;

/// Some headers, and what they put in front of a structure's name.
struct Headers(Vec<String>, &'static str);

impl Headers {
    fn assertion(&self, fact: Fact) -> Option<String> {
        let tag = self.1;
        let claim = match fact {
            Fact::Size(name, size) => format!("sizeof({tag} {name}) == {}", size?),
            Fact::Member(_, member, ..) if member.starts_with('_') => return None,
            Fact::Member(name, member, offset, size) => format!(
                "offsetof({tag} {name}, {member}) == {offset} && sizeof((({tag} {name} *)0)->{member}) == {size}"
            ),
            Fact::Value(name, value) => format!("(uint32_t){name} == (uint32_t){value}ULL"),
            Fact::Function(pointer, kind) => {
                format!("__builtin_types_compatible_p(typeof(*({pointer})), {kind})")
            }
        };
        Some(format!("_Static_assert({claim}, \"{claim}\");\n"))
    }

    fn compile(&self, facts: &[Fact]) -> Finished {
        let source = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &source,
            String::from_iter(facts.iter().filter_map(|&fact| self.assertion(fact))),
        )
        .unwrap();
        finish(Command::new("cc").args(&self.0).args(["-fsyntax-only", "-xc"]).arg(source.path()))
    }

    fn check(&self, facts: impl Iterator<Item = Fact>, falsehoods: &[Fact]) {
        let facts = Vec::from_iter(facts);
        self.compile(&facts).expect(0);
        println!("{} facts hold", facts.iter().filter_map(|&fact| self.assertion(fact)).count());
        for &wrong in falsehoods {
            self.compile(&[wrong]).expect(1).says("static assertion failed");
        }
    }
}

#[test]
#[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
fn every_size_offset_constant_and_signature_is_that_of_the_headers() {
    let headers = ["-includeinfiniband/mlx5dv.h", "-includerdma/rdma_cma.h"];
    Headers(headers.map(String::from).into(), "struct").check(
        sinew_hw::abi::facts(),
        &[
            Fact::Size("ibv_wc", Some(40)),
            Fact::Member("ibv_wc", "status", 12, 4),
            Fact::Value("IBV_QPT_RC", 3),
            Fact::Function("&ibv_destroy_qp", "int(struct ibv_cq *)"),
        ],
    );
}

#[test]
#[ignore = "needs a C compiler and micromamba"]
fn every_size_offset_and_constant_of_the_stand_ins_is_that_of_ucx_and_ucc() {
    let include = format!("-I{}/../include", mpi::programs("openmpi").display());
    let headers = [&include, "-includeucp/api/ucp.h", "-includeucc/api/ucc.h"];
    Headers(headers.map(String::from).into(), "").check(
        sinew_cabi::facts(),
        &[
            Fact::Size("ucp_tag_recv_info_t", Some(24)),
            Fact::Member("ucc_coll_args_t", "root", 8, 8),
            Fact::Value("UCS_ERR_BUSY", 15),
        ],
    );
}
