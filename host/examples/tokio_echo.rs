//! An echo server with a Tokio task for each client, and eight clients of it.

use sinew::{Admission, Endpoint, Error, Fault, Listener, Result, Shared, Tag, Worker};
use std::net::SocketAddr;
use std::time::Duration;

async fn echo(client: Endpoint<Shared>) -> Result<()> {
    loop {
        let next = match client.probe(Tag::ANY).await {
            Err(Error::Disconnected { fault: Fault::Left, .. }) => return Ok(()),
            next => next?,
        };
        let (received, bytes) = client.start_recv(next.tag, vec![0u8; next.bytes]).await;
        client.start_send(received?.tag, bytes).await.0?;
    }
}

async fn serve(listener: Listener<Shared>) {
    loop {
        if let Ok(client) = listener.next_caller().await.accept() {
            tokio::spawn(echo(client));
        }
    }
}

async fn talk(address: SocketAddr, number: u8) -> Result<usize> {
    let server = Worker::shared()?.connect(address, None).await?;
    // A future that is given up cancels its receive, and nothing else.
    let never =
        tokio::time::timeout(Duration::from_millis(5), server.start_recv(0, vec![0u8; 8])).await;
    assert!(never.is_err());
    let mut total = 0;
    for (length, tag) in [1, 1000, 1_000_000].into_iter().zip(0..) {
        let both = tokio::join!(
            server.start_send(tag, vec![number; length]),
            server.start_recv(tag, vec![0u8; length])
        );
        let ((sent, ours), (received, theirs)) = both;
        total += sent.and(received)?.bytes;
        assert_eq!(ours, theirs);
    }
    server.close().await.map(|()| total)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = Worker::shared()?.listen("127.0.0.1:0", Admission::Loopback)?;
    let clients =
        Vec::from_iter((1..=8).map(|number| tokio::spawn(talk(listener.local_addr(), number))));
    tokio::spawn(serve(listener));
    let mut total = 0;
    for client in clients {
        total += client.await??;
    }
    println!("{total} bytes came back");
    Ok(())
}
