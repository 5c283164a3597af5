variable "caravan" {
  description = "The path of the caravan binary on the clients."
  type        = string
  default     = "/usr/local/bin/caravan"
}

variable "driver" {
  description = "The driver that runs both tasks: exec or raw_exec."
  type        = string
  default     = "exec"
}

job "sidecar" {
  group "app" {
    # The port is only reserved. The scheduler listens on loopback, so no other
    # machine can reach it.
    network {
      port "caravan" {}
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

      config {
        command = var.caravan
        args    = ["scheduler", "--listen", "127.0.0.1:${NOMAD_PORT_caravan}"]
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
        CARAVAN_ADDR = "http://127.0.0.1:${NOMAD_PORT_caravan}"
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
