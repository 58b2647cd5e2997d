//! Shares out one queue of receive buffers, so that no packet finds it empty however many peers there are.
//!
//! Each credit that a peer holds is backed by a posted buffer. A peer that sends is topped up, on packets
//! that go its way or else by a credit update. One that has run out asks, and is served in turn. If it must
//! wait while others hold unused credits, those are reclaimed.
//!
//! Half of the buffers are split evenly, and the other half among the peers that have run out, whose windows double
//! each time. If one of those is kept short, peers that have gone idle lose what they had grown.

use super::queue::{Place, Queue};
use crate::table::{Full, PeerMap, Storage};
use crate::wire::{CreditUpdate, Malformed};
use crate::{Nanos, Peer};

/// The most buffers that one peer has a claim on.
pub const FULL_WINDOW: u32 = 512;
/// The most before it has ever run out.
const FIRST_WINDOW: u32 = 64;
/// A peer that has sent nothing for this long is idle.
const IDLE: Nanos = Nanos::millis(10);
/// How long those that ask wait for buffers to come back by themselves.
const PATIENCE: Nanos = Nanos::millis(1);

#[derive(Default)]
struct Account {
    peer: u32,
    is_open: bool,
    /// Its claim on our buffers. Of those it has not been told of some, and has filled some.
    granted: u32,
    untold: u32,
    filled: u32,
    /// It is topped up once its claim has fallen to this.
    low: u32,
    /// Each time that it runs out, its quota doubles.
    doublings: u8,
    asks: bool,
    reclaimed: bool,
    /// Whether it has sent or asked since idle peers were last looked for.
    is_active: bool,
    /// Our claim on its buffers.
    held: u32,
    /// Whether we have asked and had nothing yet, and whether we have asked and sent nothing yet.
    asked: bool,
    pressed: bool,
    asking: Place,
    refill: Place,
}

/// The credits of one worker, given and held. Each `post` sends a credit update, reliably and in order.
pub struct Credits<S: Storage> {
    accounts: PeerMap<Account, S>,
    asking: Queue<Account>,
    /// Peers that have used credits, and are served after those that ask.
    refill: Queue<Account>,
    buffers: u32,
    /// How many peers there are, and how many of them have run out.
    open: u32,
    busy: u32,
    /// Whether one of those has been given less than it wants, since idle peers were last looked for.
    is_wanting: bool,
    /// The same, since there were last more buffers.
    lacks_buffers: bool,
    idle_at: Nanos,
    /// Posted buffers that nobody has a claim on.
    spare: i64,
    reclaim_at: Nanos,
}

impl<S: Storage> Credits<S> {
    /// For this many posted buffers.
    pub fn new(buffers: u32) -> Self {
        Credits {
            accounts: PeerMap::default(),
            asking: Queue::new(|account| &mut account.asking),
            refill: Queue::new(|account| &mut account.refill),
            buffers,
            open: 0,
            busy: 0,
            is_wanting: false,
            lacks_buffers: false,
            idle_at: Nanos(0),
            spare: buffers.into(),
            reclaim_at: Nanos::NEVER,
        }
    }

    /// We are ready for the peer's packets.
    pub fn open(&mut self, peer: Peer) -> Result<(), Full> {
        let account = self.accounts.entry(peer, Account::default)?;
        self.open += u32::from(!core::mem::replace(&mut account.is_open, true));
        account.peer = peer.0;
        self.refill.push(&mut self.accounts, peer);
        Ok(())
    }

    /// The peer has gone. The buffers that it had filled come back as they are posted.
    pub fn close(&mut self, peer: Peer) {
        if let Some(account) = self.accounts.get_mut(peer).filter(|account| account.is_open) {
            self.spare += i64::from(account.granted - account.filled);
            (self.open, self.busy) = (self.open - 1, self.busy - u32::from(account.doublings > 0));
            *account =
                Account { asking: account.asking, refill: account.refill, ..Account::default() };
        }
    }

    fn account(&mut self, peer: Peer) -> Result<&mut Account, Malformed> {
        self.accounts.get_mut(peer).filter(|account| account.is_open).ok_or(Malformed)
    }

    /// Whether a packet may go to `peer`. If not, credits are asked for.
    #[inline]
    pub fn allow(&mut self, peer: Peer, post: impl FnOnce(Peer, CreditUpdate)) -> bool {
        let Ok(account) = self.account(peer) else { return false };
        if account.held == 0 && !core::mem::replace(&mut account.asked, true) {
            account.pressed = true;
            post(peer, CreditUpdate::Want);
        }
        account.held > 0
    }

    /// A packet goes. Returns the credits for it to carry.
    #[inline]
    pub fn spend(&mut self, peer: Peer) -> u8 {
        self.account(peer).map_or(0, Account::spend)
    }

    /// If a packet may go to `peer`, what [spends](Credits::spend) its credit with no second look-up.
    #[inline(always)]
    pub fn spender(&mut self, peer: Peer) -> Option<impl FnOnce() -> u8> {
        let account = self.accounts.get_mut(peer).filter(|account| account.held > 0)?;
        Some(move || account.spend())
    }

    /// A packet that carries these credits has filled a buffer. It fails if its sender had no claim on
    /// one: call [`Credits::stray`] then.
    #[inline]
    pub fn arrive(&mut self, peer: Peer, credits: u8) -> Result<(), Malformed> {
        let account = self.account(peer)?;
        if account.filled + account.untold >= account.granted {
            return Err(Malformed);
        }
        (account.filled, account.is_active) = (account.filled + 1, true);
        account.gain(credits.into());
        Ok(())
    }

    /// A buffer has been used that nobody had a claim on.
    pub fn stray(&mut self) {
        self.spare -= 1;
    }

    /// A packet of the peer's has been taken out of its buffer.
    #[inline(always)]
    pub fn consume(&mut self, peer: Peer) {
        let Some(account) = self.account(peer).ok().filter(|account| account.filled > 0) else {
            return;
        };
        (account.filled, account.granted) = (account.filled - 1, account.granted - 1);
        if account.asks {
            self.asking.push(&mut self.accounts, peer);
        } else if account.granted <= account.low {
            self.refill.push(&mut self.accounts, peer);
        }
    }

    /// Whether free buffers should be posted now, and not wait for more to share a doorbell.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.spare <= (self.buffers / 4).into()
    }

    /// Whether more buffers would give any peer a larger window that it has use for.
    #[inline]
    pub fn wants_more(&self) -> bool {
        self.lacks_buffers || self.open > self.buffers / 4
    }

    /// There are this many more buffers. They count once they have been [posted](Credits::replenish).
    pub fn grow(&mut self, count: u32) {
        (self.buffers, self.is_wanting, self.lacks_buffers) = (self.buffers + count, false, false);
    }

    /// This many buffers have been posted again.
    #[inline]
    pub fn replenish(&mut self, count: u32) {
        self.spare += i64::from(count);
    }

    /// Takes a credit update.
    pub fn hear(
        &mut self,
        peer: Peer,
        update: CreditUpdate,
        post: impl FnOnce(Peer, CreditUpdate),
    ) -> Result<(), Malformed> {
        let account = self.account(peer)?;
        match update {
            CreditUpdate::Grant(count) => account.gain(count),
            CreditUpdate::Want => {
                let was_busy = account.doublings > 0;
                account.doublings = (account.doublings + 1).min(FULL_WINDOW.ilog2() as u8);
                (account.asks, account.is_active) = (true, true);
                self.busy += u32::from(!was_busy);
                self.asking.push(&mut self.accounts, peer);
            }
            CreditUpdate::Reclaim => {
                // One is kept for a packet that has waited its turn, but only once.
                let kept = u32::from(core::mem::take(&mut account.pressed)).min(account.held);
                post(peer, CreditUpdate::Release(account.held - kept));
                account.held = kept;
            }
            CreditUpdate::Release(count) if count > account.known() => return Err(Malformed),
            CreditUpdate::Release(count) => {
                (account.granted, account.reclaimed) = (account.granted - count, false);
                self.spare += i64::from(count);
                // It may have asked while it had all that it may have.
                if self.account(peer)?.asks {
                    self.asking.push(&mut self.accounts, peer);
                }
            }
        }
        Ok(())
    }

    /// When [`Credits::tend`] is next needed if nothing happens.
    pub fn deadline(&self) -> Nanos {
        self.reclaim_at
    }

    /// Whether [`Credits::tend`] has any peer to serve.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.asking.length | self.refill.length != 0
    }

    /// Gives out what is spare. Call it after any of the others but `allow` and `spend`.
    #[inline]
    pub fn tend(&mut self, now: impl FnOnce() -> Nanos, mut post: impl FnMut(Peer, CreditUpdate)) {
        if self.is_due() {
            self.serve(&mut post);
        }
        if self.asking.length > 0 {
            return self.reclaim(now(), post);
        }
        self.reclaim_at = Nanos::NEVER;
        if self.is_wanting {
            self.shrink_idle(now(), post);
        }
    }

    #[inline(never)]
    fn serve(&mut self, post: &mut impl FnMut(Peer, CreditUpdate)) {
        let even = self.even().max(1);
        let most = (even + self.buffers / 2 / self.busy.max(1)).min(FULL_WINDOW);
        while self.spare > 0 {
            let share = (self.spare / i64::from(self.asking.length.max(1))).max(1) as u32;
            let asker = self.asking.pop(&mut self.accounts);
            let Some(peer) = asker.or_else(|| self.refill.pop(&mut self.accounts)) else { return };
            let Ok(account) = self.account(peer) else { continue };
            let wanted = (even << account.doublings).min(FULL_WINDOW);
            let (quota, has_asked) = (wanted.min(most), account.asks);
            let least = u32::from(account.asks && account.granted < FULL_WINDOW);
            let more = quota.saturating_sub(account.granted).min(share).max(least);
            (account.granted, account.untold) = (account.granted + more, account.untold + more);
            account.low = quota - quota / 4;
            if account.untold > 0 && (account.asks || account.known() * 2 < quota) {
                account.asks = false;
                post(peer, CreditUpdate::Grant(core::mem::take(&mut account.untold)));
            }
            let is_kept_short = has_asked && account.granted < wanted;
            self.is_wanting |= is_kept_short;
            self.lacks_buffers |= is_kept_short;
            (self.spare, self.reclaim_at) = (self.spare - i64::from(more), Nanos::NEVER);
        }
    }

    /// The window of a peer that has not run out.
    fn even(&self) -> u32 {
        (self.buffers / 2 / self.open.max(1)).min(FIRST_WINDOW)
    }

    #[cold]
    fn shrink_idle(&mut self, now: Nanos, mut post: impl FnMut(Peer, CreditUpdate)) {
        if now < self.idle_at {
            return;
        }
        (self.is_wanting, self.idle_at) = (false, now + IDLE);
        let even = self.even();
        for account in self.accounts.values_mut() {
            if !core::mem::take(&mut account.is_active) {
                self.busy -= u32::from(core::mem::take(&mut account.doublings) > 0);
                if account.granted - account.filled > even {
                    self.spare += i64::from(account.take_back(&mut post));
                }
            }
        }
    }

    #[cold]
    fn reclaim(&mut self, now: Nanos, mut post: impl FnMut(Peer, CreditUpdate)) {
        if now < self.reclaim_at {
            return self.reclaim_at = self.reclaim_at.min(now + PATIENCE);
        }
        let mut idle = false;
        let accounts = self.accounts.values_mut().iter_mut();
        for account in accounts.filter(|account| account.granted > account.filled) {
            self.busy -= u32::from(core::mem::take(&mut account.doublings) > 0);
            self.spare += i64::from(account.take_back(&mut post));
            idle = true;
        }
        // If every buffer is filled, only the engine can help.
        self.reclaim_at = now + if idle { PATIENCE } else { Nanos::millis(1000) };
        self.serve(&mut post);
    }
}

impl Account {
    #[inline(always)]
    fn spend(&mut self) -> u8 {
        (self.held, self.pressed) = (self.held.saturating_sub(1), false);
        let told = self.untold.min(u8::MAX.into());
        self.untold -= told;
        told as u8
    }

    /// The unused credits that the peer has been told of.
    fn known(&self) -> u32 {
        self.granted - self.untold - self.filled
    }

    /// Asks for its unused credits back, and returns those that it had not been told of.
    fn take_back(&mut self, post: impl FnOnce(Peer, CreditUpdate)) -> u32 {
        let untold = core::mem::take(&mut self.untold);
        self.granted -= untold;
        if self.granted > self.filled && !core::mem::replace(&mut self.reclaimed, true) {
            post(Peer(self.peer), CreditUpdate::Reclaim);
        }
        untold
    }

    #[inline]
    fn gain(&mut self, credits: u32) {
        (self.held, self.asked) = (self.held.saturating_add(credits), self.asked && credits == 0);
    }
}
