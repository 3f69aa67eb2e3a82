//! A Tokio service that receives uploads by put-with-signal, and answers with their checksums.
//!
//! Each client has an inbox of its own. Its first word is the signal: the count of bytes that the
//! client has sent in all. The service sleeps until that grows.

use std::net::SocketAddr;

use bellpull::tokio::{AsyncListener, AsyncWorker};
use bellpull::{Access, Engine, EngineOptions, ErrorKind, Incoming, PeerOptions, Result, Signal};
use tokio::task::JoinSet;

const CLIENTS: u8 = 3;
const SENT: usize = 0;
const DATA: usize = 8;
const MAX_UPLOAD: usize = 64 << 10;

fn checksum(data: &[u8]) -> [u8; 8] {
    data.iter().fold(0u64, |sum, &byte| sum.rotate_left(5) ^ u64::from(byte)).to_le_bytes()
}

async fn serve(engine: Engine, incoming: Incoming) -> Result<()> {
    let mut worker = AsyncWorker::new(engine.worker()?)?;
    let client = worker.get_mut().accept(incoming)?;
    let inbox = engine.allocate(DATA + MAX_UPLOAD)?;
    let grant = inbox.grant(.., Access::WRITE)?;
    worker.send_message(client, &grant.pack()).await?;

    let mut received = 0;
    loop {
        let signal = worker.wait_until(Some(client), &inbox, SENT, |sent| sent > received);
        let sent = match signal.await {
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            sent => sent?,
        };
        let mut upload = vec![0; MAX_UPLOAD.min((sent - received) as usize)];
        inbox.read(DATA, &mut upload)?;
        received = sent;
        // The answer also tells the client that its inbox is free.
        worker.send_message(client, &checksum(&upload)).await?;
    }
}

async fn upload(engine: Engine, address: SocketAddr, name: u8) -> Result<()> {
    let (mut worker, id) = AsyncWorker::connect(&engine, address, &PeerOptions::default()).await?;
    let packed = worker.receive_message(id).await?;
    let inbox = worker.unpack(id, &packed).await?;

    let mut sent = 0;
    for len in [1, 100, 10_000, MAX_UPLOAD] {
        let data: Vec<u8> = (name..=u8::MAX).cycle().take(len).collect();
        sent += len as u64;
        let signal = Signal::set(&inbox, SENT, sent);
        worker.peer(id)?.put_with_signal(&inbox, DATA, &data, signal).post()?;
        assert_eq!(worker.receive_message(id).await?, checksum(&data));
    }
    println!("client {name} uploaded {sent} bytes");
    worker.close(id).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let service = Engine::open(&EngineOptions::default())?;
    let mut listener = AsyncListener::new(service.listen("127.0.0.1:0")?)?;

    // The clients, which would be on other hosts.
    let (clients, mut tasks) = (Engine::open(&EngineOptions::default())?, JoinSet::new());
    for name in 0..CLIENTS {
        tasks.spawn(upload(clients.clone(), listener.local_addr(), name));
    }
    for _ in 0..CLIENTS {
        tasks.spawn(serve(service.clone(), listener.next().await?));
    }
    tasks.join_all().await.into_iter().collect()
}
