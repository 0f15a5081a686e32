//! Computes the next plan. It does no I/O, and reads no clock.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::member_info::MemberInfo;
use super::plan::Plan;

/// The weight of each live member, by id. A member with weight 0 gets no shards.
pub(super) type Weights = BTreeMap<String, u32>;

/// Returns the weights of `members`. Drained and unhealthy ones get shards only if no better member exists.
pub(super) fn compute_weights(members: &BTreeMap<String, MemberInfo>) -> Weights {
    let has_old_member = members.values().any(|info| info.weight.is_none());
    let get_state = |info: &MemberInfo| (info.is_drained, info.is_unhealthy);
    let best_state = members.values().map(get_state).min();
    let get_weight = |info: &MemberInfo| match info.weight {
        Some(weight) if !has_old_member && Some(get_state(info)) == best_state => weight,
        _ => u32::from(has_old_member),
    };
    members.iter().map(|(id, info)| (id.clone(), get_weight(info))).collect()
}

/// Returns the plan after `old`, with the minimum number of moves.
///
/// Each share differs from its exact proportion by less than one shard, unless there are `reserved_ids`. Those are
/// absent members that keep their shards. The others then keep theirs too, and only the remaining shards are assigned.
pub(super) fn compute_plan(old: &Plan, weights: &Weights, reserved_ids: &BTreeSet<String>) -> Plan {
    let shard_count = old.shard_count;
    let mut unassigned: BTreeSet<_> = (0..shard_count).collect();
    let mut shares = BTreeMap::new();
    for id in weights.keys().chain(reserved_ids) {
        let old_share = old.shares.get(id).filter(|_| weights.get(id) != Some(&0));
        let share: BTreeSet<_> =
            old_share.into_iter().flatten().copied().filter(|shard| unassigned.remove(shard)).collect();
        shares.insert(id.clone(), share);
    }
    let sizes = compute_share_sizes(shard_count, weights, &shares);
    if reserved_ids.is_empty() {
        for (id, share) in &mut shares {
            while share.len() > sizes[id] {
                unassigned.extend(share.pop_last());
            }
        }
    }
    // The shortfalls add up to at least the number of unassigned shards. Each of those goes to the largest one.
    let get_shortfall = |(id, size): (&String, &usize)| (size.saturating_sub(shares[id].len()), Reverse(id.clone()));
    let mut shortfalls: BTreeSet<_> = sizes.iter().map(get_shortfall).collect();
    let mut gains = BTreeMap::<_, usize>::new();
    for _ in 0..unassigned.len() {
        let Some((shortfall @ 1.., id)) = shortfalls.pop_last() else { break };
        *gains.entry(id.0.clone()).or_default() += 1;
        shortfalls.insert((shortfall - 1, id));
    }
    let mut unassigned = unassigned.into_iter();
    for (id, gain) in gains {
        shares.entry(id).or_default().extend(unassigned.by_ref().take(gain));
    }
    Plan { shard_count, shares }
}

/// Rounds each member's proportion of `shard_count` down or up. It rounds up first where that lets a member keep a
/// shard of its entry in `shares`.
fn compute_share_sizes(
    shard_count: usize,
    weights: &Weights,
    shares: &BTreeMap<String, BTreeSet<usize>>,
) -> BTreeMap<String, usize> {
    let total_weight = weights.values().copied().map(u64::from).sum::<u64>().max(1);
    let mut sizes = BTreeMap::new();
    let mut roundable = Vec::new();
    for (id, weight) in weights {
        let scaled_size = shard_count as u64 * u64::from(*weight);
        let size = (scaled_size / total_weight) as usize;
        let remainder = scaled_size % total_weight;
        if remainder > 0 {
            roundable.push((shares[id].len() <= size, Reverse(remainder), id));
        }
        sizes.insert(id.clone(), size);
    }
    roundable.sort_unstable();
    let remaining_count = shard_count - sizes.values().sum::<usize>();
    for (.., id) in roundable.into_iter().take(remaining_count) {
        *sizes.entry(id.clone()).or_default() += 1;
    }
    sizes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn generate_weights() -> impl Strategy<Value = Weights> {
        let weights = prop::collection::btree_map("[a-f]", 0..5u32, 1..6);
        weights.prop_filter("no member is eligible", |weights| weights.values().any(|weight| *weight > 0))
    }

    /// A plan with any owners, also several or none for a shard, and with shards that a resize has removed.
    fn generate_plan() -> impl Strategy<Value = Plan> {
        let shares = prop::collection::btree_map("[a-h]", prop::collection::btree_set(0..40usize, 0..20), 0..6);
        (1..40usize, shares).prop_map(|(shard_count, shares)| Plan { shard_count, shares })
    }

    fn assigns_each_shard_once(plan: &Plan) -> bool {
        let mut shards: Vec<_> = plan.shares.values().flatten().copied().collect();
        shards.sort_unstable();
        shards.into_iter().eq(0..plan.shard_count)
    }

    /// Returns the most shards that any balanced plan keeps in place, by trying each way of rounding.
    fn find_max_kept_count(old: &Plan, weights: &Weights) -> usize {
        let total_weight: usize = weights.values().map(|weight| *weight as usize).sum();
        let count_kept = |rounding: usize| {
            let mut total_size = 0;
            let mut kept_count = 0;
            for (index, (id, weight)) in weights.iter().enumerate() {
                let scaled_size = old.shard_count * *weight as usize;
                let is_rounded_up = rounding >> index & 1 == 1;
                let size = if is_rounded_up { scaled_size.div_ceil(total_weight) } else { scaled_size / total_weight };
                total_size += size;
                kept_count += old.shares.get(id).map_or(0, BTreeSet::len).min(size);
            }
            (total_size == old.shard_count).then_some(kept_count)
        };
        (0..1 << weights.len()).filter_map(count_kept).max().unwrap()
    }

    #[test]
    fn only_the_best_members_have_a_weight_unless_one_is_of_the_previous_release() {
        let compute = |texts: &[&str]| {
            let parse = |(index, text): (usize, &&str)| (index.to_string(), MemberInfo::parse(text.as_bytes()));
            Vec::from_iter(compute_weights(&texts.iter().enumerate().map(parse).collect()).into_values())
        };
        assert_eq!(compute(&["\nweight 2", "\nweight 3\nunhealthy", "\nweight 4\ndrained"]), [2, 0, 0]);
        assert_eq!(compute(&["\nweight 3\nunhealthy", "\nweight 4\ndrained"]), [3, 0]);
        assert_eq!(compute(&["host", "\nweight 3\nunhealthy", "\nweight 4"]), [1, 1, 1]);
    }

    proptest! {
        #[test]
        fn any_plan_is_balanced_by_weight_after_one_step(old in generate_plan(), weights in generate_weights()) {
            let plan = compute_plan(&old, &weights, &BTreeSet::new());
            prop_assert!(assigns_each_shard_once(&plan));
            prop_assert!(plan.shares.keys().eq(weights.keys()));
            let total_weight: u32 = weights.values().sum();
            for (id, share) in &plan.shares {
                let proportion = plan.shard_count as f64 * f64::from(weights[id]) / f64::from(total_weight);
                prop_assert!((share.len() as f64 - proportion).abs() < 1.0);
            }
            prop_assert_eq!(Plan::parse(plan.to_string().as_bytes()), Ok(plan.clone()));
            prop_assert_eq!(compute_plan(&plan, &weights, &BTreeSet::new()), plan);
        }

        #[test]
        fn no_balanced_plan_has_fewer_moves(start in generate_plan(), first in generate_weights(), second in generate_weights()) {
            let old = compute_plan(&start, &first, &BTreeSet::new());
            let plan = compute_plan(&old, &second, &BTreeSet::new());
            let count_kept = |(id, share): (&String, &BTreeSet<_>)| old.shares.get(id).map_or(0, |old| (old & share).len());
            prop_assert_eq!(plan.shares.iter().map(count_kept).sum::<usize>(), find_max_kept_count(&old, &second));
        }

        #[test]
        fn awaited_and_eligible_members_keep_their_shards(start in generate_plan(), first in generate_weights(), second in generate_weights()) {
            let old = compute_plan(&start, &first, &BTreeSet::new());
            let reserved_ids: BTreeSet<_> = first.keys().filter(|id| !second.contains_key(*id)).take(1).cloned().collect();
            prop_assume!(!reserved_ids.is_empty());
            let plan = compute_plan(&old, &second, &reserved_ids);
            prop_assert!(assigns_each_shard_once(&plan));
            for (id, share) in &plan.shares {
                let old_share = old.shares.get(id).cloned().unwrap_or_default();
                match second.get(id) {
                    None => prop_assert_eq!(share, &old_share),
                    Some(0) => prop_assert!(share.is_empty()),
                    Some(_) => prop_assert!(share.is_superset(&old_share)),
                }
            }
            prop_assert_eq!(compute_plan(&plan, &second, &reserved_ids), plan);
        }
    }
}
