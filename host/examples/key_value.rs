//! A key-value server. Clients write by active message, and read the server's table themselves.
//!
//! `key_value serve 127.0.0.1:7000`, then `key_value set 127.0.0.1:7000 KEY VALUE`, `get … KEY` or
//! `stop …`. With `KEY_VALUE_SECRET` set on both sides it may listen on any address.

use sinew::{Admission, Atomic, Endpoint, Key, Remote, Rights, Worker};
use std::cell::Cell;
use std::error::Error;
use std::rc::Rc;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SLOTS: usize = 1024;
const SET: u16 = 1;
const STOP: u16 = 2;
/// The tag of the table's key, and of each answer.
const ANSWER: u64 = 0;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    /// Zero if the slot is empty, and odd while the server writes it.
    version: u64,
    key: [u8; 56],
    value: [u8; 192],
}

fn padded<const N: usize>(text: &[u8]) -> Option<[u8; N]> {
    let mut room = [0; N];
    room.get_mut(..text.len())?.copy_from_slice(text);
    Some(room)
}

/// The offset of the slot that has `key`, or else of the empty one where it would go.
fn find(
    key: [u8; 56],
    read: impl Fn(usize) -> sinew::Result<Slot>,
) -> sinew::Result<Option<(usize, Slot)>> {
    let first =
        key.iter().fold(0usize, |hash, &byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    for offset in (0..SLOTS).map(|step| (first % SLOTS + step) % SLOTS * size_of::<Slot>()) {
        let slot = read(offset)?;
        if slot.version == 0 || slot.key == key {
            return Ok(Some((offset, slot)));
        }
    }
    Ok(None)
}

fn serve(address: &str, secret: Option<&[u8]>) -> Result<(), Box<dyn Error>> {
    let worker = Worker::new()?;
    let table = worker.allocate(SLOTS * size_of::<Slot>(), Rights::READ)?;
    let (table_key, stopped) = (table.key().to_bytes(), Rc::new(Cell::new(false)));
    let store = move |key, value| -> sinew::Result<bool> {
        let read = |offset| {
            let mut slot = [Slot::new_zeroed()];
            table.read(offset, &mut slot).map(|()| slot[0])
        };
        let Some((offset, _)) = find(key, read)? else { return Ok(false) };
        let version = table.fetch(offset, Atomic::Add(1u64))? + 1;
        table.write(offset, &[Slot { version, key, value }])?;
        table.fetch(offset, Atomic::Add(1u64)).map(|_| true)
    };
    worker.set_handler(SET, move |message| {
        let entry = padded(message.header()).zip(message.payload().and_then(padded));
        let stored = entry.is_some_and(|(key, value)| store(key, value).unwrap_or(false));
        // It does not wait, so a client that has stopped holds nobody up.
        drop(message.endpoint().start_send(ANSWER, vec![u8::from(stored)]));
    });
    let stop = stopped.clone();
    worker.set_handler(STOP, move |_| stop.set(true));

    let listener = worker.listen(address, secret.map_or(Admission::Loopback, Admission::Secret))?;
    println!("listening on {}", listener.local_addr());
    let mut clients: Vec<Endpoint> = Vec::new();
    worker.wait_until(|| {
        clients.retain(|client| client.check().is_ok());
        while let Some(caller) = listener.try_next_caller() {
            clients.extend(
                caller
                    .accept()
                    .inspect(|client| drop(client.start_send(ANSWER, table_key.to_vec()))),
            );
        }
        stopped.get()
    });
    Ok(())
}

/// A slot that was not being written while it was read.
fn read_slot(table: &Remote, offset: usize) -> sinew::Result<Slot> {
    loop {
        let (mut before, mut slot, mut after) = ([0u64], [Slot::new_zeroed()], [0u64]);
        table.get(offset, &mut before)?;
        table.get(offset, &mut slot)?;
        table.get(offset, &mut after)?;
        if before == after && before[0] % 2 == 0 {
            return Ok(slot[0]);
        }
    }
}

fn ask(
    address: &str,
    secret: Option<&[u8]>,
    command: &str,
    words: &[&str],
) -> Result<(), Box<dyn Error>> {
    let server = Worker::new()?.connect(address, secret).wait()?;
    let mut table_key = [0; Key::SIZE];
    server.recv(ANSWER, &mut table_key)?;
    match (command, words) {
        ("set", [key, value]) => {
            let mut stored = [0u8];
            server.send_active(SET, key.as_bytes(), value.as_bytes())?;
            server.recv(ANSWER, &mut stored)?;
            (stored == [1]).then_some(()).ok_or("the entry is too long, or the table is full")?;
        }
        ("get", [key]) => {
            let table = server.attach(Key::from_bytes(&table_key)?).wait()?;
            let found = find(padded(key.as_bytes()).ok_or("the key is too long")?, |offset| {
                read_slot(&table, offset)
            })?;
            let (_, slot) =
                found.filter(|found| found.1.version != 0).ok_or("there is no such key")?;
            println!("{}", String::from_utf8_lossy(&slot.value).trim_end_matches('\0'));
        }
        ("stop", []) => server.send_active(STOP, &[], b"")?,
        _ => return Err("expected set KEY VALUE, get KEY or stop".into()),
    }
    Ok(server.close().wait()?)
}

fn main() -> std::process::ExitCode {
    let (arguments, secret) =
        (Vec::from_iter(std::env::args().skip(1)), std::env::var("KEY_VALUE_SECRET").ok());
    let secret = secret.as_ref().map(String::as_bytes);
    let outcome = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["serve", address] => serve(address, secret),
        [command, address, ref words @ ..] => ask(address, secret, command, words),
        _ => Err("expected a command and an address".into()),
    };
    u8::from(outcome.inspect_err(|error| eprintln!("{error}")).is_err()).into()
}
