//! The safe interface: jobs and their teams, workers and their endpoints.

pub(crate) mod builder;
pub(crate) mod job;
pub(crate) mod report;
pub(crate) mod team;
pub(crate) mod worker;
