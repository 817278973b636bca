//! The chart's pre-delete hook. A pod also ends in an upgrade or an eviction, so its end cannot be
//! what takes the daemon off its host.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use facts::text::{listed, one_line};
use kubernetes::agents::Agents;

use super::remote::{ask_all, parse};
use crate::agent::protocol::Order;
use crate::report::status::Status;

/// It fails if a node that can be reached still has the daemon, so that the release stays.
pub async fn run(agents: &Agents) -> Result<ExitCode> {
    let (nodes, mut has_failed) = (agents.list().await?, false);
    // Nothing is removed anywhere while one node would refuse.
    let mut obstacles = Vec::new();
    for (node, answer) in
        ask_all(agents, &nodes, &Order::Run(vec!["status".to_owned(), "--json".to_owned()])).await
    {
        if node.is_agent_down() {
            obstacles.push(format!("the agent of {} is not running", node.name));
        } else if parse::<Status>(answer)
            .is_ok_and(|it| it.drain.is_some_and(|it| it.is_under_way()))
        {
            obstacles.push(format!("{} is in a drain", node.name));
        }
    }
    ensure!(
        obstacles.is_empty(),
        "nothing was removed, because {}. `--no-hooks` leaves the hosts as they are",
        listed(obstacles)
    );
    for (node, answer) in ask_all(agents, &nodes, &Order::Uninstall).await {
        let name = &node.name;
        match answer.map_err(one_line) {
            Ok(done) => println!("{name}: {}.", one_line(done)),
            Err(why) if !node.is_reachable() => {
                println!(
                    "{name}: left as it is, because {why}. If it has the daemon, run `node-watcher uninstall` there."
                )
            }
            Err(why) => {
                has_failed = true;
                println!("{name}: NOT uninstalled: {why}.");
            }
        }
        if node.has_our_taints {
            println!(
                "{name}: keeps the controller's taints, which nothing will remove now. Do so once it has booted again."
            );
        }
    }
    match has_failed {
        true => println!(
            "The release stays. Mend that and run `helm uninstall` again, or delete the agents' pods to reinstall."
        ),
        false => println!(
            "Kept: each node's key and fact log in /var/lib/node-watcher, and the controller's records of those keys."
        ),
    }
    Ok(ExitCode::from(u8::from(has_failed)))
}
