//! `sinew info topology`: draws the machine, and says where each rank is.

use crate::failure::Result;
use sinew::{Report, Team};
use sinew_base::sys::processors::Processors;
use sinew_base::sys::topology::Machine;
use sinew_core::topology::Topology;

/// Rank 0's machine, and a row of [`sinew::Topic::Topology`] for each rank that is known.
pub struct Picture {
    machine: Machine,
    /// What the ranks on that machine may run on, together. A launcher has bound each to a part of the job's cpuset.
    allowed: Processors,
    ranks: Report,
}

fn cell<'a>(report: &Report, row: &'a [String], name: &str) -> &'a str {
    report.columns.iter().position(|&column| column == name).map_or("", |at| &row[at])
}

/// Gives every rank the rows of all.
pub fn gather(team: &Team, ours: Report) -> Result<Report> {
    let (text, mut longest) = (ours.rows[0].join("\0"), [0]);
    team.allreduce(&[text.len() as u64], &mut longest, sinew::Op::Max)?;
    let mut padded = text.into_bytes();
    padded.resize(longest[0] as usize, 0);
    let mut all = vec![0; padded.len() * team.size()];
    team.allgather(&padded, &mut all)?;
    let row = |bytes| {
        String::from_utf8_lossy(bytes)
            .split('\0')
            .take(ours.columns.len())
            .map(String::from)
            .collect()
    };
    Ok(Report::new(&ours.columns, all.chunks(padded.len()).map(row).collect()))
}

impl Picture {
    pub fn new(ranks: Report) -> Picture {
        let host = cell(&ranks, &ranks.rows[0], "host");
        let here = ranks.rows.iter().filter(|row| cell(&ranks, row, "host") == host);
        let lists = Vec::from_iter(here.map(|row| cell(&ranks, row, "processors")));
        let allowed = Processors::parse(&lists.join(","));
        Picture { machine: Machine::find(&allowed), allowed, ranks }
    }

    /// Each cache, or each part of one that lies in a NUMA domain of its own, with the whole cache.
    fn parts(&self) -> Vec<(Processors, &Processors)> {
        let mut parts = Vec::new();
        for cache in &self.machine.caches {
            let domains = self.machine.domains.iter().map(|domain| domain.1.within(cache));
            let mut found = Vec::from_iter(domains.filter(|part| !part.is_empty()));
            if found.is_empty() {
                found.push(cache.clone());
            }
            parts.extend(found.into_iter().map(|part| (part, cache)));
        }
        parts
    }

    /// A row for each of those parts, and then one for each rank.
    pub fn report(&self) -> Report {
        let columns = [&["kind"], &self.ranks.columns[..], &["allowed", "cores", "bytes"]].concat();
        let mut report = Report::new(&columns, Vec::new());
        let host = cell(&self.ranks, &self.ranks.rows[0], "host");
        for (part, cache) in self.parts() {
            let [socket, numa, number] = self.machine.locality(&part).numbers();
            let value = |&column: &&str| match column {
                "kind" => "cache".into(),
                "host" => host.into(),
                "socket" => text(socket, ""),
                "numa" => text(numa, ""),
                "cache" => text(number, ""),
                "processors" => part.to_string(),
                "allowed" => part.within(&self.allowed).to_string(),
                "cores" => self.machine.cores(&part).len().to_string(),
                "bytes" => text(self.machine.cache_size(cache), ""),
                _ => String::new(),
            };
            report.rows.push(columns.iter().map(value).collect());
        }
        for row in &self.ranks.rows {
            let value = |&column: &&str| {
                if column == "kind" { "rank" } else { cell(&self.ranks, row, column) }
            };
            report.rows.push(columns.iter().map(value).map(String::from).collect());
        }
        report
    }

    pub fn draw(&self) -> String {
        format!("{}{}\n{}", self.draw_machine(), self.draw_pretend(), self.ranks)
    }

    fn draw_machine(&self) -> String {
        let Machine { sockets, caches, domains, .. } = &self.machine;
        let mut rows = Report::new(&[""; 6], Vec::new());
        let (mut cores, mut last) = (0, None);
        for (part, cache) in self.parts() {
            let [socket, numa, number] = self.machine.locality(&part).numbers();
            let mark = |core: &Processors| match core.within(&self.allowed).len() {
                0 => '.',
                threads if threads == core.len() => '#',
                _ => '+',
            };
            let marks = String::from_iter(self.machine.cores(&part).iter().map(mark));
            cores += marks.len();
            let size = self
                .machine
                .cache_size(cache)
                .map(|bytes| format!("{} MiB", bytes as f64 / f64::from(1 << 20)));
            rows.rows.push(vec![
                text(
                    socket
                        .filter(|_| last.replace(socket) != Some(socket))
                        .map(|it| format!("socket {it}")),
                    "",
                ),
                format!("numa {}", text(numa, "-")),
                format!("cache {}", text(number, "-")),
                text(size, "-"),
                format!("[{marks}]"),
                part.to_string(),
            ]);
        }
        let counts = [
            count(sockets.len(), "socket"),
            count(domains.len(), "NUMA domain"),
            count(caches.len(), "last-level cache"),
            count(cores, "core"),
            count(sockets.iter().map(Processors::len).sum(), "processor"),
        ];
        let (host, allowed) = (cell(&self.ranks, &self.ranks.rows[0], "host"), &self.allowed);
        format!(
            "{host}: {}{rows}Allowed: {allowed}. A core is # if it is allowed, + if some of its threads are, and . if none is.\n",
            counts.join(", ")
        )
    }

    /// The node that rank 0 pretends to be on, with how many of that node's ranks each cache has.
    fn draw_pretend(&self) -> String {
        let (ranks, first) = (&self.ranks, &self.ranks.rows[0]);
        let Ok(shape) = cell(ranks, first, "pretend").parse::<Topology>() else {
            return String::new();
        };
        let is_here = |row: &&Vec<String>| {
            ["host", "node"].iter().all(|name| cell(ranks, row, name) == cell(ranks, first, name))
        };
        let (cores, caches) = (shape.cores() / shape.caches(), shape.caches() / shape.sockets());
        let mut drawn = format!(
            "\nSINEW_TOPOLOGY={shape} pretends this node, in which a core is # if a rank is on it:\n"
        );
        for socket in 0..shape.sockets() {
            drawn += &format!("socket {socket} ");
            for cache in (socket * caches..(socket + 1) * caches).map(|cache| cache.to_string()) {
                let on_it = ranks
                    .rows
                    .iter()
                    .filter(is_here)
                    .filter(|row| cell(ranks, row, "cache") == cache);
                let marks = "#".repeat(on_it.count().min(cores as usize));
                drawn += &format!(" [{marks:.<width$}]", width = cores as usize);
            }
            drawn += "\n";
        }
        drawn
    }
}

fn text(value: Option<impl ToString>, otherwise: &str) -> String {
    value.map_or(otherwise.into(), |value| value.to_string())
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
