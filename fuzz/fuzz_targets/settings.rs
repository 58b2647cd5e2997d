//! Every setting's parser, and the choices that any thresholds and scores lead to.
#![no_main]

use sinew_core::coll::{Collective, Provider};
use sinew_core::config::{self, Tune};
use sinew_core::proto::{Picks, Profile, Reason, Table, Thresholds};
use sinew_core::select::{Layout, Query, Tuning};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (config::find(text), config::List::new(text).allows("eth0"));
    for setting in config::ALL {
        let value = setting.kind.check(text);
        assert_eq!(
            value.is_ok(),
            setting.kind.check(&format!(" {}\t", text.to_ascii_uppercase())).is_ok()
        );
        let _ = value.map_err(|invalid| invalid.to_string());
    }
    if let Ok(tune) = Tune::parse(text.trim(), Provider::ALL) {
        let (mut tuning, layout) = (Tuning::default(), Layout::new(6, 3));
        tuning.all = tune;
        let collective = Collective::ALL[text.len() % Collective::ALL.len()];
        tuning.boundaries(&layout, collective, |bytes| {
            let all = tuning.candidates(&layout, &Query::new(collective, bytes));
            assert!(
                all.len() >= 2 && all.is_sorted_by(|first, second| first.score >= second.score)
            );
        });
    }
    if let Ok(picks) = Picks::parse(text.trim()) {
        let mut table = Table::new(Profile::packets(4096, 100, 1000), Thresholds::default());
        picks
            .of(config::Lanes::SHM, sinew_core::memory::Kind::Ordinary)
            .for_each(|pick| _ = table.assign(pick, Reason::Named));
        assert!(table.ranges().windows(2).all(|pair| pair[0].last + 1 == pair[1].first));
    }
    if let Some([intra, inter]) = config::thresholds(text) {
        let mut thresholds = Thresholds::default();
        (thresholds.rendezvous, thresholds.copy) = (intra, inter);
        let table = Table::new(Profile::packets(4096, 100, 1000), thresholds);
        assert!(table.ranges().windows(2).all(|pair| pair[0].last + 1 == pair[1].first));
    }
});
