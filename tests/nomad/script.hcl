# A shell script as a job of any type. The lab puts the job's name in place of NAME.
variable "type" { default = "service" }
variable "script" { default = "exec sleep 3600" }
variable "nodes" { default = ".*" }

job "NAME" {
  type = var.type

  constraint {
    attribute = "${node.unique.name}"
    regexp    = var.nodes
  }

  group "app" {
    restart {
      attempts = 0
      mode     = "fail"
    }

    dynamic "reschedule" {
      for_each = var.type == "service" ? [1] : []

      content {
        delay          = "5s"
        delay_function = "constant"
      }
    }

    task "script" {
      driver = "raw_exec"

      env {
        NODE = "${node.unique.name}"
      }

      config {
        command = "/bin/sh"
        args    = ["-c", var.script]
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
