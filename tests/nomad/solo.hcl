# A service that dies at once on SIGTERM, and may ask for a surge. The lab puts the job's name in place of NAME.
variable "program" {}
variable "count" { default = 1 }
variable "surge" { default = "true" }
variable "delay" { default = "0s" }
variable "port" { default = 0 }
variable "memory" { default = 32 }
variable "min_healthy" { default = "3s" }
variable "auto_revert" { default = false }
# A change of it makes a deployment.
variable "release" { default = 0 }
# What the task does first. $NODE is its node's name.
variable "script" { default = "true" }

job "NAME" {
  meta {
    node_watcher_surge         = var.surge
    node_watcher_traffic_quiet = "2s"
  }

  group "app" {
    count          = var.count
    shutdown_delay = var.delay

    restart {
      attempts = 0
      mode     = "fail"
    }

    migrate {
      min_healthy_time = var.min_healthy
    }

    update {
      min_healthy_time = var.min_healthy
      auto_revert      = var.auto_revert
    }

    network {
      port "http" {
        static = var.port
      }
    }

    service {
      name     = "NAME"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/ready"
        interval = "1s"
        timeout  = "1s"
      }
    }

    task "server" {
      driver = "raw_exec"

      env {
        PROGRAM = var.program
        RELEASE = var.release
        NODE    = "${node.unique.name}"
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "${var.script}; test -x \"$PROGRAM\" || PROGRAM=/usr/local/bin/lab-web; exec \"$PROGRAM\" $NOMAD_PORT_http"]
      }

      resources {
        cpu    = 20
        memory = var.memory
      }
    }
  }
}
