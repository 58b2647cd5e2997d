//! Every way that a call can fail.

use sinew_core::access::Denial;
use sinew_core::engine::Fault;
use sinew_core::wire::Refusal;
use std::io::{self, ErrorKind};

/// The result of a Sinew call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, with which value, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that it does not take, or does not exist.
    #[error("{name}={value:?} is not valid: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The variable, as it was set.
        name: String,
        /// Its value.
        value: String,
        /// What is allowed.
        problem: String,
    },

    /// The file of settings, or the profile, is damaged.
    #[error("{}, line {line}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// Where it is.
        path: std::path::PathBuf,
        /// The first line that is wrong, from 1.
        line: usize,
        /// What is wrong with it.
        problem: String,
    },

    /// A rank that the team does not have.
    #[error("rank {rank} is out of range: the team has ranks 0 to {}", size - 1)]
    #[non_exhaustive]
    Rank {
        /// The rank that was given.
        rank: usize,
        /// The team's size.
        size: usize,
    },

    /// A call's arguments do not fit together. Nothing was sent.
    #[error("{0}")]
    Argument(String),

    /// A message was longer than the buffer, which holds its start. Later messages are unharmed.
    #[error(
        "the message from {sender} {from} with tag {tag} has {length} bytes, but the buffer holds {capacity}: use a larger buffer, or probe for the length first"
    )]
    #[non_exhaustive]
    Truncated {
        /// `"rank"`, or `"endpoint"` for a client or a server.
        sender: &'static str,
        /// The rank that sent it, or its endpoint's id.
        from: usize,
        /// Its tag.
        tag: u64,
        /// Its real length in bytes.
        length: usize,
        /// The buffer's length in bytes.
        capacity: usize,
    },

    /// The operation was cancelled before it was matched.
    #[error("the operation was cancelled")]
    Cancelled,

    /// A rank that the operation depends on is gone. Other ranks can still be talked to.
    #[error("rank {rank} ({host}, lane {lane}) {fault}: {detail}")]
    #[non_exhaustive]
    PeerLost {
        /// Its rank in the world.
        rank: usize,
        /// The host that it ran on.
        host: String,
        /// The lane that led to it.
        lane: &'static str,
        /// What happened.
        fault: Fault,
        /// What is known about it.
        detail: String,
    },

    /// The connection of an endpoint has ended. Other endpoints are unharmed.
    #[error("endpoint {endpoint} ({host}, lane {lane}) {story}")]
    #[non_exhaustive]
    Disconnected {
        /// Its endpoint's `id`.
        endpoint: usize,
        /// The host at its other end.
        host: String,
        /// The lane that led there.
        lane: &'static str,
        /// What happened: [`Fault::Left`] if the other side closed it gracefully.
        fault: Fault,
        /// The same in words.
        story: String,
    },

    /// A listener would not connect.
    #[error("{address} rejected the connection: {reason}")]
    #[non_exhaustive]
    Rejected {
        /// The listener.
        address: std::net::SocketAddr,
        /// What it said.
        reason: String,
    },

    /// A connection could not be made.
    #[error("cannot connect: {0}")]
    Connect(String),

    /// A one-sided access was refused, and changed nothing.
    #[error("the access was refused: {0}")]
    Denied(Denial),

    /// The long payload of an active message was not received, or not all of it. Its header did arrive.
    #[error("{receiver} {to} refused the payload of an active message: {why}")]
    #[non_exhaustive]
    Refused {
        /// `"rank"`, or `"endpoint"` for a client or a server.
        receiver: &'static str,
        /// The rank that it was sent to, or its endpoint's id.
        to: usize,
        /// Why.
        why: Refusal,
    },

    /// The ranks of a team did not all make the same collective call, or have different settings for them.
    #[error("{0}")]
    Mismatch(String),

    /// The settings leave no way of doing a collective. Nothing was sent.
    #[error("{0}")]
    Unsupported(String),

    /// One side gave the operation up: a callback of its panicked, or its scope failed.
    #[error("{0}")]
    Abandoned(String),

    /// A rank waited for something that only it could do.
    #[error(
        "rank {rank} waits for a message to or from itself that nothing matches: start the other side first, without blocking"
    )]
    #[non_exhaustive]
    Deadlock {
        /// Its rank in the world.
        rank: usize,
    },

    /// The ranks could not find each other.
    #[error("cannot join the job: {0}")]
    Join(String),

    /// The operating system refused something.
    #[error("cannot {action}: {source}{}", advice(source))]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: String,
        /// The system's answer.
        source: io::Error,
    },
}

/// Gives each variant that may grow a function that takes its fields in order.
macro_rules! constructors {
    ($($name:ident: $variant:ident($($field:ident: $kind:ty),*);)*) => {$(
        pub fn $name($($field: $kind),*) -> Error {
            Error::$variant { $($field),* }
        }
    )*};
}

/// For Sinew's other crates, which cannot name the fields of a variant that may grow.
#[doc(hidden)]
impl Error {
    constructors! {
        setting: Setting(name: String, value: String, problem: String);
        rank: Rank(rank: usize, size: usize);
        truncated: Truncated(sender: &'static str, from: usize, tag: u64, length: usize, capacity: usize);
        peer_lost: PeerLost(rank: usize, host: String, lane: &'static str, fault: Fault, detail: String);
        disconnected: Disconnected(endpoint: usize, host: String, lane: &'static str, fault: Fault, story: String);
        rejected: Rejected(address: std::net::SocketAddr, reason: String);
        refused: Refused(receiver: &'static str, to: usize, why: Refusal);
        deadlock: Deadlock(rank: usize);
    }

    pub fn system(action: impl Into<String>, source: impl Into<io::Error>) -> Error {
        Error::System { action: action.into(), source: source.into() }
    }

    #[cold]
    pub fn out_of_memory() -> Error {
        Error::system("start another operation", rustix::io::Errno::NOMEM)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        let kind = match &error {
            Error::Disconnected { .. } | Error::PeerLost { .. } => ErrorKind::ConnectionReset,
            Error::Rejected { .. } | Error::Denied(_) => ErrorKind::PermissionDenied,
            Error::System { source, .. } => source.kind(),
            _ => ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}

fn advice(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ETOOMANYREFS) => "; raise the limit on open files (ulimit -n)",
        Some(libc::ENOMEM) => "; free some memory, or raise its limit (ulimit -v)",
        // A thread could not be started.
        Some(libc::EAGAIN) => "; raise the limit on processes or on memory (ulimit -u, ulimit -v)",
        Some(libc::EFBIG) => "; raise the limit on file sizes (ulimit -f)",
        _ => "",
    }
}
