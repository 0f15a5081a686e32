//! The data of a member's node: a line with its host, and then one for each of its settings and flags.
//!
//! The previous release writes only the host.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct MemberInfo {
    pub host: String,
    /// `None` for a member of the previous release, which follows only even plans.
    pub weight: Option<u32>,
    pub rebalance_delay: Duration,
    pub is_unhealthy: bool,
    pub is_drained: bool,
}

impl MemberInfo {
    /// Ignores unknown lines.
    pub fn parse(data: &[u8]) -> Self {
        let text = String::from_utf8_lossy(data);
        let mut lines = text.lines();
        let mut info = Self { host: lines.next().unwrap_or_default().into(), ..Self::default() };
        for line in lines {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["weight", weight] => info.weight = weight.parse().ok().filter(|weight| *weight > 0),
                ["rebalance-delay", millis] => {
                    info.rebalance_delay = Duration::from_millis(millis.parse().unwrap_or(0))
                }
                ["unhealthy"] => info.is_unhealthy = true,
                ["drained"] => info.is_drained = true,
                _ => {}
            }
        }
        info
    }
}

impl fmt::Display for MemberInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.host)?;
        if let Some(weight) = self.weight {
            writeln!(f, "weight {weight}")?;
        }
        let delay_millis = u64::try_from(self.rebalance_delay.as_millis()).unwrap_or(u64::MAX);
        writeln!(f, "rebalance-delay {delay_millis}")?;
        if self.is_unhealthy {
            writeln!(f, "unhealthy")?;
        }
        if self.is_drained {
            writeln!(f, "drained")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Members of different versions exchange this.
    #[test]
    fn member_format_is_stable() {
        let text = "web-1 pid 7\nweight 2\nrebalance-delay 1500\nunhealthy\ndrained\n";
        assert_eq!(MemberInfo::parse(format!("{text}later-field 1\n").as_bytes()).to_string(), text);
        assert_eq!(MemberInfo::parse(b"web-1 pid 7").weight, None);
    }
}
