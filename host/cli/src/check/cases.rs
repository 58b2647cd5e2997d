//! One call of one collective, and what it should give.

use super::values::{PERIOD, Value};
use sinew::{Collective, Datatype, Op, Result, Team};
use zerocopy::IntoBytes;

const VERDICTS: u64 = 1;
const MARKER: u64 = 2;

#[derive(Clone, Copy)]
pub struct Case {
    pub collective: Collective,
    pub datatype: Datatype,
    pub op: Op,
    pub count: usize,
    pub root: usize,
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.collective.name())?;
        match self.collective {
            Collective::Barrier => return Ok(()),
            Collective::Allreduce => write!(f, " {}", self.op.name())?,
            Collective::Bcast => write!(f, " from rank {}", self.root)?,
            _ => {}
        }
        write!(f, " of {} {}", self.count, self.datatype.name())
    }
}

/// Whether its buffers hold a block for each rank.
pub fn has_blocks(collective: Collective) -> bool {
    matches!(collective, Collective::Allgather | Collective::Alltoall)
}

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

impl Case {
    /// Returns what was wrong on this rank, if anything was.
    pub fn run(&self, team: &Team, corrupt: bool) -> Result<Option<String>> {
        macro_rules! dispatch {
            ($($variant:ident $type:ty),*) => {
                match self.datatype {
                    _ if self.collective == Collective::Barrier => barrier(team),
                    $(Datatype::$variant => self.typed::<$type>(team, corrupt),)*
                    _ => Ok(Some("this command does not know the type".into())),
                }
            };
        }
        dispatch!(Int8 i8, Int16 i16, Int32 i32, Int64 i64, Int128 i128, Uint8 u8, Uint16 u16, Uint32 u32, Uint64 u64, Uint128 u128, Float32 f32, Float64 f64)
    }

    fn typed<T: Value>(&self, team: &Team, corrupt: bool) -> Result<Option<String>> {
        let (rank, size, count) = (team.rank(), team.size(), self.count);
        let data = |rank, from: usize, count| (from..from + count).map(move |at| T::of(rank, at));
        let expected: Vec<T> = match self.collective {
            Collective::Bcast => data(self.root, 0, count).collect(),
            Collective::Allgather => (0..size).flat_map(|from| data(from, 0, count)).collect(),
            Collective::Alltoall => {
                (0..size).flat_map(|from| data(from, rank * count, count)).collect()
            }
            _ => {
                let reduced = |at| {
                    (1..size).fold(T::operand(self.op, 0, at), |sum, rank| {
                        T::apply(self.op, sum, T::operand(self.op, rank, at))
                    })
                };
                (0..PERIOD.min(count))
                    .map(reduced)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .cycle()
                    .take(count)
                    .collect()
            }
        };
        // Every element starts out wrong, and one more at each end shows a write out of bounds.
        let guard = T::of(size, 0);
        let mut padded: Vec<T> = [guard]
            .into_iter()
            .chain(expected.iter().map(|value| value.spoilt()))
            .chain([guard])
            .collect();
        let output = &mut padded[1..=expected.len()];
        match self.collective {
            Collective::Bcast => {
                if rank == self.root {
                    output.copy_from_slice(&expected);
                }
                team.bcast(self.root, output)?;
            }
            Collective::Allgather => {
                team.allgather(&data(rank, 0, count).collect::<Vec<_>>(), output)?
            }
            Collective::Alltoall => {
                team.alltoall(&data(rank, 0, count * size).collect::<Vec<_>>(), output)?
            }
            _ => team.allreduce(
                &(0..count).map(|at| T::operand(self.op, rank, at)).collect::<Vec<_>>(),
                output,
                self.op,
            )?,
        }
        if let Some(byte) = output.as_mut_bytes().last_mut().filter(|_| corrupt) {
            *byte ^= 1;
        }
        if let Some(at) = output.iter().zip(&expected).position(|(got, wanted)| got != wanted) {
            return Ok(Some(format!("element {at} is {:?}, not {:?}", output[at], expected[at])));
        }
        Ok((padded[0] != guard || padded[expected.len() + 1] != guard)
            .then(|| "it wrote outside the output".into()))
    }
}

/// Each of a few ranks in turn enters late, having waited for any rank to say that it has left.
fn barrier(team: &Team) -> Result<Option<String>> {
    let mut fault = None;
    for late in [0, team.size() / 2, team.size() - 1] {
        if team.rank() == late {
            std::thread::sleep(std::time::Duration::from_millis(20));
            for rank in (0..team.size()).filter(|&rank| rank != late) {
                fault = fault.or(team
                    .try_probe(rank, MARKER)?
                    .map(|_| format!("rank {rank} left before rank {late} entered")));
            }
        }
        team.barrier()?;
        match team.rank() == late {
            true => (0..team.size())
                .filter(|&rank| rank != late)
                .try_for_each(|rank| team.recv::<u8>(rank, MARKER, &mut []).map(drop))?,
            false => team.send::<u8>(late, MARKER, &[])?,
        }
    }
    Ok(fault)
}
