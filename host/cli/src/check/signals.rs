//! The checks that rest on plain messages: of collectives that move no data, and the verdicts.

use super::cases::Case;
use sinew::{Collective, Plan, Result, Team};

const VERDICTS: u64 = 1;
const MARKER: u64 = 2;

/// Makes every rank's `wrong` the union of all, and counts it. It uses no collective, as those are
/// what is in doubt.
pub fn merge(team: &Team, wrong: &mut [u8]) -> Result<usize> {
    if team.rank() == 0 {
        let mut theirs = vec![0u8; wrong.len()];
        for rank in 1..team.size() {
            team.recv(rank, VERDICTS, &mut theirs)?;
            for (ours, theirs) in wrong.iter_mut().zip(&theirs) {
                *ours |= theirs;
            }
        }
        (1..team.size()).try_for_each(|rank| team.send(rank, VERDICTS, wrong))?;
    } else {
        team.send(0, VERDICTS, wrong)?;
        team.recv(0, VERDICTS, wrong)?;
    }
    Ok(wrong.iter().filter(|&&flag| flag != 0).count())
}

/// One rank enters late. Before it does, it probes for a marker from any rank that has left early.
pub fn check(case: &Case, team: &Team) -> Result<Option<String>> {
    let (root, size) = (case.root, team.size());
    let after_root = (root + 1 + case.seed * size / 3) % size;
    let (plan, late, waiting) = match case.collective {
        Collective::Fanout => (Plan::fanout(root), root, 0..size),
        Collective::Fanin => (Plan::fanin(root), after_root, root..root + 1),
        _ => (Plan::barrier(), after_root, 0..size),
    };
    let held = Vec::from_iter(waiting.filter(|&rank| rank != late));
    let mut fault = None;
    if team.rank() == late {
        std::thread::sleep(std::time::Duration::from_millis(20));
        for &rank in &held {
            if team.try_probe(rank, MARKER)?.is_some() {
                fault.get_or_insert(format!("rank {rank} left before rank {late} entered"));
            }
        }
    }
    case.mode.call(team, &plan, Some(&[]), &mut [], false)?;
    if team.rank() == late {
        held.iter().try_for_each(|&rank| team.recv::<u8>(rank, MARKER, &mut []).map(drop))?;
    } else if held.contains(&team.rank()) {
        team.send::<u8>(late, MARKER, &[])?;
    }
    Ok(fault)
}
