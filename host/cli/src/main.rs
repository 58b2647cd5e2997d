//! The `sinew` command.

mod arguments;
mod bench;
mod check;
mod exec;
mod failure;
mod info;
mod output;
mod ranks;
mod run;
mod sim;

use clap::Parser;

/// Tagged messages and collectives for parallel programs.
#[derive(Parser)]
#[command(
    name = "sinew",
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  sinew run -n 4 ./app        start four ranks of your program
  sinew exec mpirun ./app     run an MPI program on Sinew
  sinew bench latency         measure this machine
  sinew tune                  find its fastest choices, for later jobs
  sinew check -n 7            verify the collectives on seven ranks
  sinew info protocols        see which protocol carries which size
  sinew sim wireup -n 256     run the protocol on a simulated network

Settings come from the environment or a file; `sinew info config` lists them.
Exit codes: 0 success, 1 failure, 2 bad usage."
)]
enum Command {
    Run(run::Launch),
    Exec(exec::Options),
    Bench(bench::Options),
    Tune(bench::tune::Options),
    Check(check::Options),
    Info(info::Options),
    Sim(sim::Options),
    Install(exec::install::Options),
}

fn main() -> std::process::ExitCode {
    let outcome = match Command::parse() {
        Command::Run(launch) => launch.run(),
        Command::Exec(options) => exec::main(&options),
        Command::Install(options) => exec::install::main(&options),
        Command::Bench(options) => bench::main(&options),
        Command::Tune(options) => bench::tune::main(options),
        Command::Check(options) => check::main(&options),
        Command::Info(options) => info::main(options),
        Command::Sim(options) => sim::main(options),
    };
    outcome.err().map_or(0, failure::Failure::report).into()
}
