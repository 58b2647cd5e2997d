//! Workers that connect, under a network whose every choice is the input's.
#![no_main]

#[path = "../../core-nostd/tests/connections/model.rs"]
mod model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for run in [model::datagrams, model::streams] {
        let mut choices = bytes.iter();
        run(bytes.len() / 3, &mut |below| {
            choices.next().map_or(0, |&choice| usize::from(choice) % below)
        });
    }
});
