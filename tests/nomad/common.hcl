# What every agent in the lab has. Left alone, Nomad probes cloud metadata addresses and Consul.
disable_update_check = true
log_level            = "warn"

acl {
  enabled = true
}

consul {
  address          = "unix:///nonexistent/consul.sock"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}

client {
  servers                 = ["10.77.0.1:4647"]
  cpu_total_compute       = 4000
  gc_disk_usage_threshold = 100

  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "user.denylist"        = "games"
  }

  chroot_env {
    "/bin/busybox" = "/bin/busybox"
  }

  server_join {
    retry_join     = ["10.77.0.1:4647"]
    retry_interval = "2s"
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
