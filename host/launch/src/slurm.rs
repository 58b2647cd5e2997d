//! Slurm's `srun`, when it offers neither PMI nor PMIx. Rank 0 is taken to be on the first host, and each host's
//! leader listens on the same port.
//!
//! Any user can look up what such a step's variables say, so its secret is the user's key.

use crate::environment::{is_slurm_on_one_node, required, variable};
use crate::key::Key;
use crate::rendezvous::{Branch, Rendezvous};
use sinew_base::Result;
use sinew_base::settings::Settings;
use sinew_base::sys::machine::digest;
use sinew_core::config;

pub fn rendezvous(settings: &Settings) -> Result<Rendezvous> {
    let job =
        format!("{}.{}", required::<String>("SLURM_JOB_ID")?, required::<u32>("SLURM_STEP_ID")?);
    if is_slurm_on_one_node() == Some(true) {
        // Another user could take a name that can be foreseen.
        let step = variable("SLURM_SRUN_COMM_PORT").unwrap_or_default();
        let name = format!("@sinew-slurm-{}", Key::find(settings, &job, false)?.name(&step));
        return Rendezvous::new(&name, &job, None, settings);
    }
    // Without reserved ports, one below those that the kernel hands out.
    let reserved = variable("SLURM_STEP_RESV_PORTS")
        .and_then(|ports| ports.split(['-', ',']).next()?.parse().ok());
    let port = reserved.unwrap_or(20_000 + digest(&[job.as_bytes()]) % 10_000);
    let list = required::<String>("SLURM_STEP_NODELIST")?;
    let listener = |node| Some(format!("{}:{port}", host(&list, node)?));
    let mut rendezvous = Rendezvous::new(&listener(0).unwrap_or_default(), &job, None, settings)?;
    let place = required("SLURM_NODEID").ok().zip(required("SLURM_STEP_NUM_NODES").ok());
    let place = place.filter(|_| settings.text(&config::ROOT).is_none());
    rendezvous.branch = place.map(|(node, nodes)| Branch::new(node, nodes, listener));
    Ok(rendezvous)
}

/// One name of a list such as `n[08-11,15],gpu3`, without expanding the rest.
pub fn host(list: &str, place: u32) -> Option<String> {
    let (mut place, mut is_inside) = (u64::from(place), false);
    let ends_name = |letter| {
        is_inside = letter == '[' || is_inside && letter != ']';
        letter == ',' && !is_inside
    };
    for pattern in Vec::from_iter(list.split(ends_name)) {
        // Every second part is between brackets, and the last of those counts fastest.
        let parts = Vec::from_iter(pattern.split(['[', ']']));
        let (mut name, mut rest, mut count) = (String::new(), place, 1u64);
        for (index, &part) in parts.iter().enumerate().rev() {
            if index % 2 == 0 {
                name.insert_str(0, part);
                continue;
            }
            let numbers = ranges(part).try_fold(0u64, |sum, range| sum.checked_add(range?.1))?;
            name.insert_str(0, &number(part, rest % numbers)?);
            (rest, count) = (rest / numbers, count.saturating_mul(numbers));
        }
        let Some(further) = place.checked_sub(count) else { return Some(name) };
        place = further;
    }
    None
}

/// The first number of each range in `08-11,15`, how many it has, and their width.
fn ranges(list: &str) -> impl Iterator<Item = Option<(u64, u64, usize)>> {
    list.split(',').map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (start, end) = (first.parse::<u64>().ok()?, last.parse::<u64>().ok()?);
        Some((start, end.checked_sub(start)?.checked_add(1)?, first.len().min(255)))
    })
}

fn number(list: &str, mut place: u64) -> Option<String> {
    for range in ranges(list) {
        let (start, count, width) = range?;
        let Some(further) = place.checked_sub(count) else {
            return Some(format!("{:0width$}", start + place));
        };
        place = further;
    }
    None
}

#[test]
fn each_host_is_read_from_any_form_of_list() {
    for (list, hosts) in [
        ("solo", "solo"),
        ("a,b[9-10]", "a b9 b10"),
        ("n[08-11,15],gpu3", "n08 n09 n10 n11 n15 gpu3"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("a[3,5]-ib", "a3-ib a5-ib"),
        ("a[5-3]", ""),
    ] {
        assert_eq!(Vec::from_iter((0..).map_while(|place| host(list, place))).join(" "), hosts);
    }
}
