//! Passes a token around all ranks, each adding its own number: `sinew run -n 4 ./ring`.

use std::process::ExitCode;

fn main() -> ExitCode {
    pass_token()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn pass_token() -> sinew::Result<()> {
    let job = sinew::Job::join()?;
    let world = job.world();
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);

    let mut token = [0usize];
    if rank == 0 {
        world.send(next, 0, &token)?;
        world.recv(previous, 0, &mut token)?;
        println!("the token went around {size} ranks, and their numbers add up to {}", token[0]);
    } else {
        world.recv(previous, 0, &mut token)?;
        world.send(next, 0, &[token[0] + rank])?;
    }
    Ok(())
}
