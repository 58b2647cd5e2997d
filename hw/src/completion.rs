//! What is polled from a completion queue.

use crate::abi::*;

/// The end of a work entry or of a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The number of its queue pair.
    pub qp: u32,
    /// Whether it is of a receive.
    pub is_receive: bool,
    /// What posting the entry returned. For a receive, what its queue turns into a slot.
    pub mark: u16,
    /// The bytes that a receive holds.
    pub length: u32,
    /// If a [write](crate::Operation::WriteWithImmediate) has taken the receive, its number.
    pub immediate: u32,
    /// After a failure its queue pair does no more work.
    pub outcome: Result<(), Failure>,
}

macro_rules! failures {
    ($($name:ident = $status:ident, $syndrome:ident, $words:literal;)*) => {
        /// Why a card gave up an entry.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
        pub enum Failure {
            $(#[doc = $words] #[error($words)] $name,)*
            /// A code that has no name here.
            #[error("the card reported error {0:#x}")]
            Other(u8),
        }

        impl Failure {
            #[cold]
            #[cfg(feature = "verbs")]
            pub(crate) fn from_status(status: u32) -> Failure {
                match status {
                    $($status => Failure::$name,)*
                    other => Failure::Other(other as u8),
                }
            }

            #[cold]
            pub(crate) fn from_syndrome(syndrome: u8) -> Failure {
                match syndrome {
                    $($syndrome => Failure::$name,)*
                    other => Failure::Other(other),
                }
            }
        }
    };
}

failures! {
    LocalLength = IBV_WC_LOC_LEN_ERR, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
        "a message was too long for its path or for its receive";
    LocalOperation = IBV_WC_LOC_QP_OP_ERR, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR,
        "the card could not carry out a work entry on this queue pair";
    LocalProtection = IBV_WC_LOC_PROT_ERR, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
        "a local buffer is not registered for that use";
    Flushed = IBV_WC_WR_FLUSH_ERR, MLX5_CQE_SYNDROME_WR_FLUSH_ERR,
        "the work was flushed, as its queue pair had failed";
    Binding = IBV_WC_MW_BIND_ERR, MLX5_CQE_SYNDROME_MW_BIND_ERR,
        "a memory key could not be bound";
    BadResponse = IBV_WC_BAD_RESP_ERR, MLX5_CQE_SYNDROME_BAD_RESP_ERR,
        "the other card gave an answer of the wrong kind";
    LocalAccess = IBV_WC_LOC_ACCESS_ERR, MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR,
        "a peer wrote to memory that does not allow it";
    RemoteRequest = IBV_WC_REM_INV_REQ_ERR, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
        "the other card found the request too long, misaligned or not allowed";
    RemoteAccess = IBV_WC_REM_ACCESS_ERR, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR,
        "the other card refused the key, the bounds or the right";
    RemoteOperation = IBV_WC_REM_OP_ERR, MLX5_CQE_SYNDROME_REMOTE_OP_ERR,
        "the other card failed to carry out the request";
    RetryExceeded = IBV_WC_RETRY_EXC_ERR, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
        "the card's retries ran out with no answer";
    ReceiverNotReady = IBV_WC_RNR_RETRY_EXC_ERR, MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR,
        "the peer had no receive posted";
    RemoteAborted = IBV_WC_REM_ABORT_ERR, MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR,
        "the sender gave up a message part-way";
}
