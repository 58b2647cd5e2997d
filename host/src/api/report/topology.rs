//! Where this rank runs, as its address says.

use super::Report;
use crate::sys::processors::Processors;
use crate::transport::WorkerContext;
use sinew_core::config;

pub(super) fn report(context: &WorkerContext) -> Report {
    let columns = ["rank", "host", "node", "pretend", "socket", "numa", "cache", "processors"];
    let (mut report, own) = (Report::new(&columns, Vec::new()), context.own());
    let [node, pretend] =
        [&config::NODE, &config::TOPOLOGY].map(|it| context.settings.text(it).unwrap_or("-"));
    let numbers = own.header.locality.numbers();
    let [socket, numa, cache] = numbers.map(|it| it.map_or("-".into(), |it| it.to_string()));
    let processors = Processors::allowed();
    report.add(&[&context.me, &own.host, &node, &pretend, &socket, &numa, &cache, &processors]);
    report
}
