# Replicas of the job "fast" get the work, and others what they have no room for.
pipeline "routing" "default" {
  filter "failing" {}
  weigher "prefer" {
    label = "job"
    value = "fast"
  }
  weigher "in_flight" {}
}
