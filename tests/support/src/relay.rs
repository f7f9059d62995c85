//! A TCP relay on loopback that stands for the network in front of the aggregator.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    Open,
    /// Connections are closed, and what they held is lost.
    Cut,
    /// Connections stay, and nothing passes.
    Stalled,
    /// Data reaches the aggregator, and its acknowledgements are held up.
    OneWay,
}

/// Where the aggregator listens, while it does.
pub type Target = watch::Receiver<Option<SocketAddr>>;

pub struct Relay {
    pub url: String,
    network: watch::Sender<Network>,
    /// Each connection holds a clone.
    open: Arc<()>,
    _accepting: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn start(target: Target) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let ((network, state), open) = (watch::channel(Network::Open), Arc::new(()));
        let counted = Arc::downgrade(&open);
        let accepting = tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let Some(address) = *target.borrow() else { continue };
                let (state, counted) = (state.clone(), counted.upgrade());
                tokio::spawn(async move { drop((carry(near, address, state).await, counted)) });
            }
        });
        Self { url, network, open, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub fn set(&self, network: Network) {
        self.network.send_replace(network);
    }

    pub fn state(&self) -> Network {
        *self.network.borrow()
    }

    pub fn connections(&self) -> usize {
        Arc::strong_count(&self.open) - 1
    }
}

async fn carry(
    mut near: TcpStream,
    address: SocketAddr,
    mut state: watch::Receiver<Network>,
) -> io::Result<()> {
    let mut far = TcpStream::connect(address).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    let up = pump(from_near, to_far, state.clone(), &[Network::Open, Network::OneWay]);
    let down = pump(from_far, to_near, state.clone(), &[Network::Open]);
    tokio::select! {
        _ = state.wait_for(|network| *network == Network::Cut) => Ok(()),
        outcome = up => outcome,
        outcome = down => outcome,
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut state: watch::Receiver<Network>,
    passes: &[Network],
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let length = from.read(&mut buffer).await?;
        if state.wait_for(|network| passes.contains(network)).await.is_err() || length == 0 {
            return Ok(());
        }
        to.write_all(&buffer[..length]).await?;
    }
}
