//! What a card needs to gather and transpose tiles: a key for each band, and device memory.

use crate::sys;
use crate::transport::card::{Rail, explain};
use sinew_core::Nanos;
use sinew_core::coll::tiles::{BAND, LARGEST_TILE, Tile, Tiles};
use sinew_hw::mlx5::Job;
use sinew_hw::verbs::{
    Access, Completions, DeviceMemory, IndirectKey, Mode, QpAttributes, QueuePair, Registration,
    Transport,
};
use sinew_hw::{Remote, Slice};

/// The device memory is used in this many chunks, each for one write. Most is left to others.
pub(super) const CHUNKS: usize = 4;
pub(super) const CHUNK: usize = LARGEST_TILE;
const PATIENCE: Nanos = Nanos::millis(5000);

pub(super) struct Transposer {
    /// Connected to itself. It sets the keys, with one entry in flight.
    qp: QueuePair,
    completions: Completions,
    is_waiting: bool,
    /// One for each band, with the length of block that it is set for.
    keys: Vec<(IndirectKey, usize)>,
    memory: DeviceMemory,
}

impl Transposer {
    /// Tries the card on the start of `shared`, which nobody uses yet. Its queue pair, which
    /// talks to itself, starts at sequence number `psn`. Fails with why it cannot be used.
    pub fn new(
        rail: &Rail,
        shared: (*mut u8, &Registration),
        bands: usize,
        psn: u32,
    ) -> Result<Transposer, String> {
        let device = &rail.device;
        device.allows_direct()?;
        let memory = DeviceMemory::new(device, CHUNKS * CHUNK)
            .map_err(|_| "the card's device memory is taken, or it has none")?;
        let open = || {
            let key = |_| IndirectKey::new(device, BAND as u16).map(|key| (key, 0));
            let keys = (0..bands).map(key).collect::<Result<_, _>>()?;
            let completions = Completions::new(device, 8, Mode::Direct)?;
            let mut qp = QueuePair::new(&completions, Transport::Reliable, 8, None)?;
            let link = rail.link(&rail.address, qp.number());
            qp.start(&QpAttributes { first_psns: [psn; 2], rights: Access::WRITE, ..link })?;
            Ok(Transposer { qp, completions, is_waiting: false, keys, memory })
        };
        let mut transposer = open().map_err(explain)?;
        transposer
            .test(shared)
            .map(|()| transposer)
            .map_err(|why| format!("the card does not transpose: {why}"))
    }

    /// No card says whether it can, so it is given two rows of three.
    fn test(&mut self, (base, registration): (*mut u8, &Registration)) -> Result<(), String> {
        let (address, key) = (base.addr() as u64, self.keys[0].0.local_key());
        let row =
            |offset| Slice { address: address + offset, length: 3, key: registration.local_key };
        let (from, to) = (Slice { address: 0, length: 6, key }, self.chunk(0, 6));
        let remote = Remote { address: address + 16, key: registration.remote_key };
        // SAFETY: the memory is longer than this.
        unsafe { base.cast::<[u8; 11]>().write_volatile(*b"abc-----def") };
        let deadline = sys::now() + PATIENCE;
        for job in [
            Job::Interleave { key, rows: &[row(0), row(8)], pieces: 1 },
            Job::Transpose { from, to, rows: 2, columns: 3 },
            Job::Forward { data: to, remote, to: None },
        ] {
            self.post(&job)?;
            while !self.is_idle()? {
                (sys::now() < deadline).then(std::thread::yield_now).ok_or("it gave no answer")?;
            }
        }
        // SAFETY: as above.
        (unsafe { base.add(16).cast::<[u8; 6]>().read_volatile() } == *b"adbecf")
            .then_some(())
            .ok_or("its result was wrong".into())
    }

    fn post(&mut self, job: &Job<'_>) -> Result<(), String> {
        // SAFETY: all that it names outlives the queue pair, and the device is this provider's alone.
        self.is_waiting = unsafe { self.qp.post_job(job, true) }.is_some();
        self.is_waiting.then_some(()).ok_or("it refused a work entry".into())
    }

    fn is_idle(&mut self) -> Result<bool, String> {
        if let Some((completion, _)) = self.completions.poll() {
            completion.outcome.map_err(|failure| failure.to_string())?;
            // SAFETY: it is the latest.
            unsafe { self.qp.retire(completion.mark) };
            self.is_waiting = false;
        }
        Ok(!self.is_waiting)
    }

    /// Sets the keys for these tiles, and returns whether they are ready. `start` is the shared memory's first byte.
    pub fn prepare(&mut self, tiles: &Tiles<'_>, start: Slice) -> Result<bool, String> {
        let (block, piece) = (tiles.block(), tiles.block() * tiles.width());
        for (band, places) in tiles.bands().enumerate() {
            if self.keys[band].1 != block && self.is_idle()? {
                let row = |place| Slice {
                    address: start.address + tiles.row(places.start + place) as u64,
                    length: piece as u32,
                    ..start
                };
                let (rows, key) =
                    (std::array::from_fn::<_, BAND, _>(row), self.keys[band].0.local_key());
                self.post(&Job::Interleave {
                    key,
                    rows: &rows[..places.len()],
                    pieces: (tiles.row_length() / piece) as u32,
                })?;
                self.keys[band].1 = block;
            }
        }
        Ok(self.is_idle()? && self.keys.iter().all(|key| key.1 == block))
    }

    /// `length` bytes of the device memory.
    pub fn chunk(&self, offset: usize, length: usize) -> Slice {
        Slice { address: offset as u64, length: length as u32, key: self.memory.local_key() }
    }

    /// The entry that transposes a tile to `offset` in the device memory.
    pub fn job(&self, tiles: &Tiles<'_>, tile: &Tile, offset: usize) -> Job<'static> {
        let to = self.chunk(offset, tile.gathered.len());
        let from = Slice {
            address: tile.gathered.start as u64,
            key: self.keys[tile.band].0.local_key(),
            ..to
        };
        Job::Transpose { from, to, rows: tile.height as u16, columns: tiles.width() as u16 }
    }
}
