variable "model" {
  description = "The model's name on Hugging Face."
  type        = string
}

variable "gpus" {
  description = "Run on this many whole cards."
  type        = number
}

variable "image" {
  type    = string
  default = "vllm/vllm-openai:v0.32.0"
}

variable "network" {
  description = "A host_network of the clients that only the schedulers can reach."
  type        = string
  default     = "private"
}

variable "name" {
  description = "What clients call the model, and the job's ID."
  type        = string
  default     = "vllm-docker"
}

variable "slots" {
  description = "The requests that a replica runs at once."
  type        = number
  default     = 32
}

variable "memory" {
  description = "In MiB."
  type        = number
  default     = 16384
}

job "vllm-docker" {
  id   = var.name
  name = var.name

  group "server" {
    # Docker's driver does not drain. So the service is withdrawn this long before
    # the server is stopped, and requests under way can finish.
    shutdown_delay = "30s"

    update {
      healthy_deadline  = "30m"
      progress_deadline = "35m"
    }

    network {
      # vLLM's key guards only some of its routes.
      port "infer" {
        to           = 8000
        host_network = var.network
      }
    }

    service {
      name     = var.name
      port     = "infer"
      provider = "nomad"
      tags     = ["caravan.openai", "caravan.slots=${var.slots}"]

      check {
        type     = "http"
        path     = "/health"
        interval = "5s"
        timeout  = "5s"
      }
    }

    task "server" {
      driver       = "docker"
      kill_timeout = "30s"

      config {
        image              = var.image
        image_pull_timeout = "20m"
        ports              = ["infer"]
        shm_size           = 4 * 1024 * 1024 * 1024 # Its processes talk through shared memory.
        args = [
          var.model, "--served-model-name", var.name,
          "--max-num-seqs", var.slots, "--tensor-parallel-size", var.gpus,
          "--enable-prompt-tokens-details",
          # Caravan probes it each second, which would fill its log.
          "--disable-uvicorn-access-log",
        ]
      }

      # The task waits until its Variable has a key.
      template {
        destination = "secrets/vllm.env"
        env         = true
        data        = "VLLM_API_KEY={{ with nomadVar \"nomad/jobs/${var.name}\" }}{{ .api_key }}{{ end }}"
      }

      env {
        HF_HOME             = "${NOMAD_TASK_DIR}/huggingface"
        VLLM_NO_USAGE_STATS = "1"
      }

      resources {
        cpu    = 2000
        memory = var.memory

        device "nvidia/gpu" {
          count = var.gpus
        }
      }
    }
  }
}
