# The least that node-watcher needs. nomad-plan-policy.hcl and nomad-files-policy.hcl add to it.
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

# Nomad applies only the closest rule, so each namespace rule needs both capabilities:
# to see allocations and CSI claims, and to stop allocations.
namespace "*" {
  capabilities = ["read-job", "alloc-lifecycle"]
}

# The namespace of `nomad.namespace`, which holds the facts and the locks.
namespace "default" {
  capabilities = ["read-job", "alloc-lifecycle"]

  variables {
    path "node-watcher/facts/*" {
      capabilities = ["read", "write"]
    }
    path "node-watcher/turns/*" {
      capabilities = ["read", "write", "destroy"]
    }

    # Only for [controller.fence]. Without these, a node whose agent dies is powered off.
    path "node-watcher-controller/fence-requests/*" {
      capabilities = ["read"]
    }
    path "node-watcher/fence-answers/*" {
      capabilities = ["read", "write"]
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
