//! Feeds each client, and rank 0, what nobody with the key has said.

use crate::pmi::Pmi;
use crate::rendezvous::Rendezvous;
use crate::root::Root;
use crate::round::Round;
use crate::socket::{OVERTIME, TimedSocket};
use crate::torch::TorchStore;
use sinew_base::AddressTable;
use sinew_base::logging::Log;
use sinew_base::settings::Settings;
use sinew_core::join::Members;
use socket2::{Domain, Socket, Type};
use std::os::fd::AsRawFd;
use std::time::Instant;

/// The first byte picks who is spoken to.
pub fn fuzz(bytes: &[u8]) {
    let Some((&who, said)) = bytes.split_first() else { return };
    let settings = &Settings::resolve(&[("JOB_KEY".into(), "secret".into())], &[]).unwrap();
    let (rendezvous, log) = (Rendezvous::new("@fuzz", "", None, settings).unwrap(), &Log::plain());
    let round = Round { rank: 1, size: 3, address: &[0; 40], settings, log, start: Instant::now() };
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    theirs.send(said).unwrap();
    // Rank 0 does not listen to a caller that has hung up.
    if who % 6 != 0 {
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
    }
    let check = |table: AddressTable| assert_eq!(table.oversubscribed().len(), table.len());
    match who % 6 {
        0 => {
            let (descriptor, mut table) = (ours.as_raw_fd() as u32, [None; 2]);
            let mut root = Root::new(&rendezvous.key, Members::new(&mut table)).unwrap();
            root.challenge(ours).unwrap();
            root.serve(descriptor);
            assert!(!root.members.is_complete());
        }
        1 => {
            let answer = rendezvous.join(TimedSocket::new(ours, OVERTIME), &round);
            assert!(matches!(answer, Err(_) | Ok(None)));
        }
        2 => {
            let found = TorchStore::new(ours, OVERTIME).unwrap().find_root(&rendezvous.key);
            assert!(!matches!(found, Ok((Some(_), _))));
        }
        3 => {
            let Ok((mut pmi, _)) = Pmi::new(ours, OVERTIME).introduce(0) else { return };
            let _ = round.exchange_in("PMI", &mut pmi).map(check);
        }
        4 => _ = AddressTable::parse(said).map(check),
        _ => _ = crate::slurm::first_host(&String::from_utf8_lossy(said)),
    }
}
