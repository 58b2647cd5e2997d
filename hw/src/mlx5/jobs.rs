//! Work entries that have the card rearrange memory.

use super::SendRing;
use crate::Slice;
use crate::abi::*;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{Immutable, IntoBytes};

/// No header has this opcode or the segment below. Both are as UCC posts them.
const TRANSPOSE: u8 = 0x32;
/// Says that a key's entries repeat.
const REPEAT: u32 = 0x400;
/// An entry with more would pass 512 bytes, which is all that some cards take.
const MOST_ROWS: usize = 23;

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct Matrix {
    element: U32,
    columns: U16,
    rows: U16,
    padding: [u8; 8],
}

/// One work entry, for an RC queue pair or a DC initiator. Work that uses its result needs [`Order::Jobs`](crate::Order::Jobs).
#[derive(Clone, Copy)]
pub enum Job<'a> {
    /// Has an indirect key read as the first piece of each row, then the
    /// second of each, and so on. Nothing may use the key until this has completed.
    Interleave {
        /// Its local key.
        key: u32,
        /// The first piece of each, of under 64 KiB. There are 23 at most.
        rows: &'a [Slice],
        /// How many pieces each has.
        pieces: u32,
    },
    /// Reads a matrix row by row, and writes it column by column.
    Transpose {
        /// The matrix.
        from: Slice,
        /// Room of the same length.
        to: Slice,
        /// How many rows it has: 64 at most.
        rows: u16,
        /// How many columns: 64 at most.
        columns: u16,
    },
}

impl SendRing {
    /// As [`SendRing::post`]. `None` too if the job has too many rows, or no elements.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn post_job(&mut self, job: &Job<'_>, signal: bool) -> Option<u16> {
        let flags = u8::from(signal) * MLX5_WQE_CTRL_CQ_UPDATE;
        match *job {
            Job::Interleave { rows, .. } if rows.len() > MOST_ROWS => None,
            Job::Interleave { key, rows, pieces } => self.interleave(key, rows, pieces, flags),
            Job::Transpose { from, to, rows, columns } => {
                let element = from.length.checked_div(u32::from(rows) * u32::from(columns))?.into();
                let at = &mut self.begin(TRANSPOSE, 4, flags, 0)?;
                let (columns, rows) = (columns.into(), rows.into());
                self.put(at, &Matrix { element, columns, rows, padding: [0; 8] });
                self.put(at, &mlx5_wqe_data_seg::from(from));
                self.put(at, &mlx5_wqe_data_seg::from(to));
                Some(self.ring(4))
            }
        }
    }

    fn interleave(&mut self, key: u32, rows: &[Slice], pieces: u32, flags: u8) -> Option<u16> {
        let entries = (rows.len() + 1).next_multiple_of(4);
        let round = rows.iter().map(|row| row.length & 0xffff).sum::<u32>();
        let at = &mut self.begin(MLX5_OPCODE_UMR, 8 + entries, flags, key)?;
        // The rights are among what is set, and are all left clear: only our own card reads through it.
        let changed = MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN
            | MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY
            | MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE
            | MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE
            | MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ
            | MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE
            | MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC;
        let mut control = mlx5_wqe_umr_ctrl_seg { mkey_mask: changed.into(), ..Default::default() };
        (control.flags, control.klm_octowords) =
            (MLX5_WQE_UMR_CTRL_FLAG_INLINE, U16::new(entries as u16));
        self.put(at, &control);
        let (qpn_mkey, len) = ((key | !0xff).into(), (u64::from(round) * u64::from(pieces)).into());
        self.put(at, &mlx5_wqe_mkey_context_seg { qpn_mkey, len, ..Default::default() });
        let repeat = mlx5_wqe_umr_repeat_block_seg {
            byte_count: round.into(),
            op: REPEAT.into(),
            repeat_count: pieces.into(),
            reserved: 0.into(),
            num_ent: (rows.len() as u16).into(),
        };
        self.put(at, &repeat);
        for row in rows.iter().copied().chain([Slice::default(); 3]).take(entries - 1) {
            let (stride, memkey, va) =
                (U16::new(row.length as u16), row.key.into(), row.address.into());
            self.put(at, &mlx5_wqe_umr_repeat_ent_seg { stride, byte_count: stride, memkey, va });
        }
        Some(self.ring(8 + entries))
    }
}
