# The least that node-watcher needs:
#   nomad acl policy apply node-watcher nomad-policy.hcl
#   nomad acl token create -name node-watcher -policy node-watcher

# To learn this node's id and data directory.
agent {
  policy = "read"
}

# To take and restore eligibility, and to purge the node on `leave`.
node {
  policy = "write"
}

# Nomad applies only the closest rule, so each namespace rule needs all three capabilities:
# to see allocations and CSI claims, to stop allocations, and to ask whether they have room to move.
namespace "*" {
  capabilities = ["read-job", "alloc-lifecycle", "plan-job"]
}

# The namespace of `nomad.namespace`, which holds the facts and the locks.
namespace "default" {
  capabilities = ["read-job", "alloc-lifecycle", "plan-job"]

  variables {
    path "node-watcher/facts/*" {
      capabilities = ["read", "write"]
    }
    path "node-watcher/turns/*" {
      capabilities = ["read", "write", "destroy"]
    }

    # Only for a node that takes part in rolls. It must never be able to write an order.
    path "node-watcher-roll/orders/*" {
      capabilities = ["read"]
    }
    path "node-watcher/reports/*" {
      capabilities = ["read", "write"]
    }
    path "node-watcher/wishes/*" {
      capabilities = ["write", "destroy"]
    }
  }
}
