//! Slurm's `srun`, when it offers neither PMI nor PMIx. Rank 0 is taken to be on the first host.
//!
//! Any user can look up what such a step's variables say, so its secret is the user's key.

use crate::environment::{is_slurm_on_one_node, required, variable};
use crate::key::Key;
use crate::rendezvous::Rendezvous;
use sinew_base::Result;
use sinew_base::settings::Settings;
use sinew_base::sys::machine::digest;

pub fn rendezvous(settings: &Settings) -> Result<Rendezvous> {
    let job =
        format!("{}.{}", required::<String>("SLURM_JOB_ID")?, required::<u32>("SLURM_STEP_ID")?);
    let address = if is_slurm_on_one_node() == Some(true) {
        // Another user could take a name that can be foreseen.
        let step = variable("SLURM_SRUN_COMM_PORT").unwrap_or_default();
        format!("@sinew-slurm-{}", Key::find(settings, &job, false)?.name(&step))
    } else {
        // Without reserved ports, one below those that the kernel hands out.
        let reserved = variable("SLURM_STEP_RESV_PORTS")
            .and_then(|ports| ports.split(['-', ',']).next()?.parse().ok());
        let port = reserved.unwrap_or(20_000 + digest(&[job.as_bytes()]) % 10_000);
        format!("{}:{port}", first_host(&required::<String>("SLURM_STEP_NODELIST")?))
    };
    Rendezvous::new(&address, &job, None, settings)
}

/// The first name in a list such as `n[08-11,15],gpu3`, without expanding the rest.
pub fn first_host(mut list: &str) -> String {
    let mut host = String::new();
    while let Some((before, rest)) = list.split_once('[').filter(|parts| !parts.0.contains(',')) {
        let (ranges, after) = rest.split_once(']').unwrap_or((rest, ""));
        host.extend([before].into_iter().chain(ranges.split(['-', ',']).next()));
        list = after;
    }
    host + list.split(',').next().unwrap_or_default()
}

#[test]
fn the_first_host_is_read_from_any_form_of_list() {
    let lists = ["solo", "a,b[1-2]", "n[08-11,15],gpu3", "r[1-2]n[01-02]", "a[3,5]-ib"];
    assert_eq!(lists.map(first_host), ["solo", "a", "n08", "r1n01", "a3-ib"]);
}
