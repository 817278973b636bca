# A service that dies at once on SIGTERM. The lab puts the job's name in place of NAME.
variable "program" {}
variable "delay" { default = "0s" }

job "NAME" {
  meta {
    node_watcher_traffic_quiet = "2s"
  }

  group "app" {
    shutdown_delay = var.delay

    migrate {
      min_healthy_time = "3s"
    }

    update {
      min_healthy_time = "3s"
    }

    network {
      port "http" {}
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
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "test -x \"$PROGRAM\" || PROGRAM=/usr/local/bin/lab-web; exec \"$PROGRAM\" $NOMAD_PORT_http"]
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
