//! Protobuf over gRPC, for streams that are many and messages that are small.

use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use prost::Message;
use tonic::Status;
use tonic::codec::{BufferSettings, DecodeBuf};
use tonic_prost::ProstEncoder;

/// A message up to this size is decoded from a plain slice, which is quicker for
/// numbers. A larger one is mostly bytes, which the slower way does not copy.
const SMALL_BYTES: usize = 64 << 10;

/// Each stream has two buffers, which start small and grow as they need to. Waiting messages share
/// a frame only up to 1 KiB, as larger frames make the receiver's connection double its buffer for good.
fn buffer_settings() -> BufferSettings {
    BufferSettings::new(256, 1 << 10)
}

pub(crate) struct Codec<Sent, Received>(PhantomData<(Sent, Received)>);

pub(crate) struct Decoder<Received> {
    /// While this is held, a stream that has filled its buffer takes a new one of just the size that it
    /// needs. Otherwise it would keep the largest that it has ever had.
    last_message: Bytes,
    received: PhantomData<Received>,
}

impl<Sent, Received> Default for Codec<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent, Received> tonic::codec::Codec for Codec<Sent, Received>
where
    Sent: Message + 'static,
    Received: Message + Default + 'static,
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = Decoder<Received>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffer_settings())
    }

    fn decoder(&mut self) -> Self::Decoder {
        Decoder { last_message: Bytes::new(), received: PhantomData }
    }
}

impl<Received: Message + Default> tonic::codec::Decoder for Decoder<Received> {
    type Item = Received;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Received>, Status> {
        let length = buffer.remaining();
        let message = if length <= SMALL_BYTES {
            self.last_message = buffer.copy_to_bytes(length);
            Received::decode(&self.last_message[..])
        } else {
            self.last_message = Bytes::new();
            Received::decode(buffer)
        };
        message.map(Some).map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffer_settings()
    }
}
