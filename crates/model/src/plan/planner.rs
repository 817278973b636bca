//! Makes a plan.

use super::graph::HostGraph;
use super::step::Plan;

/// Each adds the steps for one kind of thing on the host. Where two would have steps wait for each
/// other, the earlier one wins.
const PLANNERS: &[fn(HostGraph<'_>, &mut Plan)] = &[
    super::node::prepare,
    super::workloads::plan,
    super::node::stop_agent,
    super::units::plan,
    super::volumes::plan,
    super::providers::plan_units,
    super::order::plan_units,
    super::providers::plan_order,
    super::order::plan_order,
    super::providers::plan_fallback,
];

pub fn make(host: HostGraph<'_>) -> Plan {
    let mut plan = Plan::default();
    PLANNERS.iter().for_each(|add_steps| add_steps(host, &mut plan));
    plan.put_volumes_last();
    plan
}
