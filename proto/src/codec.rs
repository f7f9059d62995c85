//! Protobuf over gRPC, for streams that are many and messages that are small.

use std::marker::PhantomData;

use bytes::Buf;
use prost::Message;
use tonic::Status;
use tonic::codec::{BufferSettings, DecodeBuf};
use tonic_prost::ProstEncoder;

/// A message up to this size is decoded from a plain slice, which is quicker for
/// numbers. A larger one is mostly bytes, which the slower way does not copy.
const SMALL_BYTES: usize = 64 << 10;

/// Each stream has two buffers, which start at this size and grow as they need to.
fn buffers() -> BufferSettings {
    BufferSettings::new(2 << 10, 32 << 10)
}

pub(crate) struct Codec<Sent, Received>(PhantomData<(Sent, Received)>);

pub(crate) struct Decoder<Received>(PhantomData<Received>);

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
        ProstEncoder::new(buffers())
    }

    fn decoder(&mut self) -> Self::Decoder {
        Decoder(PhantomData)
    }
}

impl<Received: Message + Default> tonic::codec::Decoder for Decoder<Received> {
    type Item = Received;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Received>, Status> {
        let length = buffer.remaining();
        let message = if length <= SMALL_BYTES && buffer.chunk().len() == length {
            Received::decode(buffer.chunk()).inspect(|_| buffer.advance(length))
        } else {
            Received::decode(buffer)
        };
        message.map(Some).map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}
