//! The checks that rest on plain messages: of collectives that move no data, and the verdicts.

use super::cases::Case;
use sinew::{Collective, Plan, Result, Team};

const VERDICTS: u64 = 1;
const MARKER: u64 = 2;

/// Makes every rank's `wrong` the union of all, and counts it.
pub fn merge(team: &Team, wrong: &mut [u8]) -> Result<usize> {
    if team.rank() == 0 {
        let mut theirs = vec![0u8; wrong.len()];
        for rank in 1..team.size() {
            team.recv(rank, VERDICTS, &mut theirs)?;
            wrong.iter_mut().zip(&theirs).for_each(|(ours, theirs)| *ours |= theirs);
        }
        (1..team.size()).try_for_each(|rank| team.send(rank, VERDICTS, wrong))?;
    } else {
        team.send(0, VERDICTS, wrong)?;
        team.recv(0, VERDICTS, wrong)?;
    }
    Ok(wrong.iter().filter(|&&flag| flag != 0).count())
}

/// One rank enters late, having waited for word from any that has left and should not have.
pub fn check(case: &Case, team: &Team) -> Result<Option<String>> {
    let (root, others) = (case.root, (0..team.size()).filter(|&rank| rank != case.root));
    let after_root = (root + 1 + case.seed * team.size() / 3) % team.size();
    let (plan, late, held): (_, _, Vec<_>) = match case.collective {
        Collective::Fanout => (Plan::fanout(root), root, others.collect()),
        Collective::Fanin => (
            Plan::fanin(root),
            after_root,
            (after_root != root).then_some(root).into_iter().collect(),
        ),
        _ => (
            Plan::barrier(),
            after_root,
            (0..team.size()).filter(|&rank| rank != after_root).collect(),
        ),
    };
    let mut fault = None;
    if team.rank() == late {
        std::thread::sleep(std::time::Duration::from_millis(20));
        for &rank in &held {
            fault = fault.or(team
                .try_probe(rank, MARKER)?
                .map(|_| format!("rank {rank} left before rank {late} entered")));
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
