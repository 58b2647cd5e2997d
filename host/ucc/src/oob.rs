//! The caller's out-of-band allgather.

use crate::INVALID;
use sinew_cabi::ucc::*;
use std::ptr::null_mut;

/// An allgather of the caller's, in flight.
pub struct Gathering {
    oob: ucc_oob_coll_t,
    request: Any,
    _own: Vec<u8>,
    pub all: Vec<u8>,
}

impl Gathering {
    pub unsafe fn begin(oob: ucc_oob_coll_t, mut own: Vec<u8>) -> Result<Gathering, Status> {
        let is_sound = oob.req_test.is_some() && oob.oob_ep < oob.n_oob_eps;
        let allgather = oob.allgather.filter(|_| is_sound).ok_or(INVALID)?;
        let (mut all, mut request) = (vec![0; own.len() * oob.n_oob_eps as usize], null_mut());
        let (from, to) = (own.as_mut_ptr().cast(), all.as_mut_ptr().cast());
        match allgather(from, to, own.len(), oob.coll_info, &mut request) {
            UCC_OK => Ok(Gathering { oob, request, _own: own, all }),
            failed => Err(failed),
        }
    }

    /// Whether it has ended. It must not be asked again then.
    pub unsafe fn test(&self) -> Result<bool, Status> {
        let status = self.oob.req_test.map_or(INVALID, |test| test(self.request));
        if let Some(free) = self.oob.req_free.filter(|_| status != UCC_INPROGRESS) {
            free(self.request);
        }
        if status < UCC_OK { Err(status) } else { Ok(status == UCC_OK) }
    }
}

/// Everyone's bytes, which differ in length.
pub unsafe fn exchange(oob: ucc_oob_coll_t, own: &[u8]) -> Result<Vec<Vec<u8>>, Status> {
    let gather = |own| {
        let gathering = Gathering::begin(oob, own)?;
        while !gathering.test()? {}
        Ok::<_, Status>(gathering.all)
    };
    let lengths = gather((own.len() as u32).to_le_bytes().into())?;
    let (mut padded, longest) = (own.to_vec(), numbers(&lengths).fold(1, u32::max) as usize);
    padded.resize(longest, 0);
    let unpad = |(bytes, length): (&[u8], u32)| bytes[..length as usize].to_vec();
    Ok(gather(padded)?.chunks(longest).zip(numbers(&lengths)).map(unpad).collect())
}

pub fn numbers(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}
