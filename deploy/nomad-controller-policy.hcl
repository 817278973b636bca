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
  }
}
