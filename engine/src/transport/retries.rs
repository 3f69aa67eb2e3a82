//! Fitting a queue pair's retries to the engine's timeout.
//!
//! A queue pair fails by itself after `retries + 1` ACK timeouts with no progress. That must not
//! come before the engine's timeout, or a pause that the manual allows would end the connection.
//! Yet a NIC resends a lost last packet only after one ACK timeout, which it rounds up to a power
//! of two and may then stretch fourfold. So the timeout is split into as many tries as the device
//! allows. With eight tries, even the longest first wait is shorter than the engine's timeout.

use std::time::Duration;

use crate::verbs::{DeviceKind, PathSettings};

/// The verbs layer's default. A short timeout does not lower it, since the device counts the time
/// in which a worker is not driven, and the engine does not.
const SHORTEST: Duration = Duration::from_millis(268);
/// The most that [`PathSettings::ack_timeout`] may be.
const LONGEST: Duration = Duration::from_secs(3600);

/// Fills in `settings` so that the retries outlast `timeout`, unless an ACK timeout was chosen.
pub(crate) fn outlast(settings: &mut PathSettings, timeout: Duration, device: DeviceKind) {
    if settings.ack_timeout.is_none() {
        // rxe takes 7 to mean for ever. It does not stretch its waits.
        let most = if device == DeviceKind::Kernel { 6 } else { 7 };
        let retries = (*settings.retries.get_or_insert(most)).min(most);
        let tries = u32::from(retries) + 1;
        let each = (timeout + Duration::from_nanos(retries.into())) / tries;
        settings.ack_timeout = Some(each.clamp(SHORTEST, LONGEST));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The nominal ACK timeout that a device would get, and how many of them it waits.
    fn on_the_device(
        timeout: Duration,
        device: DeviceKind,
        retries: Option<u8>,
    ) -> (Duration, u32) {
        let mut settings = PathSettings::default();
        settings.retries = retries;
        outlast(&mut settings, timeout, device);
        let mut steps = (1..=31).map(|code| Duration::from_nanos(4096 << code));
        let wait = steps.find(|&step| Some(step) >= settings.ack_timeout).unwrap();
        (wait, u32::from(settings.retries.unwrap()) + 1)
    }

    proptest! {
        /// From half a millisecond to five hours.
        #[test]
        fn the_retries_outlast_the_timeout_and_the_first_comes_within_it(
            nanos in (19..44u32).prop_flat_map(|bits| 1u64 << bits..2 << bits),
            chosen in 0..=6u8,
        ) {
            let timeout = Duration::from_nanos(nanos);
            for (device, stretch) in [(DeviceKind::Hardware, 4), (DeviceKind::Kernel, 1)] {
                let (wait, tries) = on_the_device(timeout, device, None);
                prop_assert!(tries * wait >= timeout && wait >= SHORTEST, "{wait:?}");
                prop_assert!(stretch * wait < timeout || wait < 2 * SHORTEST, "{wait:?}");
                let (wait, tries) = on_the_device(timeout, device, Some(chosen));
                prop_assert!(tries * wait >= timeout.min(LONGEST) && tries == u32::from(chosen) + 1);
            }
        }
    }

    #[test]
    fn what_the_user_chose_stands() {
        let mut chosen = PathSettings::default();
        chosen.ack_timeout = Some(Duration::from_millis(8));
        let mut settings = chosen.clone();
        outlast(&mut settings, Duration::from_secs(5), DeviceKind::Hardware);
        assert_eq!(settings, chosen);
    }
}
