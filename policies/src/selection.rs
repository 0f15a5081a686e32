//! `Fairness`: a built-in policy that is selected at run time.

use std::fmt;
use std::str::FromStr;

use crate::fairness::delegate_policy;
use crate::{
    Contender, FairnessPolicy, Mode, PhaseFair, PriorityFirst, PriorityWithAging, ReaderPreferred, StrictFifo,
    WriterPreferred,
};

/// A built-in policy, selected at run time. With the `serde` feature it is serialized as its `Display` string.
///
/// ```
/// # use zk_recipes_policies::Fairness;
/// assert_eq!("reader-preferred".parse(), Ok(Fairness::ReaderPreferred));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fairness {
    /// [`StrictFifo`], written `fifo`.
    #[default]
    StrictFifo,
    /// [`WriterPreferred`], written `writer-preferred`.
    WriterPreferred,
    /// [`ReaderPreferred`], written `reader-preferred`.
    ReaderPreferred,
    /// [`PhaseFair`], written `phase-fair`.
    PhaseFair,
    /// [`PriorityFirst`], written `priority-first`.
    PriorityFirst,
    /// [`PriorityWithAging`], written `priority-with-aging:<tickets_per_priority>`.
    PriorityWithAging(PriorityWithAging),
}

impl Fairness {
    /// All built-in policies that order contenders by mode and arrival. The priority policies are not included.
    pub const ALL: &[Self] = &[Self::StrictFifo, Self::WriterPreferred, Self::ReaderPreferred, Self::PhaseFair];

    fn policy(&self) -> &dyn FairnessPolicy {
        match self {
            Self::StrictFifo => &StrictFifo,
            Self::WriterPreferred => &WriterPreferred,
            Self::ReaderPreferred => &ReaderPreferred,
            Self::PhaseFair => &PhaseFair,
            Self::PriorityFirst => &PriorityFirst,
            Self::PriorityWithAging(policy) => policy,
        }
    }
}

delegate_policy! {
    impl for Fairness => |self| self.policy();
}

impl fmt::Display for Fairness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::StrictFifo => "fifo",
            Self::WriterPreferred => "writer-preferred",
            Self::ReaderPreferred => "reader-preferred",
            Self::PhaseFair => "phase-fair",
            Self::PriorityFirst => "priority-first",
            Self::PriorityWithAging(policy) => {
                return f.pad(&format!("priority-with-aging:{}", policy.tickets_per_priority()));
            }
        })
    }
}

/// The error for a string that is not the name of a [`Fairness`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "unknown fairness policy {0:?}: expected fifo, writer-preferred, reader-preferred, phase-fair, priority-first or \
     priority-with-aging:<tickets per priority>"
)]
pub struct UnknownFairness(String);

impl FromStr for Fairness {
    type Err = UnknownFairness;

    /// Ignores case and whitespace, and `-` and `_` in the name.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, parameter) = text.split_once([':', '=']).unwrap_or((text, ""));
        let name = name.replace(|c: char| c.is_whitespace() || c == '-' || c == '_', "").to_ascii_lowercase();
        let policy = match (name.as_str(), parameter.trim()) {
            ("prioritywithaging", digits) => {
                digits.parse().map(PriorityWithAging::new).map(Self::PriorityWithAging).ok()
            }
            ("priorityfirst", "") => Some(Self::PriorityFirst),
            ("strictfifo", "") => Some(Self::StrictFifo),
            (name, "") => Self::ALL.iter().copied().find(|policy| policy.name() == name),
            _ => None,
        };
        policy.ok_or_else(|| UnknownFairness(text.to_owned()))
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Fairness {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Fairness {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(feature = "serde")]
    #[test]
    fn fairness_serializes_as_display_string() {
        assert_eq!(serde_json::to_string(&Fairness::PhaseFair).unwrap(), r#""phase-fair""#);
        assert_eq!(serde_json::from_str::<Fairness>(r#""Phase_Fair""#).unwrap(), Fairness::PhaseFair);
        assert!(serde_json::from_str::<Fairness>(r#""lifo""#).unwrap_err().to_string().contains("expected fifo"));
    }

    #[test]
    fn priority_policies_parse_and_aging_requires_a_ticket_count() {
        let aging = Fairness::PriorityWithAging(PriorityWithAging::new(50));
        for policy in [Fairness::PriorityFirst, aging] {
            assert_eq!(policy.to_string().parse(), Ok(policy));
        }
        assert_eq!(" Priority_With_Aging = 50\r\n".parse(), Ok(aging));
        for text in ["priority-with-aging", "priority-with-aging:-5", "priority-with-aging:x", "fifo:5"] {
            assert!(text.parse::<Fairness>().unwrap_err().to_string().ends_with("<tickets per priority>"), "{text}");
        }
    }

    #[test]
    fn fairness_parsing_ignores_case_and_separators() {
        for policy in Fairness::ALL {
            assert_eq!(policy.to_string().parse(), Ok(*policy));
            assert_eq!(format!("{policy:?}").parse(), Ok(*policy));
        }
        assert_eq!(" WRITER_PREFERRED\r\n".parse(), Ok(Fairness::WriterPreferred));
        assert!("lifo".parse::<Fairness>().unwrap_err().to_string().contains("\"lifo\": expected fifo,"));
    }
}
