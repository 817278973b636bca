# The least that `node-watcher roll` needs. Give it to operators, and to no node.

# To list nodes, and to retire them.
node {
  policy = "write"
}

# To see whether moved allocations are healthy.
namespace "*" {
  capabilities = ["read-job"]
}

# The nodes' `nomad.namespace`.
namespace "default" {
  capabilities = ["read-job"]

  variables {
    path "node-watcher-roll/*" {
      capabilities = ["read", "write", "destroy"]
    }
    path "node-watcher/reports/*" {
      capabilities = ["read", "write", "destroy"]
    }
    path "node-watcher/wishes/*" {
      capabilities = ["list", "destroy"]
    }
  }
}
