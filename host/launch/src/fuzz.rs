//! Feeds each client, and a parent, what nobody with the key has said.

use crate::callers::Callers;
use crate::parent::{Answer, Call};
use crate::pmi::Pmi;
use crate::rendezvous::Rendezvous;
use crate::round::Round;
use crate::socket::{OVERTIME, TimedSocket};
use crate::torch::TorchStore;
use sinew_base::AddressTable;
use sinew_base::logging::Log;
use sinew_base::settings::Settings;
use sinew_core::wire::JoinHeader;
use socket2::{Domain, Socket, Type};
use std::os::fd::AsRawFd;
use std::time::Instant;

/// The first byte picks who is spoken to.
pub fn fuzz(bytes: &[u8]) {
    let Some((&who, said)) = bytes.split_first() else { return };
    let settings = &Settings::resolve(&[("JOB_KEY".into(), "secret".into())], &[]).unwrap();
    let (rendezvous, log) = (Rendezvous::new("@fuzz", "", None, settings).unwrap(), &Log::plain());
    let (key, start, patience) = (&rendezvous.key, Instant::now(), OVERTIME);
    let round = &Round { rank: 1, size: 3, address: &[0; 40], settings, log, start, patience };
    let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
    theirs.send(said).unwrap();
    // A parent does not listen to a caller that has hung up.
    if who % 6 != 0 {
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
    }
    let check = |table: AddressTable| table.peers().for_each(|it| _ = table.is_oversubscribed(it));
    match who % 6 {
        0 => {
            let (descriptor, mut callers) =
                (ours.as_raw_fd() as u32, Callers::new(Vec::new(), key, round).unwrap());
            callers.challenge(ours).unwrap();
            callers.serve(descriptor);
            assert!(callers.claims.is_empty());
        }
        1 => {
            let call = Call { key, round, patience, relays: false };
            let answer = call.join(TimedSocket::new(ours, patience), false);
            assert!(matches!(answer, Err(_) | Ok(Answer::OtherKey)));
        }
        2 => {
            let mut store = TorchStore::new(String::new(), patience);
            store.open(ours).unwrap();
            assert!(!matches!(store.find_root(key), Ok((Some(_), _))));
        }
        3 => {
            let Ok((mut pmi, _)) = Pmi::new(ours, patience).introduce(0) else { return };
            let _ = crate::store::exchange("PMI", &mut pmi, round).map(check);
        }
        4 => _ = (AddressTable::parse(said).map(check), JoinHeader::parse(said)),
        _ => _ = crate::slurm::host(&String::from_utf8_lossy(said), who.into()),
    }
}
