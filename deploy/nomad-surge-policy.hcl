# Beside nomad-policy.hcl, and beside nomad-controller-policy.hcl: lets a drain start one more
# allocation before it stops the old one, and lets the node or the controller put the count back.
# Servers older than 1.11.2 reject the last two capabilities. There, use "submit-job" for all three.
namespace "*" {
  capabilities = ["scale-job", "fail-deployment", "evaluate-job"]
}

# The namespace of `nomad.namespace`.
namespace "default" {
  capabilities = ["scale-job", "fail-deployment", "evaluate-job"]

  variables {
    path "node-watcher/surges/*" {
      capabilities = ["read", "list", "write", "destroy"]
    }
  }
}
