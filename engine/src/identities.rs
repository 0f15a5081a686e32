//! Curator's protection prefix, `_c_<uuid>-`, which identifies a node after the response to its create was lost.

/// The length of a protection prefix.
pub const PROTECTION_LEN: usize = 40;

/// The last twelve hex digits of the UUID.
const COUNTER_DIGITS: std::ops::Range<usize> = 27..39;

/// Returns the protection prefix for `uuid`.
pub fn format_protection_prefix(uuid: u128) -> String {
    let hex = format!("{uuid:032x}");
    format!("_c_{}-{}-{}-{}-{}-", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// Returns the protection prefix of the node `name`, if it has one.
pub fn get_protection_prefix(name: &str) -> Option<&str> {
    name.get(..PROTECTION_LEN).filter(|prefix| prefix.starts_with("_c_"))
}

/// Identifies one attempt to enter the queue. Later attempts have greater ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ContenderId(u64);

/// Allocates a unique prefix to each local contender, by using the last digits of one random UUID as a counter.
#[derive(Clone, Debug)]
pub(crate) struct Identities {
    /// The part that all prefixes share.
    common_prefix: String,
    next_counter: u64,
    session_start_counter: u64,
}

impl Identities {
    pub fn new(random: u128) -> Self {
        let mut common_prefix = format_protection_prefix(random);
        common_prefix.truncate(COUNTER_DIGITS.start);
        Self { common_prefix, next_counter: 0, session_start_counter: 0 }
    }

    pub fn allocate(&mut self) -> (ContenderId, String) {
        let id = self.peek_next_id();
        self.next_counter += 1;
        (id, format!("{}{:012x}-", self.common_prefix, id.0))
    }

    pub fn peek_next_id(&self) -> ContenderId {
        ContenderId(self.next_counter)
    }

    /// Makes [`owner`](Self::owner) return `None` for all nodes created so far.
    pub fn disown_all(&mut self) {
        self.session_start_counter = self.next_counter;
    }

    pub fn owner(&self, name: &str) -> Option<ContenderId> {
        let prefix = get_protection_prefix(name).filter(|prefix| prefix.starts_with(&self.common_prefix))?;
        let counter = u64::from_str_radix(prefix.get(COUNTER_DIGITS)?, 16).ok()?;
        (self.session_start_counter..self.next_counter).contains(&counter).then_some(ContenderId(counter))
    }
}
