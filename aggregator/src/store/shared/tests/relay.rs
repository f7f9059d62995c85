//! A TCP relay in front of one of the tests' servers, which fails on request.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    None,
    /// Closes every connection.
    Down,
    /// Takes nothing from the server, as a client that is paused would not.
    Deaf,
    /// Closes the client's side at the next commit, and passes that commit on a moment later.
    LateCommit,
}

#[derive(Clone)]
pub(super) struct Relay {
    pub(super) address: String,
    fault: Arc<watch::Sender<Fault>>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl Relay {
    pub(super) async fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, fault) =
            (listener.local_addr().unwrap().to_string(), Arc::new(watch::Sender::new(Fault::None)));
        let (server, shared) = (server.to_owned(), fault.clone());
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass(client, TcpStream::connect(&server).await.unwrap(), shared.clone()));
            }
        });
        Self { address, fault, _task: Arc::new(AbortOnDropHandle::new(task)) }
    }

    pub(super) fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }
}

async fn pass(mut client: TcpStream, mut server: TcpStream, faults: Arc<watch::Sender<Fault>>) -> Option<()> {
    let (mut up, mut down, mut changes) = (vec![0; 1 << 16], vec![0; 1 << 16], faults.subscribe());
    loop {
        let fault = Some(*changes.borrow_and_update()).filter(|fault| *fault != Fault::Down)?;
        tokio::select! {
            biased;
            _ = changes.changed() => {}
            length = client.read(&mut up) => {
                let bytes = &up[..length.ok().filter(|length| *length > 0)?];
                if fault == Fault::LateCommit && bytes.ends_with(b"COMMIT\0") {
                    faults.send_replace(Fault::None);
                    drop(client);
                    tokio::time::sleep(Duration::from_millis(500)).await;
                    server.write_all(bytes).await.ok()?;
                    return server.read(&mut down).await.ok().map(drop);
                }
                server.write_all(bytes).await.ok()?;
            }
            length = server.read(&mut down), if fault != Fault::Deaf => {
                client.write_all(&down[..length.ok().filter(|length| *length > 0)?]).await.ok()?;
            }
        }
    }
}
