//! Makes a plan.

use super::graph::HostGraph;
use super::step::Plan;

/// Each adds the steps for one kind of thing on the host. Within a stage, steps keep this order.
const PLANNERS: &[fn(HostGraph<'_>, &mut Plan)] = &[
    super::node::prepare,
    super::workloads::plan,
    super::node::stop_agent,
    super::units::plan,
    #[cfg(test)]
    super::provider_example::plan,
    super::volumes::plan,
];

pub fn make(host: HostGraph<'_>) -> Plan {
    let mut plan = Plan::default();
    PLANNERS.iter().for_each(|add_steps| add_steps(host, &mut plan));
    plan
}
