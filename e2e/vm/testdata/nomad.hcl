data_dir             = "/opt/nomad/data"
bind_addr            = "127.0.0.1"
disable_update_check = true

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

server {
  enabled          = true
  bootstrap_expect = 1
  heartbeat_grace  = "10m" # The emulated processor is slow.
}

client {
  enabled           = true
  network_interface = "lo"
  cni_path          = "/usr/lib/cni"

  options {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = "kernel"
  }
}

consul {
  address          = "unix:///nonexistent/consul.sock"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}

telemetry {
  publish_allocation_metrics = true
}
