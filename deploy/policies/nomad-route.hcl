# What every scheduler needs of Nomad. It can start, stop and change no job.
#
# To keep a scheduler to some namespaces, write a block for each in place of "*".
namespace "*" {
  capabilities = ["list-jobs", "read-job"]
}

# Nomad applies only the closest match, so this block repeats the capabilities.
namespace "default" {
  capabilities = ["list-jobs", "read-job"]

  variables {
    # What the scheduler that places has decided.
    path "caravan/*" {
      capabilities = ["list", "read"]
    }

    # How a scheduler asks that one for replicas.
    path "caravan/demand/*" {
      capabilities = ["list", "read", "write", "destroy"]
    }

    # How schedulers count each other, to divide a joined server's slots.
    path "caravan/schedulers/*" {
      capabilities = ["list", "read", "write", "destroy"]
    }
  }
}

# The cards, and their load.
node {
  policy = "read"
}
