# A service with a check. It is healthy wherever `broken_on` does not name the node.
variable "count" { default = 1 }
variable "sticky" { default = false }
variable "broken_on" { default = "" }

job "web" {
  group "app" {
    count = var.count

    migrate {
      max_parallel     = 1
      min_healthy_time = "3s"
      healthy_deadline = "40s"
    }

    ephemeral_disk {
      migrate = var.sticky
      size    = 300
    }

    network {
      port "http" {}
    }

    service {
      provider = "nomad"
      port     = "http"

      check {
        type     = "tcp"
        interval = "2s"
        timeout  = "2s"
      }
    }

    task "server" {
      driver = "raw_exec"

      env {
        BROKEN_ON = var.broken_on
        NODE      = "${node.unique.name}"
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "test $NODE = \"$BROKEN_ON\" && exec sleep 3600; exec busybox httpd -f -p $NOMAD_PORT_http"]
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
