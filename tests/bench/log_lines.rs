//! Seeded lines like those of a web service: requests, JSON events, and now and then a stack frame.

use std::io::Write;

use fastrand::Rng;

const ROUTES: [&str; 6] = ["users", "orders", "carts", "search", "products", "sessions"];
const METHODS: [&str; 5] = ["GET", "GET", "GET", "POST", "PUT"];
const STATUSES: [u16; 8] = [200, 200, 200, 200, 200, 304, 404, 500];
const CLIENTS: [&str; 3] = [
    "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    "okhttp/4.12.0",
    "python-requests/2.32.3",
];
const EVENTS: [&str; 5] = [
    "cache miss",
    "query finished",
    "payment authorized",
    "retrying upstream call",
    "connection returned to pool",
];

pub(crate) struct LogLines {
    random: Rng,
    micros: u64,
}

impl LogLines {
    pub(crate) fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), micros: 0 }
    }

    /// Adds one line with its newline.
    pub(crate) fn write(&mut self, to: &mut Vec<u8>) {
        let random = &mut self.random;
        self.micros += random.u64(..2000);
        let (seconds, micros) = (self.micros / 1_000_000, self.micros % 1_000_000);
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let time = format_args!("2026-03-14T{hour:02}:{minute:02}:{second:02}.{micros:06}Z");
        let (route, id, trace) = (pick(random, &ROUTES), random.u32(..1_000_000), random.u64(..));
        let written = match random.u8(..20) {
            0..10 => writeln!(
                to,
                "{time} INFO 10.{}.{}.{} \"{} /api/v2/{route}/{id} HTTP/1.1\" {} {} {}ms trace={trace:016x} \"{}\"",
                random.u8(..4),
                random.u8(..),
                random.u8(..),
                pick(random, &METHODS),
                pick(random, &STATUSES),
                random.u32(..40_000),
                random.u32(..300),
                pick(random, &CLIENTS),
            ),
            10..19 => writeln!(
                to,
                r#"{{"time":"{time}","level":"info","logger":"shop.{route}","thread":"worker-{}","message":"{}","id":{id},"trace":"{trace:016x}","elapsed_ms":{}}}"#,
                random.u8(..32),
                pick(random, &EVENTS),
                random.u32(..900),
            ),
            _ => writeln!(to, "    at com.example.shop.{route}.Handler.handle(Handler.java:{})", id % 400),
        };
        written.expect("a vector takes any write");
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
