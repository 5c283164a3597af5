# What a scheduler needs, besides nomad-route.hcl, to start and stop the replicas
# of templates. Where there are no templates, no scheduler needs it.
#
# submit-job can run anything. If only some namespaces have templates, write a
# block for each in place of "*", with list-jobs and read-job too.
namespace "*" {
  capabilities = ["submit-job"]
}

namespace "default" {
  capabilities = ["submit-job"]

  variables {
    path "caravan/*" {
      capabilities = ["list", "read", "write", "destroy"]
    }
  }
}

# A template that mounts a host volume needs this too, or "write" unless it is read_only.
#
# host_volume "models" {
#   policy = "read"
# }
