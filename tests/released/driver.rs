//! Gives each function of the released guide, and the README's program, the peer that it needs. `run` puts
//! the blocks beside this file, and starts it on two ranks.

use sinew::{Admission, Endpoint, Worker};
use std::cell::{Cell, RefCell};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The address that the guide's programs have in them.
const ADDRESS: &str = "127.0.0.1:7000";

/// A block in a module of its own, with public names for its functions.
macro_rules! blocks {
    ($($module:ident: $($name:ident as $alias:ident: $type:ty),*;)*) => {$(
        mod $module {
            include!(concat!(stringify!($module), ".rs"));
            $(pub const $alias: $type = $name;)*
        }
    )*};
}

blocks! {
    guide2: exchange as EXCHANGE: fn(&sinew::Endpoint) -> sinew::Result<Vec<u32>>;
    guide3: serve as SERVE: fn(&[u8]) -> sinew::Result<()>, ask as ASK: fn(&[u8]) -> sinew::Result<()>;
    guide4: install as INSTALL: fn(&sinew::Worker);
    guide5: request as REQUEST: fn(&sinew::Endpoint) -> std::io::Result<String>;
    guide6: send_column as SEND_COLUMN: fn(&sinew::Endpoint, Vec<f64>) -> sinew::Result<Vec<f64>>;
    guide7: offer as OFFER: fn(&Worker, &Endpoint) -> sinew::Result<Region>,
        visit as VISIT: fn(&Endpoint) -> Result<u64, Box<dyn std::error::Error>>;
    guide8: from_two_threads as FROM_TWO_THREADS: fn() -> sinew::Result<()>;
}

mod guide9 {
    include!("guide9.rs");

    pub fn until(worker: &sinew::Worker, done: impl Fn() -> bool) -> sinew::Result<()> {
        run(worker, done, super::await_readable)
    }
}

mod guide10 {
    include!("guide10.rs");

    /// It ends when its client does.
    pub fn serve(client: sinew::Endpoint<sinew::Shared>) {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(echo(client)).unwrap_err();
    }
}

fn await_readable(file: BorrowedFd<'_>) {
    #[repr(C)]
    struct PollFd(i32, i16, i16);
    unsafe extern "C" {
        safe fn poll(one: &mut PollFd, count: usize, milliseconds: i32) -> i32;
    }
    assert_eq!(poll(&mut PollFd(file.as_raw_fd(), 1, 0), 1, 60_000), 1);
}

fn server(worker: &Worker, peer: &Endpoint) -> Outcome {
    guide4::INSTALL(worker);
    assert_eq!(guide2::EXCHANGE(peer)?, [1, 2, 3]);

    let (mut stream, mut question) = (peer.stream(), String::new());
    stream.read_to_string(&mut question)?;
    stream.write_all(question.to_uppercase().as_bytes())?;
    stream.shutdown()?;

    let mut column = [0.0f64; 3];
    peer.recv(7, &mut column)?;
    assert_eq!(column, [2.0, 6.0, 10.0]);

    let (region, mut word) = (guide7::OFFER(worker, peer)?, [0u8; 5]);
    let is_done = Rc::new(Cell::new(false));
    let flag = is_done.clone();
    worker.set_handler(3, move |_| flag.set(true));
    guide9::until(worker, || is_done.get())?;
    region.read(64, &mut word)?;
    assert_eq!(&word, b"hello");
    Ok(())
}

fn client(worker: &Worker, peer: &Endpoint) -> Outcome {
    assert_eq!(guide2::EXCHANGE(peer)?, [1, 2, 3]);

    let reply = Rc::new(RefCell::new(Vec::<u8>::new()));
    let kept = reply.clone();
    worker.set_handler(2, move |message| kept.borrow_mut().extend(message.payload().unwrap()));
    peer.send_active(1, b"header", b"short")?;
    peer.send_active(1, b"header", &vec![0u8; 1 << 20])?;
    worker.wait_until(|| *reply.borrow() == b"short");

    assert_eq!(guide5::REQUEST(peer)?, "STATUS\n");
    assert_eq!(guide6::SEND_COLUMN(peer, (0..12).map(f64::from).collect())?.len(), 12);
    assert_eq!(guide7::VISIT(peer)?, 0);
    peer.send_active(3, b"", b"")?;
    Ok(())
}

fn on_one_connection() -> Outcome {
    let worker = Worker::new()?;
    let listener = worker.listen("127.0.0.1:0", Admission::Loopback)?;
    let address = listener.local_addr();
    let thread = spawn(move || {
        let worker = Worker::new()?;
        let peer = worker.connect(address, None).wait()?;
        client(&worker, &peer)?;
        Ok(peer.close().wait()?)
    });
    let peer = listener.next_caller().wait().accept()?;
    server(&worker, &peer)?;
    peer.ended().wait();
    thread.join().unwrap();
    Ok(())
}

fn on_shared_workers() -> Outcome {
    let worker = Worker::shared()?;
    let listener = worker.listen(ADDRESS, Admission::Loopback)?;
    let (thread, mut word) = (spawn(|| Ok(guide8::FROM_TWO_THREADS()?)), [0u8; 3]);
    let peer = listener.next_caller().wait().accept()?;
    for (tag, expected) in [(1, b"one"), (2, b"two")] {
        peer.recv(tag, &mut word)?;
        assert_eq!(&word, expected);
    }
    peer.ended().wait();
    thread.join().unwrap();

    let thread = spawn(move || {
        let server = Worker::new()?.connect(ADDRESS, None).wait()?;
        server.send(5, b"six")?;
        server.recv(5, &mut word)?;
        assert_eq!(&word, b"six");
        Ok(server.close().wait()?)
    });
    guide10::serve(listener.next_caller().wait().accept()?);
    thread.join().unwrap();
    Ok(())
}

/// The server never ends, so this comes last.
fn with_a_secret() -> Outcome {
    spawn(|| Ok(guide3::SERVE(b"secret")?));
    while std::net::TcpStream::connect(ADDRESS).is_err() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    assert!(matches!(guide3::ASK(b"guess"), Err(sinew::Error::Rejected { .. })));
    Ok(guide3::ASK(b"secret")?)
}

fn spawn(body: impl FnOnce() -> Outcome + Send + 'static) -> std::thread::JoinHandle<()> {
    std::thread::spawn(|| body().unwrap())
}

fn main() -> Outcome {
    // A thread that fails would leave its peer waiting.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1);
    }));
    let (data, mut buffer, input, mut output) = ([7u8; 3], [0u8; 3], [2u32], [0u32]);
    include!("readme.rs");
    assert_eq!(output, [4]);
    // Rank 1 has received the README's message. It runs the guide's programs.
    if buffer == data {
        on_one_connection()?;
        on_shared_workers()?;
        with_a_secret()?;
        println!("the guide's programs have run");
    }
    Ok(())
}
