# The test CSI plugin: its node service in each guest, and its controller beside them.
variable "program" {}
variable "disks" {}

job "csi" {
  type = "system"

  group "node" {
    constraint {
      attribute = "${node.unique.name}"
      operator  = "!="
      value     = "spare"
    }

    task "plugin" {
      driver = "raw_exec"

      env {
        LAB_CSI_ROOT = "/opt/nomad/data/client/csi/node/lab"
      }

      config {
        command = "/usr/local/bin/lab-csi"
        args    = ["node", "${node.unique.name}"]
      }

      csi_plugin {
        id             = "lab"
        type           = "node"
        health_timeout = "2m"
      }
    }
  }

  group "controller" {
    constraint {
      attribute = "${node.unique.name}"
      value     = "spare"
    }

    task "plugin" {
      driver = "raw_exec"

      config {
        command = var.program
        args    = ["controller", var.disks]
      }

      csi_plugin {
        id   = "lab"
        type = "controller"
      }
    }
  }
}
