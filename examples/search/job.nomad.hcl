variable "vectors" {
  description = "The absolute path of a float32 .npy file, N by dim, under the driver's allow_paths."
  type        = string
}

variable "dim" {
  description = "The length of each vector."
  type        = number
}

variable "max_rows" {
  description = "The most queries in one batch."
  type        = number
  default     = 32
}

variable "cpu" {
  description = "In MHz. On the CPU backend, each core's worth gets a lane."
  type        = number
  default     = 1000
}

variable "memory" {
  description = "In MiB. On the CPU backend it must hold the vectors."
  type        = number
  default     = 1024
}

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

job "search" {
  group "search" {
    count = var.count

    network {
      port "infer" {}
    }

    service {
      name     = "search"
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

    task "search" {
      driver       = "kernel"
      kill_timeout = "30s"

      # Base64 keeps the template from reading C's braces as its own.
      template {
        destination = "local/search.cu"
        data        = "{{ base64Decode \"${filebase64("search.cu")}\" }}"
      }

      config {
        kernel {
          source = "local/search.cu"

          input {
            name     = "query"
            datatype = "FP32"
            shape    = [var.dim]
          }

          output {
            name     = "ids"
            datatype = "INT32"
            shape    = [10]
          }

          output {
            name     = "scores"
            datatype = "FP32"
            shape    = [10]
          }

          resident {
            name     = "vectors"
            path     = var.vectors
            datatype = "FP32"
            shape    = [var.dim]
          }
        }

        batching {
          max_rows = var.max_rows
        }
      }

      resources {
        cpu    = var.cpu
        memory = var.memory

        dynamic "device" {
          for_each = var.gpu ? ["nvidia/gpu"] : []
          labels   = [device.value]
          content {}
        }
      }
    }
  }
}
