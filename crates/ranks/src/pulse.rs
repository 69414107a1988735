//! How a rank tells the process that started it that it lives. On a node without the server, nothing else would end a
//! rank that is frozen, or whose exit waits for a kernel that waits for a lost rank.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

// These go to standard output. No text that a library prints there has them.
const BEAT: u8 = 0;
const FAILED: u8 = 1;

const INTERVAL: Duration = Duration::from_millis(200);
/// For a rank that has failed to say why, and to exit.
const GRACE: Duration = Duration::from_secs(2);

fn send(signal: u8) -> io::Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(&[signal]).and_then(|()| output.flush())
}

/// Beats from now on, and tells if `work` fails.
pub fn with_pulse(work: impl FnOnce() -> Result<()>) -> Result<()> {
    thread::Builder::new().name("pulse".into()).spawn(|| {
        while send(BEAT).is_ok() {
            thread::sleep(INTERVAL);
        }
    })?;
    work().inspect_err(|_| drop(send(FAILED)))
}

/// When a rank is overdue, once it has begun to beat.
#[derive(Clone, Default)]
pub struct Pulse(Arc<Mutex<Option<Instant>>>);

impl Pulse {
    /// Whatever else the rank prints goes to standard error.
    pub fn watch(mut output: impl Read + Send + 'static, timeout: Duration) -> Result<Self> {
        let pulse = Self::default();
        let deadline = pulse.0.clone();
        thread::Builder::new().name("pulse".into()).spawn(move || {
            let (mut bytes, mut has_failed) = ([0; 4096], false);
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                let (signals, text): (Vec<u8>, Vec<u8>) = bytes[..count].iter().partition(|&&byte| byte <= FAILED);
                if !has_failed && !signals.is_empty() {
                    has_failed = signals.contains(&FAILED);
                    let wait = if has_failed { GRACE } else { timeout };
                    *deadline.lock().expect("nothing panics with it") = Some(Instant::now() + wait);
                }
                io::stderr().write_all(&text).ok();
            }
        })?;
        Ok(pulse)
    }

    pub fn is_overdue(&self) -> bool {
        self.0.lock().expect("nothing panics with it").is_some_and(|deadline| deadline < Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_overdue_within(pulse: &Pulse, time: Duration) -> bool {
        let began = Instant::now();
        while !pulse.is_overdue() && began.elapsed() < time {
            thread::sleep(Duration::from_millis(5));
        }
        pulse.is_overdue()
    }

    #[test]
    fn a_rank_is_overdue_after_the_timeout_or_soon_after_it_has_failed() {
        let (short, long) = (Duration::from_millis(10), Duration::from_secs(60));
        assert!(is_overdue_within(&Pulse::watch(&[BEAT][..], short).unwrap(), long));
        assert!(!is_overdue_within(&Pulse::watch(&[BEAT][..], long).unwrap(), 10 * short));
        assert!(is_overdue_within(&Pulse::watch([FAILED].chain(&[BEAT][..]), long).unwrap(), long / 2));
    }
}
