//! A relay on loopback that gives a server a round trip of some length.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Pieces of up to 64 KiB that may be on their way.
const IN_FLIGHT: usize = 1024;

/// Gives the address to use in the server's place. It has threads of its own, as Tokio's timers are too coarse.
pub(crate) fn relay(server: SocketAddr, round_trip: Duration) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(connect(client, server, round_trip)))
    });
    Ok(address)
}

fn connect(client: TcpStream, server: SocketAddr, round_trip: Duration) -> io::Result<()> {
    let server = TcpStream::connect(server)?;
    [&client, &server].into_iter().try_for_each(|socket| socket.set_nodelay(true))?;
    let (mut requests, mut replies) = (client.try_clone()?, server.try_clone()?);
    let (queue, delayed) = mpsc::sync_channel(IN_FLIGHT);
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = requests.read(&mut buffer)
            && queue.send((Instant::now() + round_trip, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let _ = delayed.into_iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            (&server).write_all(&bytes)
        });
        server.shutdown(Shutdown::Both)
    });
    thread::spawn(move || (io::copy(&mut replies, &mut &client), client.shutdown(Shutdown::Both)));
    Ok(())
}
