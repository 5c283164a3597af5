# The pipelines that need no config. One of the same name in the config replaces it.
# A small multiplier makes a weigher break ties.

pipeline "routing" "default" {
  filter "failing" {}
  filter "slow" {}
  weigher "prefix" {}
  weigher "in_flight" {}
  weigher "round_robin" { multiplier = 1e-6 }
}

pipeline "routing" "round_robin" {
  filter "failing" {}
  weigher "round_robin" {}
}

pipeline "routing" "load" {
  filter "failing" {}
  filter "slow" {}
  weigher "load" {}
  weigher "round_robin" { multiplier = 1e-6 }
}

pipeline "routing" "performance" {
  filter "failing" {}
  filter "slow" {}
  weigher "performance" {}
  weigher "round_robin" { multiplier = 1e-6 }
}

pipeline "routing" "memory" {
  filter "failing" {}
  filter "slow" {}
  weigher "memory" {}
  weigher "round_robin" { multiplier = 1e-6 }
}

pipeline "routing" "hybrid" {
  filter "failing" {}
  filter "slow" {}
  weigher "hybrid" {}
  weigher "round_robin" { multiplier = 1e-6 }
}

# In placement a model's spread counts most, and then its affinities.

pipeline "placement" "default" {
  weigher "apart" { multiplier = 8 }
  weigher "pack" { multiplier = 0.2 }
}

pipeline "placement" "best_fit" {
  weigher "apart" { multiplier = 8 }
  weigher "best_fit" { multiplier = 0.2 }
}

pipeline "placement" "fgd" {
  weigher "apart" { multiplier = 8 }
  weigher "fgd" { multiplier = 0.2 }
}

pipeline "placement" "spread" {
  weigher "apart" { multiplier = 8 }
  weigher "emptiest" { multiplier = 0.2 }
}

pipeline "placement" "round_robin" {
  weigher "apart" { multiplier = 8 }
  weigher "round_robin" { multiplier = 0.2 }
}

pipeline "placement" "load" {
  weigher "apart" { multiplier = 8 }
  weigher "load" { multiplier = 0.2 }
}

pipeline "placement" "memory" {
  weigher "apart" { multiplier = 8 }
  weigher "memory" { multiplier = 0.2 }
}

pipeline "placement" "hybrid" {
  weigher "apart" { multiplier = 8 }
  weigher "hybrid" { multiplier = 0.2 }
}
