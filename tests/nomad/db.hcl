# Appends to a CSI volume, and writes a last line when it is told to stop.
variable "driver" { default = "exec" }
variable "patient" { default = false }
variable "syncs" { default = false }

locals {
  script = <<-END
    trap 'echo last write on $NODE >>/data/log; exit' INT TERM
    exec 3>>/data/log
    echo started on $NODE >&3
    while :; do
      /bin/busybox sleep 1
      if ${var.syncs}; then echo record by $NODE >&3; /bin/busybox sync /data/log; fi
    done
  END
}

job "db" {
  group "db" {
    dynamic "disconnect" {
      for_each = var.patient ? [1] : []

      content {
        lost_after = "12h"
      }
    }

    volume "data" {
      type            = "csi"
      source          = "db"
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
    }

    task "writer" {
      driver       = var.driver
      user         = var.driver == "docker" ? "0" : "root"
      kill_timeout = "20s"

      env {
        NODE = "${node.unique.name}"
      }

      config {
        image   = var.driver == "docker" ? "lab:1" : null
        command = "/bin/busybox"
        args    = ["sh", "-c", local.script]
      }

      volume_mount {
        volume      = "data"
        destination = "/data"
      }
    }
  }
}
