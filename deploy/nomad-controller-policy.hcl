# For `node-watcher controller` only. No node may have it: it enrols keys.

# To purge a disconnected node that is off.
node {
  policy = "write"
}

plugin {
  policy = "read"
}

namespace "*" {
  capabilities = ["read-job", "csi-mount-volume"]
}

# The namespace of `nomad.namespace`.
namespace "default" {
  capabilities = ["read-job", "csi-mount-volume"]

  variables {
    path "node-watcher/facts/*" {
      capabilities = ["read", "list"]
    }
    path "node-watcher-controller/*" {
      capabilities = ["read", "list", "write", "destroy"]
    }

    # To fence.
    path "node-watcher/fence-answers/*" {
      capabilities = ["read", "destroy"]
    }

    # To reboot the nodes that ask.
    path "node-watcher-roll/*" {
      capabilities = ["read", "write"]
    }

    path "node-watcher/reports/*" {
      capabilities = ["read", "write"]
    }

    path "node-watcher/wishes/*" {
      capabilities = ["list"]
    }
  }
}
