# The kernel of driver/testdata/puppet.cu, which is built outside the guest.
job "puppet" {
  group "g" {
    network {
      port "infer" {}
    }

    restart {
      attempts = 1
      delay    = "1s"
      mode     = "fail"
    }

    reschedule {
      attempts  = 0
      unlimited = false
    }

    service {
      name     = "${JOB}"
      port     = "infer"
      provider = "nomad"
      tags     = ["caravan"]
    }

    task "t" {
      driver       = "kernel"
      kill_timeout = "30s"

      config {
        force_batching = true # Made-up rows would be taken for orders.
        ready_timeout  = "10m"
        hang_timeout   = "10m"

        kernel {
          source = "/srv/models/puppet.so"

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
        cpu    = 200
        memory = 200
      }
    }
  }
}
