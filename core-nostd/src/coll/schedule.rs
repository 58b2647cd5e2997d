//! The vocabulary that algorithms are written in.

/// The most sends and receives that one step may have.
pub const MAX_TRANSFERS: usize = 32;

/// An operation that every rank of a team takes part in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// No rank leaves before all have entered.
    Barrier,
    /// The root's output is copied to everyone's.
    Bcast,
    /// Everyone gets the reduction of all inputs.
    Allreduce,
    /// Everyone gets all inputs, in rank order.
    Allgather,
    /// Block `j` of rank `i`'s input becomes block `i` of rank `j`'s output.
    Alltoall,
}

impl Collective {
    /// Every collective.
    pub const ALL: &'static [Collective] = &[
        Collective::Barrier,
        Collective::Bcast,
        Collective::Allreduce,
        Collective::Allgather,
        Collective::Alltoall,
    ];

    /// The name that reports and settings use.
    pub const fn name(self) -> &'static str {
        match self {
            Collective::Barrier => "barrier",
            Collective::Bcast => "bcast",
            Collective::Allreduce => "allreduce",
            Collective::Allgather => "allgather",
            Collective::Alltoall => "alltoall",
        }
    }
}

/// One of a collective's three buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// The caller's data. It is only read.
    Input,
    /// The caller's result.
    Output,
    /// Working room, of the size that [`Algorithm::scratch`] gives.
    Scratch,
}

/// A range of bytes in one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Which buffer.
    pub area: Area,
    /// Where it starts.
    pub offset: usize,
    /// How long it is.
    pub length: usize,
}

impl Span {
    /// No bytes: a message of it is a signal.
    pub const NOTHING: Span = Area::Scratch.span(0, 0);

    /// The `length` bytes that start `offset` bytes into this span.
    #[inline]
    pub(crate) const fn part(self, offset: usize, length: usize) -> Span {
        self.area.span(self.offset + offset, length)
    }
}

impl Area {
    #[inline]
    pub(crate) const fn span(self, offset: usize, length: usize) -> Span {
        Span { area: self, offset, length }
    }
}

/// Everything about one rank's call that a schedule may depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// Whose schedule it is.
    pub rank: u32,
    /// How many ranks take part.
    pub size: u32,
    /// The root, where the collective has one.
    pub root: u32,
    /// Elements in the whole vector, or in one rank's block where there are blocks.
    pub count: usize,
    /// Bytes in an element.
    pub unit: usize,
    /// Whether the input is in the output buffer.
    pub in_place: bool,
}

impl Shape {
    /// A call with root 0 and separate buffers.
    #[inline]
    pub const fn new(rank: u32, size: u32, count: usize, unit: usize) -> Shape {
        Shape { rank, size, root: 0, count, unit, in_place: false }
    }

    /// The bytes of `count` elements.
    #[inline]
    pub const fn bytes(&self) -> usize {
        self.count * self.unit
    }

    /// The buffer that holds the input.
    #[inline]
    pub(crate) const fn input(&self) -> Area {
        if self.in_place { Area::Output } else { Area::Input }
    }

    /// The rank `distance` places on, around the ring of ranks. `distance` is at most the size.
    #[inline]
    pub(crate) const fn ahead(&self, distance: u32) -> u32 {
        let rest = self.size - self.rank;
        if distance < rest { self.rank + distance } else { distance - rest }
    }

    #[inline]
    pub(crate) const fn behind(&self, distance: u32) -> u32 {
        self.ahead(self.size - distance)
    }
}

/// What a step does, in order. Transfers start at once and all end before the next step begins.
/// Messages between two ranks match in the order that they are named.
pub trait Actions {
    /// Starts sending `data` to a rank of the team.
    fn send(&mut self, to: u32, data: Span);
    /// Starts receiving exactly `room` from a rank of the team.
    fn receive(&mut self, from: u32, room: Span);
    /// Copies between spans of one length. They are the same or do not overlap.
    fn copy(&mut self, from: Span, to: Span);
    /// `to = left ∘ right`, element by element. Spans are the same or do not overlap.
    fn reduce(&mut self, left: Span, right: Span, to: Span);
}

/// Lets an algorithm be written as its phases one after another, while only one step is acted on.
pub(crate) struct Steps<'a> {
    wanted: usize,
    counted: usize,
    actions: &'a mut dyn Actions,
}

impl Steps<'_> {
    /// A phase of `count` steps. If the wanted step is among them, `act` gets its number there.
    #[inline]
    pub fn phase(&mut self, count: u32, act: impl FnOnce(u32, &mut dyn Actions)) {
        if let Some(step) =
            self.wanted.checked_sub(self.counted).filter(|&step| step < count as usize)
        {
            act(step as u32, self.actions);
        }
        self.counted += count as usize;
    }

    /// A phase of one step, if `condition` holds.
    #[inline]
    pub fn once_if(&mut self, condition: bool, act: impl FnOnce(&mut dyn Actions)) {
        self.phase(condition.into(), |_, actions| act(actions));
    }
}

/// One way of doing one collective.
#[derive(Debug)]
pub struct Algorithm {
    pub(crate) collective: Collective,
    pub(crate) name: &'static str,
    pub(crate) schedule: fn(&Shape, &mut Steps<'_>),
    pub(crate) scratch: fn(&Shape) -> usize,
}

impl Algorithm {
    /// What it does.
    pub fn collective(&self) -> Collective {
        self.collective
    }

    /// The name that reports use.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The bytes of [`Area::Scratch`] that it needs.
    #[inline]
    pub fn scratch(&self, shape: &Shape) -> usize {
        (self.scratch)(shape)
    }

    /// Tells `actions` what to do in step `step`, and returns how many steps there are.
    #[inline]
    pub fn step(&self, shape: &Shape, step: usize, actions: &mut dyn Actions) -> usize {
        let mut steps = Steps { wanted: step, counted: 0, actions };
        (self.schedule)(shape, &mut steps);
        steps.counted
    }
}
