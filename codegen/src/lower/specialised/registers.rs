//! How a processor's registers are divided between the roles of a block.

use super::design::Shape;

const PROCESSOR_REGISTERS: u32 = 65536;
/// What a consumer takes for addresses and counters.
const OVERHEAD: u32 = 28;

/// Each count is of one thread.
pub struct Registers {
    /// At launch.
    share: u32,
    producer: u32,
    consumer: u32,
    /// What a consumer has left while it multiplies.
    pub spare: u32,
}

impl Registers {
    /// `None` unless a consumer can keep `data`. A producer that `computes` addresses needs more
    /// than one that only starts copies.
    pub fn new(shape: &Shape, data: u32, computes: bool) -> Option<Registers> {
        let share = PROCESSOR_REGISTERS / shape.resident / shape.threads() / 8 * 8;
        let producer = match computes {
            true if shape.resident > 1 => 32,
            true => 40,
            false => 24,
        };
        let consumer = (share + share.checked_sub(producer)? / shape.groups / 8 * 8).min(240);
        Some(Registers { share, producer, consumer, spare: consumer.checked_sub(data + OVERHEAD)? })
    }

    /// Of a producer and of a consumer, if they trade.
    pub fn traded(&self) -> Option<[u32; 2]> {
        (self.consumer > self.share).then_some([self.producer, self.consumer])
    }
}
