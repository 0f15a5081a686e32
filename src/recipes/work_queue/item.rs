//! Items' names and data, as Curator's queues store them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

const PREFIX: &str = "queue-";
const FORMAT_VERSION: [u8; 4] = [0, 1, 0, 1];
const MESSAGE_OPCODE: u8 = 1;
const END_OPCODE: u8 = 2;
/// Eleven hex digits, which keeps names short enough for the default capacity. It falls in the year 2527.
const MAX_NOT_BEFORE_MILLIS: u128 = (1 << 44) - 1;
/// From this time on, in September 2039, a due time can have only decimal digits, as a numeric id has.
const FIRST_AMBIGUOUS_MILLIS: u128 = 0x200_0000_0000;
/// A field of decimal digits is an id if, as a time, it would be further away than this.
const MAX_AMBIGUOUS_DELAY: Duration = Duration::from_hours(24 * 365);
/// Java's `Long.MAX_VALUE`.
const NEVER_DUE: &str = "7FFFFFFFFFFFFFFF";

/// A parsed item name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Item {
    pub priority: Option<i32>,
    pub not_before: Option<SystemTime>,
    pub sequence: i64,
    pub name: Arc<str>,
}

/// Returns true if Curator would treat `name` as an item.
pub(super) fn is_item_name(name: &str) -> bool {
    name.starts_with(PREFIX)
}

impl Item {
    /// Returns the name without its sequence number, or `None` if `not_before` exceeds `MAX_NOT_BEFORE_MILLIS`.
    pub fn format_prefix(priority: Option<i32>, not_before: Option<SystemTime>) -> Option<String> {
        let priority = priority.map(|priority| format!("{}{priority:08X}", u8::from(priority >= 0)));
        let time = match not_before {
            Some(time) => format_due_time(time)?,
            None => String::new(),
        };
        Some([PREFIX, &priority.unwrap_or_default(), &time].concat())
    }

    pub fn parse(name: &str) -> Option<Self> {
        let rest = name.strip_prefix(PREFIX)?;
        let (head, digits) = rest.split_at_checked(rest.len().saturating_sub(10)).unwrap_or((rest, ""));
        let mut fields = head.split('|');
        let priority = fields.next().filter(|field| field.len() == 9).and_then(|field| field.strip_prefix(['0', '1']));
        let priority = priority.and_then(|hex| u32::from_str_radix(hex, 16).ok()).map(u32::cast_signed);
        let not_before = fields.next().and_then(|field| parse_due_time(field, priority.is_none()));
        Some(Self { priority, not_before, sequence: digits.parse().unwrap_or(i64::MAX), name: name.into() })
    }
}

fn is_decimal(field: &str) -> bool {
    field.bytes().all(|byte| byte.is_ascii_digit())
}

/// Rounds `time` up, by at most 10 ms where it could otherwise be read as an id.
fn format_due_time(time: SystemTime) -> Option<String> {
    let mut millis = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos().div_ceil(1_000_000);
    while millis >= FIRST_AMBIGUOUS_MILLIS && is_decimal(&format!("{millis:X}")) {
        millis += 1;
    }
    (millis <= MAX_NOT_BEFORE_MILLIS).then(|| format!("|{millis:08X}|"))
}

/// Curator's `DistributedIdQueue` stores its ids in the same `field`, of items without a priority. So this accepts only
/// what `DistributedDelayQueue` would write.
fn parse_due_time(field: &str, may_be_id: bool) -> Option<SystemTime> {
    let millis = if field == NEVER_DUE { MAX_NOT_BEFORE_MILLIS as u64 } else { u64::from_str_radix(field, 16).ok()? };
    let is_canonical = field == NEVER_DUE || field == format!("{millis:08X}");
    if !is_canonical || u128::from(millis) > MAX_NOT_BEFORE_MILLIS {
        return None;
    }
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    let is_id = may_be_id && is_decimal(field) && time > SystemTime::now() + MAX_AMBIGUOUS_DELAY;
    (!is_id).then_some(time)
}

pub(super) fn encode_item(message: &[u8]) -> Vec<u8> {
    [&FORMAT_VERSION[..], &[MESSAGE_OPCODE], &(message.len() as u32).to_be_bytes(), message, &[END_OPCODE]].concat()
}

/// An item holds one message, or from Curator's `putMulti` any number.
#[derive(Debug, PartialEq)]
pub(super) enum Contents {
    Empty,
    /// The first message, and the item's data without it if there are more.
    Messages(Vec<u8>, Option<Vec<u8>>),
}

pub(super) fn decode_item(data: &[u8]) -> Option<Contents> {
    let body = data.strip_prefix(&FORMAT_VERSION)?;
    if body.first() == Some(&END_OPCODE) {
        return Some(Contents::Empty);
    }
    let (message, rest) = split_message(body)?;
    let remaining_data = (*rest.first()? != END_OPCODE).then(|| [&FORMAT_VERSION, rest].concat());
    Some(Contents::Messages(message.to_vec(), remaining_data))
}

/// Returns all messages of an item, or `None` if `data` is not in Curator's format.
pub(super) fn decode_messages(data: &[u8]) -> Option<Vec<&[u8]>> {
    let mut body = data.strip_prefix(&FORMAT_VERSION)?;
    let mut messages = Vec::new();
    while *body.first()? != END_OPCODE {
        let (message, rest) = split_message(body)?;
        messages.push(message);
        body = rest;
    }
    Some(messages)
}

fn split_message(body: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = body.strip_prefix(&[MESSAGE_OPCODE])?.split_first_chunk()?;
    rest.split_at_checked(u32::from_be_bytes(*length) as usize)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// These are stored in ZooKeeper: every later version must read them the same way.
    #[test]
    fn item_format_is_stable() {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(0x1A2_0000_0000);
        assert_eq!(Item::format_prefix(None, None).unwrap(), "queue-");
        assert_eq!(Item::format_prefix(Some(-1), Some(time)).unwrap(), "queue-0FFFFFFFF|1A200000000|");
        let item = Item::parse("queue-0FFFFFFFF|1A200000000|0000000007").unwrap();
        assert_eq!((item.priority, item.not_before, item.sequence), (Some(-1), Some(time), 7));
        assert_eq!(encode_item(b"hi"), [0, 1, 0, 1, 1, 0, 0, 0, 2, b'h', b'i', 2]);
    }

    #[test]
    fn ids_are_not_read_as_due_times() {
        for id in ["90270108001", "3a352944000", "0001A200000000", "ABCDEF123456", "17", "order-17"] {
            assert_eq!(Item::parse(&format!("queue-|{id}|0000000001")).unwrap().not_before, None, "{id}");
        }
        for name in ["queue-|7FFFFFFFFFFFFFFF|0000000001", "queue-100000000|90270108001|0000000001"] {
            assert!(Item::parse(name).unwrap().not_before > Some(SystemTime::now()), "{name}");
        }
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(0x902_7010_8001);
        assert_eq!(Item::format_prefix(None, Some(time)).unwrap(), "queue-|9027010800A|");
    }

    proptest! {
        #[test]
        fn parsing_never_panics_and_messages_round_trip(name in "queue-\\PC{0,40}", data: Vec<u8>) {
            prop_assert!(Item::parse(&name).is_some());
            decode_item(&[&FORMAT_VERSION[..], &[MESSAGE_OPCODE, 0, 0, 0], &data].concat());
            prop_assert_eq!(decode_item(&encode_item(&data)), Some(Contents::Messages(data, None)));
        }
    }
}
