variable "caravan" {
  description = "The binary on the clients. The exec driver finds it in /usr/local/bin or /usr/bin."
  type        = string
  default     = "caravan"
}

variable "driver" {
  description = "The driver that runs both tasks: exec or raw_exec."
  type        = string
  default     = "exec"
}

job "sidecar" {
  group "app" {
    # The scheduler has no API keys. This gives the group a loopback of its own, so
    # that no other task on the node can reach it.
    network {
      mode = "bridge"
    }

    task "scheduler" {
      driver       = var.driver
      kill_timeout = "30s" # Covers the scheduler's drain_timeout.

      # It starts before the application, and stops after it.
      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      # Nomad's Task API, with the task's own identity, needs no token or certificate of yours.
      identity {
        env = true
      }

      env {
        NOMAD_ADDR = "unix://${NOMAD_SECRETS_DIR}/api.sock"
      }

      # This task's own Variable holds the signing key.
      template {
        destination = "secrets/signing_key"
        change_mode = "noop"
        data        = <<-EOT
          {{ if nomadVarExists "nomad/jobs/sidecar/app/scheduler" }}
          {{ with nomadVar "nomad/jobs/sidecar/app/scheduler" }}{{ .signing_key }}{{ end }}
          {{ end }}
        EOT
      }

      template {
        destination = "local/scheduler.hcl"
        data        = <<-EOT
          listen = "127.0.0.1:8700"
          {{ if nomadVarExists "nomad/jobs/sidecar/app/scheduler" }}
          signing_key_file = "{{ env "NOMAD_SECRETS_DIR" }}/signing_key"
          {{ end }}
        EOT
      }

      config {
        command = var.caravan
        args    = ["scheduler", "--config", "${NOMAD_TASK_DIR}/scheduler.hcl"]
      }

      resources {
        cpu    = 200
        memory = 256
      }
    }

    # Put your application here. This one calls the echo example every five seconds.
    task "app" {
      driver = var.driver

      env {
        CARAVAN_ADDR = "http://127.0.0.1:8700"
        CARAVAN      = var.caravan
      }

      template {
        destination = "local/app.sh"
        data        = <<-EOT
          set -e
          "$CARAVAN" status echo --wait
          while :; do
            echo '[[1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16]]' | "$CARAVAN" infer echo
            sleep 5
          done
        EOT
      }

      config {
        command = "/bin/sh"
        args    = ["local/app.sh"]
      }

      resources {
        cpu    = 100
        memory = 128
      }
    }
  }
}
