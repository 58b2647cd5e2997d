//! What a card needs to gather and transpose tiles: a key for each band, and device memory.

use crate::rail::{Rail, explain};
use sinew_base::sys;
use sinew_core::Nanos;
use sinew_core::coll::tiles::{BAND, LARGEST_TILE, Tile, Tiles};
use sinew_hw::mlx5::Job;
use sinew_hw::verbs::{Access, Completions, DeviceMemory, IndirectKey, Mode, QueuePair, Transport};
use sinew_hw::{Data, Operation, Order, Remote, Slice, Work};

/// The device memory is used in this many chunks, each for one write. Most is left to others.
pub const CHUNKS: usize = 4;
pub const CHUNK: usize = LARGEST_TILE;
const TEST_TIMEOUT: Nanos = Nanos::millis(5000);

pub struct Transposer {
    /// Connected to itself. It sets the keys, with one entry in flight.
    qp: QueuePair,
    completions: Completions,
    is_waiting: bool,
    /// One for each band, with the length of block that it is set for.
    keys: Vec<(IndirectKey, usize)>,
    memory: DeviceMemory,
}

impl Transposer {
    /// Its queue pair starts at sequence number `psn`.
    pub fn new(rail: &Rail, bands: usize, psn: u64) -> Result<Transposer, String> {
        let device = &rail.device;
        device.allows_direct()?;
        let memory = DeviceMemory::new(device, CHUNKS * CHUNK)
            .map_err(|_| "the card's device memory is taken, or it has none")?;
        let key = |_| IndirectKey::new(device, BAND as u16).map(|key| (key, 0)).map_err(explain);
        let keys = (0..bands).map(key).collect::<Result<_, _>>()?;
        let completions = Completions::new(device, 8, Mode::Direct).map_err(explain)?;
        let mut qp = QueuePair::new(&completions, Transport::Reliable, 8, None).map_err(explain)?;
        let itself = rail.gate(&qp, psn);
        rail.start_rc(&mut qp, &itself, psn, Access::WRITE).map_err(explain)?;
        Ok(Transposer { qp, completions, is_waiting: false, keys, memory })
    }

    /// No card says whether it can transpose, so it is given two rows of three.
    ///
    /// # Safety
    /// `base` must have 32 bytes that nobody uses, with this local and this remote key.
    pub unsafe fn test(mut self, base: *mut u8, keys: [u32; 2]) -> Result<Transposer, String> {
        let (address, key) = (base.addr() as u64, self.keys[0].0.local_key);
        let row = |offset| Slice { address: address + offset, length: 3, key: keys[0] };
        let (from, to) = (Slice { address: 0, length: 6, key }, self.chunk(0, 6));
        let remote = Remote { address: address + 16, key: keys[1] };
        // SAFETY: the caller's contract.
        unsafe { base.cast::<[u8; 11]>().write_volatile(*b"abc-----def") };
        for job in [
            Job::Interleave { key, rows: &[row(0), row(8)], pieces: 1 },
            Job::Transpose { from, to, rows: 2, columns: 3 },
        ] {
            self.post(&job)?;
            self.wait()?;
        }
        let work = Work::new(Operation::Write(remote), Data::Registered(to));
        // SAFETY: as above.
        let posted = unsafe { self.qp.post(&Work { signal: true, order: Order::Jobs, ..work }) };
        self.is_waiting = posted.is_some();
        self.wait()?;
        // SAFETY: as above.
        let result = unsafe { base.add(16).cast::<[u8; 6]>().read_volatile() };
        if result == *b"adbecf" { Ok(self) } else { Err("its result was wrong".into()) }
    }

    fn wait(&mut self) -> Result<(), String> {
        let deadline = sys::now() + TEST_TIMEOUT;
        while !self.is_idle()? {
            if sys::now() >= deadline {
                return Err("it gave no answer".into());
            }
            std::thread::yield_now();
        }
        Ok(())
    }

    fn post(&mut self, job: &Job<'_>) -> Result<(), String> {
        // SAFETY: all that it names outlives the queue pair, and the device is this provider's alone.
        unsafe { self.qp.post_job(job, true) }.ok_or("it refused a work entry")?;
        self.is_waiting = true;
        Ok(())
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

    /// Sets the keys for these tiles, and returns whether they are ready. The shared memory is at `base`, under `key`.
    pub fn prepare(&mut self, tiles: &Tiles<'_>, base: u64, key: u32) -> Result<bool, String> {
        let (block, piece) = (tiles.block, tiles.block * tiles.width);
        let (length, pieces) = (piece as u32, (tiles.row_length() / piece) as u32);
        for (band, places) in tiles.bands(tiles.node).enumerate() {
            if self.keys[band].1 != block && self.is_idle()? {
                let address = |row| base + tiles.row(places.start + row) as u64;
                let rows: [_; BAND] =
                    std::array::from_fn(|row| Slice { address: address(row), length, key });
                let key = self.keys[band].0.local_key;
                self.post(&Job::Interleave { key, rows: &rows[..places.len()], pieces })?;
                self.keys[band].1 = block;
            }
        }
        Ok(self.is_idle()? && self.keys.iter().all(|key| key.1 == block))
    }

    /// `length` bytes of the device memory.
    pub fn chunk(&self, offset: usize, length: usize) -> Slice {
        Slice { address: offset as u64, length: length as u32, key: self.memory.local_key }
    }

    /// The entry that transposes a tile to `offset` in the device memory.
    pub fn job(&self, tiles: &Tiles<'_>, tile: &Tile, offset: usize) -> Job<'static> {
        let (to, key) = (self.chunk(offset, tile.gathered.len()), self.keys[tile.band].0.local_key);
        let from = Slice { address: tile.gathered.start as u64, key, ..to };
        Job::Transpose { from, to, rows: tile.height as u16, columns: tiles.width as u16 }
    }
}
