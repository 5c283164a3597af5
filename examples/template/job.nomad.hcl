variable "max_replicas" {
  description = "The most replicas that demand may call for."
  type        = number
  default     = 4
}

variable "idle_timeout" {
  description = "How long a replica stays after demand has stopped calling for it."
  type        = string
  default     = "30s"
}

variable "vram" {
  description = "The GiB of a shared card that each replica gets. With 0 it runs on the CPU."
  type        = number
  default     = 0
}

job "echo" {
  group "echo" {
    # These make the group a template. All the rest is as in any jobspec.
    count = 0
    meta {
      caravan_min_replicas = 0
      caravan_max_replicas = var.max_replicas
      caravan_idle_timeout = var.idle_timeout
    }

    network {
      port "infer" {}
    }

    service {
      name     = "echo"
      port     = "infer"
      provider = "nomad"
      tags     = ["caravan"]

      check {
        type     = "http"
        path     = "/ready"
        interval = "2s"
        timeout  = "1s"
      }
    }

    task "echo" {
      driver       = "kernel"
      kill_timeout = "30s"

      # Base64 keeps Nomad from reading C's braces as its own.
      template {
        destination = "local/echo.cu"
        data        = "{{ base64Decode \"${filebase64("../echo/echo.cu")}\" }}"
      }

      config {
        kernel {
          source = "local/echo.cu"

          input {
            name     = "x"
            datatype = "FP32"
            shape    = [16]
          }

          output {
            name     = "y"
            datatype = "FP32"
            shape    = [16]
          }
        }
      }

      resources {
        cpu    = 100
        memory = 512 # The compiler needs more than the kernel does.

        dynamic "device" {
          for_each = var.vram > 0 ? ["nvidia/vram"] : []
          labels   = [device.value]
          content {
            count = var.vram
          }
        }
      }
    }
  }
}
