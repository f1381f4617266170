"""The RQ workers: one for each running job, which it launches, watches and reaps."""
