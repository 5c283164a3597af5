variable "count" {
  description = "How many replicas to run."
  type        = number
  default     = 1
}

variable "provider" {
  description = "Where the replicas register: nomad or consul."
  type        = string
  default     = "nomad"
}

variable "gpu" {
  description = "Run on a whole GPU."
  type        = bool
  default     = false
}

job "echo" {
  group "echo" {
    count = var.count

    network {
      port "infer" {}
    }

    service {
      name     = "echo"
      port     = "infer"
      provider = var.provider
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

      # Base64 keeps the template from reading C's braces as its own.
      template {
        destination = "local/echo.cu"
        data        = "{{ base64Decode \"${filebase64("echo.cu")}\" }}"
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
          for_each = var.gpu ? ["nvidia/gpu"] : []
          labels   = [device.value]
          content {}
        }
      }
    }
  }
}
